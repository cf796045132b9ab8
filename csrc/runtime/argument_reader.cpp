#include "runtime/argument_reader.h"

#include <algorithm>

#include "compile/rank_position.h"
#include "support/check.h"

namespace meshfuse {
namespace {

std::string dlpack_device_text(const DLDevice& device) {
  if (device.device_type == kDLCPU) return "the host";
  if (device.device_type == kDLCUDA) return fmt::format("cuda:{}", device.device_id);
  return fmt::format("a device of DLPack type {}", static_cast<int>(device.device_type));
}

std::string dlpack_dtype_text(const DLDataType& dtype) {
  if (const auto known = from_dlpack(dtype)) return std::string(name_of(*known));
  return fmt::format("DLPack's code {} with {} bits and {} lanes", dtype.code, dtype.bits, dtype.lanes);
}

bool is_reachable_from(const DLDevice& memory, const DLDevice& device) {
  if (device.device_type == kDLCPU) return memory.device_type == kDLCPU || memory.device_type == kDLCUDAHost;
  return memory.device_type == kDLCUDAManaged ||
         (memory.device_type == kDLCUDA && memory.device_id == device.device_id);
}

}  // namespace

ArgumentReader::ArgumentReader(const compile::Program& program, int rank, const Device& device)
    : program_(program), rank_(rank), device_(to_dlpack(device)), size_inference_(program, rank) {
  const ir::Graph& graph = program.graph();
  for (const auto& input : graph.inputs)
    holds_input_.push_back(compile::rank_holds(rank, graph[input.tensor]));
}

void ArgumentReader::read(const TensorArguments& inputs, const TensorArguments& outputs,
                          const SizeValues& sizes, CallArguments& call) const {
  if (call.addresses.empty()) call.signature = program_.blank_signature();
  std::ranges::fill(call.signature.values, 0);
  call.addresses.assign(program_.arguments().size(), nullptr);

  read_tensors(inputs.list(), false, call);
  for (int input = 0; input < std::ssize(holds_input_); ++input) {
    const compile::Argument& argument = program_.inputs()[input];
    if (holds_input_[input] && !call.signature.given(argument)) {
      fail("{} is missing; rank {} holds a piece of it", argument.label(), rank_);
    }
  }
  read_tensors(outputs.list(), true, call);
  for (size_t i = holds_input_.size(); i < program_.arguments().size(); ++i) {
    const compile::Argument& output = program_.arguments()[i];
    if (!output.into) continue;
    const compile::Argument& input = program_.inputs()[*output.into];
    if (call.signature.given(output) && holds_input_[*output.into] &&
        (call.addresses[i] != call.addresses[*output.into] ||
         !std::ranges::equal(call.signature.strides(output), call.signature.strides(input)))) {
      fail("{} overwrites {}, so leave it out or give it that same view", output.label(), input.label());
    }
    call.signature.copy_argument(input, output);
    call.addresses[i] = call.addresses[*output.into];
  }
  size_inference_.run(sizes, call.signature);
}

void ArgumentReader::read_tensors(std::span<const NamedTensor> tensors, bool are_outputs,
                                  CallArguments& call) const {
  const std::span<const compile::Argument> declared = are_outputs ? program_.outputs() : program_.inputs();
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& [name, tensor] = tensors[i];
    const bool in_order = i < declared.size() && declared[i].name == name;
    const size_t position = in_order ? i : program_.position_of(name, are_outputs);
    if (!are_outputs && !holds_input_[position]) continue;
    const compile::Argument& argument = declared[position];
    if (call.signature.given(argument)) fail("{} is given twice", argument.label());
    check_type(argument, tensor);
    const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(tensor.data) + tensor.byte_offset;
    call.signature.set_view(argument, tensor.shape, tensor.strides);
    call.signature.set_address(argument, address);
    call.addresses[position + (are_outputs ? holds_input_.size() : 0)] =
        tensor.data == nullptr ? nullptr : static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  }
}

void ArgumentReader::check_type(const compile::Argument& argument, const DLTensor& tensor) const {
  if (!is_reachable_from(tensor.device, device_)) {
    fail("{} is on {}, but this executor takes tensors on {}", argument.label(),
         dlpack_device_text(tensor.device), dlpack_device_text(device_));
  }
  const DLDataType& wanted = argument.dlpack_dtype;
  if (tensor.dtype.code != wanted.code || tensor.dtype.bits != wanted.bits || tensor.dtype.lanes != 1) {
    fail("{} must be {}, but is {}", argument.label(), name_of(argument.dtype),
         dlpack_dtype_text(tensor.dtype));
  }
  if (tensor.ndim != argument.rank) {
    fail("{} must have {} dims, but has {}", argument.label(), argument.rank, tensor.ndim);
  }
  if (tensor.ndim > 0 && tensor.shape == nullptr) fail("{} has a null shape", argument.label());
}

}  // namespace meshfuse
