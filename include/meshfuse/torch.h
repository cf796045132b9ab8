#pragma once

// First, since it shares its include guard with the system's DLPack, which may be too old for libtorch.
#include <ATen/dlpack.h>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "meshfuse/executor.h"

// libtorch's tensors in and out without copies, on its current stream and from its allocator. All of it
// is in this header, so the library itself depends on no version of libtorch.
namespace meshfuse::libtorch {

using Tensors = std::map<std::string, at::Tensor, std::less<>>;

inline constexpr std::array<std::pair<DType, at::ScalarType>, 12> kScalarTypes{{
    {DType::F64, at::kDouble},
    {DType::F32, at::kFloat},
    {DType::F16, at::kHalf},
    {DType::BF16, at::kBFloat16},
    {DType::F8E4M3, at::kFloat8_e4m3fn},
    {DType::F8E5M2, at::kFloat8_e5m2},
    {DType::I64, at::kLong},
    {DType::I32, at::kInt},
    {DType::I16, at::kShort},
    {DType::I8, at::kChar},
    {DType::U8, at::kByte},
    {DType::Bool, at::kBool},
}};

inline at::ScalarType scalar_type_of(DType dtype) {
  return std::ranges::find_if(kScalarTypes, [&](const auto& pair) { return pair.first == dtype; })->second;
}

/// The emulator's tensors are CPU tensors.
inline at::Device device_of(const Device& device) {
  if (device.kind() != DeviceKind::Cuda) return at::kCPU;
  return {at::kCUDA, static_cast<at::DeviceIndex>(device.ordinal())};
}

inline Stream current_stream(const Device& device) {
  if (device.kind() != DeviceKind::Cuda) return nullptr;
  return c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device_of(device)).native_handle();
}

/// Borrows the tensor's memory. Errors call it `name`.
inline DeviceTensor view_of(const at::Tensor& tensor, const std::string& name = "tensor") {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_neg() ||
      !(tensor.is_cpu() || tensor.is_cuda())) {
    throw Error("'" + name + "' must be a plain strided tensor on the CPU or a GPU");
  }
  const auto* known = std::ranges::find_if(
      kScalarTypes, [&](const auto& pair) { return pair.second == tensor.scalar_type(); });
  if (known == kScalarTypes.end()) {
    throw Error("'" + name + "' is " + std::string(c10::toString(tensor.scalar_type())) +
                ", which meshfuse lacks");
  }
  return {.data = tensor.data_ptr(),
          .dtype = known->first,
          .shape = tensor.sizes().vec(),
          .strides = tensor.strides().vec(),
          .device = tensor.is_cuda() ? DLDevice{kDLCUDA, tensor.device().index()} : DLDevice{kDLCPU, 0}};
}

inline DeviceTensors views_of(const Tensors& tensors) {
  DeviceTensors views;
  for (const auto& [name, tensor] : tensors) views.emplace(name, view_of(tensor, name));
  return views;
}

/// libtorch's memory, for work on its current stream. One thread at a time may use it.
class TensorAllocator final : public Allocator {
 public:
  explicit TensorAllocator(const Device& device) : options_(device_of(device)) {}

  void* allocate(std::size_t bytes, Stream /*stream*/) override {
    const at::Tensor block = at::empty({static_cast<std::int64_t>(bytes)}, options_.dtype(at::kByte));
    return blocks_.emplace(block.data_ptr(), block).first->first;
  }
  void free(void* memory, std::size_t /*bytes*/, Stream /*stream*/) noexcept override {
    blocks_.erase(memory);
  }

  /// An ordinary tensor for an output that was allocated here. It keeps the memory for as long as it needs.
  at::Tensor share(const DeviceTensor& view) const {
    const at::TensorOptions options = options_.dtype(scalar_type_of(view.dtype));
    if (std::ranges::count(view.shape, 0) > 0) return at::empty(view.shape, options);
    return at::empty({0}, options).set_(blocks_.at(view.data).storage(), 0, view.shape, view.strides);
  }

 private:
  at::TensorOptions options_;
  std::map<void*, at::Tensor> blocks_;
};

/// Runs on this rank's pieces, asynchronously. An output that overwrites an input is that input.
inline Tensors run(const Executor& executor, const Tensors& inputs, const SizeValues& sizes = {},
                   const ScalarValues& scalars = {}) {
  for (const auto& [name, tensor] : inputs) {
    if (c10::GradMode::is_enabled() && tensor.defined() && tensor.requires_grad()) {
      throw Error("'" + name +
                  "' requires grad, and a fusion has no derivative: call it under a NoGradGuard " +
                  "or in an autograd Function");
    }
  }
  const auto allocator = std::make_shared<TensorAllocator>(executor.device());
  const DeviceTensors views = executor.run(views_of(inputs), {.sizes = sizes,
                                                              .scalars = scalars,
                                                              .stream = current_stream(executor.device()),
                                                              .allocator = allocator});

  Tensors outputs;
  for (const OutputDescription& output : executor.planner().fusion().outputs()) {
    const auto view = views.find(output.name);
    if (view == views.end()) continue;
    const at::Tensor tensor = output.into ? inputs.at(*output.into) : allocator->share(view->second);
    // So that autograd notices if it had saved the old value.
    if (output.into && !tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    outputs.emplace(output.name, tensor);
  }
  return outputs;
}

}  // namespace meshfuse::libtorch
