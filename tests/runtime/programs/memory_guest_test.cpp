// What a process keeps of shapes and kernels that it has finished with. It runs on the stand-ins, with
// MESHFUSE_LOADED_KERNELS=8.
#include <malloc.h>

#include "runtime/fixtures.h"
#include "runtime/programs/new_work.h"
#include "stand_ins/counts.h"
#include "stand_ins/graph_capture.h"

namespace meshfuse {
namespace {

class FewKernels : public ::testing::Test {
 protected:
  void SetUp() override {
    if (stand_in::counts() == nullptr || getenv("MESHFUSE_LOADED_KERNELS") == nullptr)
      GTEST_SKIP() << "needs the stand-ins and MESHFUSE_LOADED_KERNELS";
  }
  static Device gpu() { return Device::open({.kind = DeviceKind::Cuda}); }
  static long loaded_modules() {
    return stand_in::counts()->module_loads - stand_in::counts()->module_unloads;
  }
};
using QuietFewKernels = FewKernels;

/// The most heap in use before and after the middle of some work. Caches that are emptied when they are full
/// make any one moment meaningless.
struct HeapPeaks {
  int middle;
  std::size_t before = 0, after = 0;

  void note(int done) {
    if (done % 16 != 0) return;
    std::size_t& peak = done <= middle ? before : after;
    peak = std::max(peak, mallinfo2().uordblks);
  }
};

TEST_F(QuietFewKernels, NewShapesStopTakingMemory) {
  constexpr int kShapes = 18000;
  HeapPeaks peaks{kShapes / 2};
  EXPECT_EQ(run_new_shapes(gpu(), kShapes, [&](int done) { peaks.note(done); }).calls, kShapes);
  EXPECT_LT(peaks.after, peaks.before + 64 * kShapes / 2);
}

TEST_F(QuietFewKernels, NewKernelsStopTakingMemory) {
  constexpr int kKernels = 640;  // half of them fill NVRTC's cache
  const long loads = stand_in::counts()->module_loads;
  HeapPeaks peaks{kKernels / 2};
  run_new_kernels(gpu(), kKernels, [&](int done) { peaks.note(done); });
  EXPECT_EQ(stand_in::counts()->module_loads - loads, kKernels);
  EXPECT_LE(loaded_modules(), 10);
  EXPECT_LT(peaks.after, peaks.before + 256 * kKernels / 2);
}

// The stand-in refuses to unload a kernel that a stream or a graph holds.
TEST_F(FewKernels, UnloadingSparesPlansGraphsAndCaptures) {
  const Device device = gpu();
  const auto stream = device.create_stream();
  const DeviceTensor x = upload(device, counting({4}));
  const auto adding = [&](int addend) {
    return Executor(
        read_program("x = input(f32, [4])\ny = x + " + std::to_string(addend) + "\noutput(y, into=x)"),
        device);
  };
  const auto run = [&](const Executor& executor) {
    executor.run_into({{"x", x}}, {}, {.stream = stream.get()});
  };
  const auto load_others = [&](int first) {
    for (int i = first; i < first + 12; ++i) adding(i).bind({{"x", x}}, {}, {.stream = stream.get()});
  };

  const Executor kept = adding(10);
  run(kept);
  run(adding(100));
  const testing::CapturedGraph graph(device, stream.get(), [&] {
    run(adding(1000));
    load_others(20);
  });
  EXPECT_EQ(stand_in::counts()->module_unloads, 0);
  load_others(40);
  EXPECT_LE(loaded_modules(), 12);
  graph.replay();
  run(kept);
  device.synchronize(stream.get());
  EXPECT_THAT(values_of(device, x), ::testing::ElementsAre(1120, 1121, 1122, 1123));
}

}  // namespace
}  // namespace meshfuse
