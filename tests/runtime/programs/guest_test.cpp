// The executor inside someone else's trainer: on a GPU, or on the stand-ins for NVIDIA's libraries.
#include <cstdlib>
#include <thread>

#include "device/device.h"
#include "runtime/fixtures.h"
#include "runtime/programs/heap_count.h"
#include "stand_ins/counts.h"
#include "stand_ins/graph_capture.h"

namespace meshfuse {
namespace {

using ::testing::ElementsAre;

/// Hands out one block again and again, as a caching allocator would.
class OneBlockAllocator : public Allocator {
 public:
  OneBlockAllocator(const Device& device, std::size_t bytes)
      : block_(upload(device, HostTensor::zeros(DType::U8, {static_cast<std::int64_t>(bytes)}))) {}
  void* allocate(std::size_t /*bytes*/, Stream /*stream*/) override { return block_.data; }
  void free(void* /*memory*/, std::size_t /*bytes*/, Stream /*stream*/) noexcept override {}

 private:
  DeviceTensor block_;
};

TEST(QuietGuest, AWarmCallNeitherAllocatesNorWaits) {
  const stand_in::Counts* driver = stand_in::counts();
  if (driver == nullptr) GTEST_SKIP() << "only the stand-in counts its calls";
  const Device device = Device::open({.kind = DeviceKind::Cuda});
  // The transposed read makes the in-place result pass through the workspace.
  const Executor executor(read_program(R"(
n = dim(64)
s = scalar(1.0)
x = input(f32, [n, n])
b = input(f32, [n])
y = transpose(x, 0, 1) * exp(s) + b
z = -b
output(y, into=x)
output(z)
)"),
                          device);
  const DeviceTensor x = upload(device, counting({64, 64})), z = upload(device, counting({64}));
  const std::array b{upload(device, counting({64})), upload(device, counting({64})),
                     upload(device, counting({64}), {}, 1)};
  const std::size_t workspace = executor.layout({{"x", x}, {"b", b[0]}}).workspace_bytes;
  ASSERT_GT(workspace, 0);
  const auto stream = device.create_stream();
  RunOptions options{.sizes = {{"n", 64}},
                     .scalars = {{"s", 0.0}},
                     .stream = stream.get(),
                     .allocator = std::make_shared<OneBlockAllocator>(device, 2 * workspace)};
  BoundCall call = executor.bind({{"x", x}, {"b", b[0]}}, {}, options);
  const auto calls = [&](double scalar) {
    options.scalars.at("s") = scalar;
    for (const DeviceTensor& bias : b) {
      executor.run_into({{"b", bias}, {"x", x}}, {{"z", z}}, options);
      call.set_input("b", bias.data);
      call.set_output("z", z.data);
      call.set_scalar("s", scalar);
      call.run();
    }
  };
  const auto tally = [&] {
    return std::array{heap_allocations(), driver->allocations.load(), driver->synchronizations.load(),
                      driver->module_loads.load()};
  };
  calls(1);
  const auto before = tally();
  const long launches = driver->launches;
  calls(2);
  const auto after = tally();
  EXPECT_GT(before[0], 0);
  EXPECT_EQ(after, before);
  EXPECT_GE(driver->launches - launches, 2 * 6);
}

TEST(QuietGuest, AWarmCallThatChecksIndicesDoesNotAllocate) {
  if (stand_in::counts() == nullptr) GTEST_SKIP() << "a real driver may allocate";
  const Device device = Device::open({.kind = DeviceKind::Cuda});
  const Executor executor(
      read_program("x = input(f32, [4])\ni = input(i64, [1])\ny = index_select(x, 0, i)\noutput(y)"), device);
  const DeviceTensor x = upload(device, counting({4})), y = upload(device, counting({1})),
                     i = upload(device, HostTensor::zeros(DType::I64, {1}));
  const auto call = [&] { executor.run_into({{"x", x}, {"i", i}}, {{"y", y}}); };
  call();
  std::jthread(call).join();  // so that the executor last served another thread
  const long before = heap_allocations();
  call();
  EXPECT_EQ(heap_allocations(), before);
}

/// For a program that overwrites its input x: what x holds after one run, and after a replay of the next.
void expect_run_then_replay(const Executor& executor, const HostTensor& input,
                            const std::vector<double>& after_run, const std::vector<double>& after_replay) {
  const Device& device = executor.device();
  const auto stream = device.create_stream();
  const DeviceTensor x = upload(device, input);
  const auto allocator =
      std::make_shared<OneBlockAllocator>(device, executor.layout({{"x", x}}).workspace_bytes);
  BoundCall call = executor.bind({{"x", x}}, {}, {.stream = stream.get(), .allocator = allocator});
  call.run();
  const testing::CapturedGraph graph(device, stream.get(), [&] { call.run(); });
  executor.synchronize(stream.get());
  EXPECT_EQ(values_of(device, x), after_run);
  graph.replay();
  executor.synchronize(stream.get());
  EXPECT_EQ(values_of(device, x), after_replay);
}

TEST(Guest, AWarmCallWithAttentionCanBeCapturedAndReplayed) {
  if (Device::gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
  const Device device = Device::open({.kind = DeviceKind::Cuda});
  // Equal scores make each row the mean of the two, so dv is the mean of the cotangent's rows.
  const Executor executor(read_program(R"(
x = input(f32, [2])
v = cast(expand(reshape(x, [1, 1, 2, 1]), [1, 1, 2, 8]), bf16)
q = full(bf16, [1, 1, 2, 8], 0)
a = attention(q, q, v)
dv, = grad(a, [v], v)
y = x + reshape(mean(cast(a + dv, f32), 3), [2])
output(y, into=x))"),
                          device);
  expect_run_then_replay(executor, counting({2}), {1, 2}, {4, 5});
}

TEST(Guest, AWarmCallWithAMatmulCanBeCapturedAndReplayed) {
  if (Device::gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
  const Device device = Device::open({.kind = DeviceKind::Cuda});
  const Executor executor(read_program("x = input(f32, [2, 2])\ny = matmul(x + 1, x) - 1\noutput(y, into=x)"),
                          device);
  expect_run_then_replay(executor, counting({2, 2}), {3, 6, 7, 14}, {60, 121, 128, 257});
}

const char* const kThreeUpdates = R"(
s = scalar(1.0)
a = input(f32, [2])
b = input(f32, [3])
c = input(f32, [2])
x = a + s
y = b + s
z = c + s
output(x, into=a)
output(y, into=b)
output(z, into=c))";

TEST(QuietGuest, AWarmBatchIsOneLaunchAndNothingElse) {
  const stand_in::Counts* driver = stand_in::counts();
  if (driver == nullptr) GTEST_SKIP() << "only the stand-in counts its calls";
  const Device device = Device::open({.kind = DeviceKind::Cuda});
  const Executor executor(read_program(kThreeUpdates), device);
  const DeviceTensor a = upload(device, counting({2})), b = upload(device, counting({3})),
                     c = upload(device, counting({2}));
  BoundCall call = executor.bind({{"a", a}, {"b", b}, {"c", c}}, {});
  call.run();
  const auto tally = [&] {
    return std::array{heap_allocations(), driver->allocations.load(), driver->synchronizations.load()};
  };
  const auto before = tally();
  const long launches = driver->launches;
  call.run();
  EXPECT_EQ(tally(), before);
  EXPECT_EQ(driver->launches, launches + 1);
}

TEST(Guest, AGraphKeepsTheTableOfItsBatch) {
  if (Device::gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
  const Device device = Device::open({.kind = DeviceKind::Cuda});
  const Executor executor(read_program(kThreeUpdates), device);
  const auto stream = device.create_stream();
  const DeviceTensor a = upload(device, counting({2})), b = upload(device, counting({3})),
                     c = upload(device, counting({2}));
  BoundCall call = executor.bind({{"a", a}, {"b", b}, {"c", c}}, {}, {.stream = stream.get()});
  call.run();
  const testing::CapturedGraph graph(device, stream.get(), [&] { call.run(); });
  call.set_scalar("s", 100.0);
  call.run();
  graph.replay();
  executor.synchronize(stream.get());
  EXPECT_THAT(values_of(device, b), ElementsAre(102, 103, 104));
  EXPECT_THAT(values_of(device, c), ElementsAre(102, 103));
}

TEST(Guest, AGraphOwnsTheWorkspaceThatItsCallerDidNotGive) {
  if (Device::gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
  const Device device = Device::open({.kind = DeviceKind::Cuda});
  const Executor executor(read_program("x = input(f32, [2, 2])\ny = matmul(x + 1, x) - 1\noutput(y, into=x)"),
                          device);
  const auto stream = device.create_stream();
  const DeviceTensor x = upload(device, counting({2, 2}));
  ASSERT_GT(executor.layout({{"x", x}}).workspace_bytes, 0);
  const auto call = [&] { executor.run_into({{"x", x}}, {}, {.stream = stream.get()}); };
  call();
  const testing::CapturedGraph graph(device, stream.get(), call);
  graph.replay();
  graph.replay();
  executor.synchronize(stream.get());
  EXPECT_THAT(values_of(device, x), ElementsAre(19275, 38734, 40763, 81914));
}

TEST(Guest, AGraphOutlivesTheEvictionOfItsPlan) {
  if (Device::gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
  const Device device = Device::open({.kind = DeviceKind::Cuda});
  const Executor executor(read_program("x = input(f32, [4])\ny = x + 1\noutput(y, into=x)"), device,
                          {.max_plans = 1});
  const auto stream = device.create_stream();
  const DeviceTensor x = upload(device, counting({4})), misaligned = upload(device, counting({4}), {}, 1);
  const auto call = [&](const DeviceTensor& input) {
    executor.run_into({{"x", input}}, {}, {.stream = stream.get()});
  };
  call(x);
  const testing::CapturedGraph graph(device, stream.get(), [&] { call(x); });
  call(misaligned);
  EXPECT_EQ(executor.statistics().plans, 2);
  graph.replay();
  executor.synchronize(stream.get());
  EXPECT_THAT(values_of(device, x), ElementsAre(2, 3, 4, 5));
}

TEST(Guest, AGraphIsNotLeftToOwnAnOutput) {
  if (Device::gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
  const Device device = Device::open({.kind = DeviceKind::Cuda});
  const Executor executor(read_program("x = input(f32, [2, 2])\ny = -x\noutput(y)"), device);
  const auto stream = device.create_stream();
  const DeviceTensor x = upload(device, counting({2, 2}));
  const auto call = [&] { executor.run({{"x", x}}, {.stream = stream.get()}); };
  call();
  executor.synchronize(stream.get());  // x is freed on another stream
  const testing::CapturedGraph graph(device, stream.get(), [&] {
    EXPECT_THAT(call,
                ::testing::ThrowsMessage<Error>(::testing::HasSubstr("give the outputs or an allocator")));
  });
}

TEST(Guest, ProfilingAndTuningTimeAColdCacheOnABusyStream) {
  const stand_in::Counts* driver = stand_in::counts();
  if (driver == nullptr) GTEST_SKIP() << "only the stand-in judges a timing";
  const Device device = Device::open({.kind = DeviceKind::Cuda});
  const ScratchFolder cache;
  const ScopedVariable records("MESHFUSE_CACHE_DIR", cache.path);
  const Executor executor(read_program("x = input(f32, [4])\ny = x + 1\noutput(y, into=x)"), device);
  const DeviceTensor x = upload(device, counting({4}));
  BoundCall call = executor.bind({{"x", x}}, {});
  const auto unfair = [&] {
    return std::array{driver->timings_on_an_idle_stream.load(), driver->timings_with_a_warm_cache.load()};
  };
  const auto before = unfair();
  call.run();
  executor.synchronize();
  call.profile();
  EXPECT_THAT(values_of(device, x), ElementsAre(2, 3, 4, 5));
  call.tune(2);
  EXPECT_EQ(unfair(), before);

  // The stand-in does object to a plain timing.
  device.impl().create_event()->record(nullptr);
  call.run();
  executor.synchronize();
  EXPECT_THAT(unfair(), ElementsAre(before[0] + 1, before[1] + 1));
}

TEST(Guest, AccessesHave32BytesOnlyWhereNvrtcKeepsThemWhole) {
  if (stand_in::counts() == nullptr) GTEST_SKIP() << "only the stand-ins can change their versions";
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // a process asks for the versions only once
  const auto print_widths = [](const char* settings) {
    setenv("MESHFUSE_STAND_IN", settings, 1);
    setenv("MESHFUSE_TEST_DEVICE", "cuda", 1);
    const char* program = "x = input(f32, [1048576])\ny = -x\noutput(y)";
    const PlanDescription plan = Planner(read_program(program)).describe({.arch = "sm_100"});
    std::fprintf(stderr, "planned %d, ran %d", plan.steps.at(0).tensors.at(0).vector_width,
                 harness::run_and_check(program).width("x"));
    std::_Exit(::testing::Test::HasFailure() ? 1 : 0);
  };
  EXPECT_EXIT(print_widths("sm_100"), ::testing::ExitedWithCode(0), "planned 8, ran 8");
  EXPECT_EXIT(print_widths("sm_100,old"), ::testing::ExitedWithCode(0), "planned 4, ran 4");
}

TEST(Guest, TracingPinsAFaultToItsStep) {
  if (stand_in::counts() == nullptr) GTEST_SKIP() << "a real GPU need not notice a read past an allocation";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto read_past_the_end = [] {
    setenv("MESHFUSE_TRACE_STEPS", "1", 1);
    const Device device = Device::open({.kind = DeviceKind::Cuda});
    const Executor executor(read_program("x = input(f32, [2, 2])\nb = input(f32, [65536, 1, 1])\n"
                                         "y = matmul(x, x) + b\noutput(y)"),
                            device);
    const DeviceTensor x = upload(device, counting({2, 2}));
    DeviceTensor b = upload(device, counting({1, 1, 1}));
    b.shape[0] = 65536;
    std::fputs(error_of([&] { executor.run({{"x", x}, {"b", b}}); }).c_str(), stderr);
    std::_Exit(0);
  };
  EXPECT_EXIT(read_past_the_end(), ::testing::ExitedWithCode(0),
              "rank 0 has ended step 0 .matmul.*rank 0 starts step 1 .kernel.*step 1 .*must restart");
}

TEST(Guest, RanksOnTheirOwnGpusCommunicateByNcclOnTheCallersStream) {
  if (Device::gpu_count() < 2) GTEST_SKIP() << "needs 2 GPUs";
  const Fusion fusion = read_program(R"(
m = mesh(d=2)
x = input(f32, [5, 8], shard=[d, None])
y = x - sum(x, 0)
output(y, shard=[None, d])
)");
  const HostTensors inputs = random_inputs(fusion);
  const auto run_rank = [&](const Communicator& host) {
    const auto broadcast = [&](std::span<std::byte> bytes) {
      const std::string_view own(reinterpret_cast<const char*>(bytes.data()), bytes.size());
      host.all_gather_host(own, "the id")[0].copy(reinterpret_cast<char*>(bytes.data()), bytes.size());
    };
    const Device device = Device::open({.kind = DeviceKind::Cuda, .ordinal = host.rank()});
    const auto stream = device.create_stream();
    const Executor executor(fusion, nccl::connect(host.rank(), 2, broadcast, {.device = device}));
    const DeviceTensors pieces = executor.scatter(inputs);
    const auto gathered = executor.gather(executor.run(pieces, {.stream = stream.get()}), {}, stream.get());
    if (host.rank() != 0) return;
    EXPECT_EQ(compare_with_reference(fusion, inputs, gathered.whole)[0].mismatches, 0);
  };
  run_in_process(2, run_rank, {.device = emulator()});
}

}  // namespace
}  // namespace meshfuse
