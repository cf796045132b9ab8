// Everything in meshfuse/torch.h.

#undef NDEBUG
#include <meshfuse/torch.h>

#include <ATen/ops/ones.h>
#include <meshfuse/ops.h>

#include <cassert>

int main() {
  namespace libtorch = meshfuse::libtorch;
  meshfuse::Fusion f;
  f.output("y", f.input("x", meshfuse::DType::F32, {f.dim("n")}) * f.scalar("a", 2.0));
  const meshfuse::Device device = meshfuse::Device::open({.kind = meshfuse::DeviceKind::Emulator});
  const meshfuse::Executor executor(f, device);

  assert(libtorch::kScalarTypes.at(0).second == libtorch::scalar_type_of(meshfuse::DType::F64));
  const libtorch::Tensors inputs{{"x", at::ones({6}, libtorch::device_of(device))}};
  assert(libtorch::view_of(inputs.at("x"), "x").data == libtorch::view_of(inputs.at("x")).data);
  assert(libtorch::run(executor, inputs).at("y").sum().item<float>() == 12);
  assert(libtorch::run(executor, inputs, {{"n", 6}}, {{"a", 3.0}}).at("y").sum().item<float>() == 18);

  const auto allocator = std::make_shared<libtorch::TensorAllocator>(device);
  const meshfuse::DeviceTensors outputs = executor.run(
      libtorch::views_of(inputs), {.stream = libtorch::current_stream(device), .allocator = allocator});
  assert(allocator->share(outputs.at("y")).sum().item<float>() == 12);
}
