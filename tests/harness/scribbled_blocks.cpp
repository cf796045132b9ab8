#include "harness/scribbled_blocks.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "device/device.h"
#include "support/dtype.h"

namespace meshfuse::harness {

ScribbledBlocks::ScribbledBlocks(const Executor& executor, OnDemandCall call)
    : call(std::move(call)), executor_(executor) {}

DeviceTensors ScribbledBlocks::run_on(const DeviceTensors& inputs) {
  const Fusion& fusion = executor_.planner().fusion();
  owners_.assign(call.blocks().size(), nullptr);
  addresses.assign(call.blocks().size(), nullptr);
  std::vector<const void*> first_elements;
  for (const InputDescription& input : fusion.inputs()) {
    const size_t block = first_elements.size();
    if (inputs.contains(input.name)) addresses[block] = inputs.at(input.name).data;
    first_elements.push_back(addresses[block]);
  }
  inputs_ = inputs;
  events.clear();
  call.run(first_elements, *this);
  executor_.synchronize();

  DeviceTensors outputs = call.outputs();
  for (size_t block = first_elements.size(); const OutputDescription& output : fusion.outputs()) {
    if (outputs.contains(output.name))
      outputs.at(output.name).data = output.into ? inputs.at(*output.into).data : addresses[block];
    ++block;
  }
  return outputs;
}

void* ScribbledBlocks::acquire(int block) {
  const auto bytes = static_cast<std::int64_t>(call.blocks()[block].bytes);
  if (addresses[block] != nullptr) throw std::logic_error("a block is acquired twice");
  void* address = bytes > 0 ? executor_.device().allocate(bytes) : nullptr;
  owners_[block] = {address, [device = executor_.device()](void* memory) { device.free(memory); }};
  addresses[block] = address;
  scribble('+', block);
  return address;
}

void* ScribbledBlocks::acquire_in_place(int block, int dying) {
  owners_[block] = owners_[dying];
  addresses[block] = std::exchange(addresses[dying], nullptr);
  scribble('=', dying);
  return addresses[block];
}

void ScribbledBlocks::scribble(char sign, int id) {
  const Fusion& fusion = executor_.planner().fusion();
  const Block& block = call.blocks()[id];
  const std::string name = block.role == Block::Role::Input    ? fusion.inputs()[block.position].name
                           : block.role == Block::Role::Output ? fusion.outputs()[block.position].name
                                                               : std::to_string(block.bytes);
  events.push_back(sign + name);
  if (addresses[id] == nullptr) return;
  // Where a stride is negative, the first element is not the lowest.
  std::int64_t elements_below = 0;
  if (block.role == Block::Role::Input) {
    const DeviceTensor& input = inputs_.at(name);
    for (size_t dim = 0; dim < input.strides.size(); ++dim)
      elements_below += std::max<std::int64_t>(-input.strides[dim], 0) * (input.shape[dim] - 1);
  }
  if (block.bytes > 0) {
    executor_.device().impl().clear(
        static_cast<char*>(addresses[id]) - (elements_below * size_of(block.dtype)), block.bytes, nullptr);
  }
}

}  // namespace meshfuse::harness
