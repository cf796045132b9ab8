#include <dlfcn.h>
#include <gtest/gtest.h>

#include <atomic>

#include "device/device.h"
#include "stand_ins/counts.h"
#include "stand_ins/graph_capture.h"

namespace meshfuse::testing {
namespace {

TEST(CudnnPlans, AreBoundedButOutliveAGraphThatCapturedThem) {
  if (stand_in::counts() == nullptr) GTEST_SKIP() << "needs the stand-ins";
  const Device device = Device::open({.kind = DeviceKind::Cuda});
  const std::shared_ptr<void> stream = device.create_stream();
  constexpr std::size_t kPart = 8192;
  auto* memory = static_cast<std::byte*>(device.allocate(4 * kPart, stream.get()));
  device.impl().clear(memory, 4 * kPart, stream.get());
  const HeadsView input{memory, 8, 8, 8};
  FusedAttention attention{.batches = 1,
                           .heads = 1,
                           .key_heads = 1,
                           .queries = 1,
                           .keys = 2,
                           .width = 8,
                           .value_width = 8,
                           .q = input,
                           .k = input,
                           .v = input,
                           .output = {memory + kPart, 8, 8, 8},
                           .statistics = reinterpret_cast<float*>(memory + 2 * kPart),
                           .workspace = memory + 3 * kPart};
  ASSERT_LE(device.impl().attention_workspace_bytes(attention), kPart);
  const CapturedGraph graph(device, stream.get(), [&] { device.impl().attention(attention, stream.get()); });

  for (attention.keys = 3; attention.keys < 1100; ++attention.keys)
    device.impl().attention_workspace_bytes(attention);
  const auto* plans =
      static_cast<const std::atomic<int>*>(dlsym(dlopen("libcudnn.so.9", RTLD_LAZY), "stand_in_cudnn_plans"));
  ASSERT_NE(plans, nullptr);
  EXPECT_LT(*plans, 1050);

  graph.replay();
  EXPECT_NO_THROW(device.synchronize(stream.get()));
  device.free(memory, stream.get());
}

}  // namespace
}  // namespace meshfuse::testing
