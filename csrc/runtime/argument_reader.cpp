#include "runtime/argument_reader.h"

#include <algorithm>

#include "runtime/rank_position.h"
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

bool is_whole_dim(const ir::Tensor& tensor, int dim) {
  if (!tensor.sharding || !tensor.sharding->mesh) return true;
  const ir::Sharding& sharding = *tensor.sharding;
  return std::ranges::all_of(sharding.dims[dim],
                             [&](const ir::Cut& cut) { return sharding.mesh->axes[cut.axis].size == 1; });
}

}  // namespace

ArgumentReader::ArgumentReader(const Program& program, int rank, const Device& device)
    : program_(program), rank_(rank), device_(to_dlpack(device)), size_sources_(program.dims().size()) {
  const ir::Graph& graph = program.graph();
  const RankPosition position(graph, rank);
  for (int input = 0; input < std::ssize(graph.inputs); ++input) {
    const ir::Tensor& tensor = graph[graph.inputs[input].tensor];
    holds_input_.push_back(position.holds(tensor));
    for (int dim = 0; holds_input_.back() && dim < tensor.rank(); ++dim) {
      const std::vector<Term> terms = tensor.shape[dim].terms();
      if (terms.size() != 1 || !is_whole_dim(tensor, dim)) continue;
      const auto symbol = std::ranges::find(program.dims(), terms[0].monomial);
      if (symbol == program.dims().end()) continue;
      auto& source = size_sources_[symbol - program.dims().begin()];
      if (!source) source = {input, dim, terms[0].coefficient, tensor.shape[dim].offset()};
    }
  }
}

void ArgumentReader::read(const TensorArguments& inputs, const TensorArguments& outputs,
                          const SizeValues& sizes, CallArguments& call) const {
  if (call.addresses.empty()) call.signature = program_.blank_signature();
  std::ranges::fill(call.signature.values, 0);
  call.addresses.assign(program_.arguments().size(), nullptr);

  read_tensors(inputs.list(), false, call);
  for (int input = 0; input < std::ssize(holds_input_); ++input) {
    const Argument& argument = program_.inputs()[input];
    if (holds_input_[input] && !call.signature.given(argument)) {
      fail("{} is missing; rank {} holds a piece of it", argument.label(), rank_);
    }
  }
  read_tensors(outputs.list(), true, call);
  for (size_t i = holds_input_.size(); i < program_.arguments().size(); ++i) {
    const Argument& output = program_.arguments()[i];
    if (!output.into) continue;
    const Argument& input = program_.inputs()[*output.into];
    if (call.signature.given(output) && holds_input_[*output.into] &&
        (call.addresses[i] != call.addresses[*output.into] ||
         !std::ranges::equal(call.signature.strides(output), call.signature.strides(input)))) {
      fail("{} overwrites {}, so leave it out or give it that same view", output.label(), input.label());
    }
    call.signature.copy_argument(input, output);
    call.addresses[i] = call.addresses[*output.into];
  }
  read_sizes(sizes, call.signature);
}

void ArgumentReader::read_tensors(std::span<const NamedTensor> tensors, bool are_outputs,
                                  CallArguments& call) const {
  const std::span<const Argument> declared = are_outputs ? program_.outputs() : program_.inputs();
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& [name, tensor] = tensors[i];
    const bool in_order = i < declared.size() && declared[i].name == name;
    const size_t position = in_order ? i : program_.position_of(name, are_outputs);
    if (!are_outputs && !holds_input_[position]) continue;
    const Argument& argument = declared[position];
    if (call.signature.given(argument)) fail("{} is given twice", argument.label());
    check_type(argument, tensor);
    const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(tensor.data) + tensor.byte_offset;
    call.signature.set_view(argument, tensor.shape, tensor.strides);
    call.signature.set_address(argument, address);
    call.addresses[position + (are_outputs ? holds_input_.size() : 0)] =
        tensor.data == nullptr ? nullptr : static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  }
}

void ArgumentReader::check_type(const Argument& argument, const DLTensor& tensor) const {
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

void ArgumentReader::read_sizes(const SizeValues& sizes, Signature& signature) const {
  const auto& dims = program_.graph().dims;
  size_t used = 0;
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    const auto given = sizes.find(dims[dim].name);
    used += given != sizes.end() ? 1 : 0;
    signature.values[dim] = given != sizes.end() ? given->second : infer_size(dim, signature);
    if (signature.values[dim] < 0) {
      fail("size '{}' must not be negative, but is {}", dims[dim].name, signature.values[dim]);
    }
  }
  if (used == sizes.size()) return;
  for (const auto& [name, value] : sizes) {
    if (std::ranges::count(dims, name, &ir::DimDeclaration::name) == 0) {
      fail("the program has no dim named '{}'", name);
    }
  }
}

int64_t ArgumentReader::infer_size(size_t dim, const Signature& signature) const {
  const ir::DimDeclaration& declaration = program_.graph().dims[dim];
  if (const auto& source = size_sources_[dim]) {
    // A remainder here shows later, as a local shape that does not match.
    return (signature.extents(program_.inputs()[source->input])[source->dim] - source->offset) /
           source->factor;
  }
  if (declaration.default_value) return *declaration.default_value;
  fail("size '{}' must be given in RunOptions::sizes: no input on rank {} has it as an unsharded dim",
       declaration.name, rank_);
}

}  // namespace meshfuse
