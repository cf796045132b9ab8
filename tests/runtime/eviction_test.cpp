#include "device/device.h"
#include "runtime/fixtures.h"
#include "runtime/rank_runtime.h"

namespace meshfuse {
namespace {

using testing::HasSubstr;

class ExecutorEviction : public testing::Test {
 protected:
  /// Each of these alignments allows another width, and so needs another plan.
  static constexpr int kAligned = 0, kOdd = 1, kEven = 2;

  DeviceTensor input(int offset, int rows = 4) const {
    return upload(device, counting({rows, 64}), {}, offset);
  }
  /// Runs and checks the call, and gives the number of plans made so far.
  int64_t plans_after(const Executor& executor, int offset, int rows = 4) const {
    const DeviceTensor y = executor.run({{"x", input(offset, rows)}}).at("y");
    EXPECT_EQ(download(device, y).bytes, counting({rows, 64}, 1).bytes);
    return executor.statistics().plans;
  }

  Device device = harness::test_device();
  Fusion fusion = read_program("n = dim(4)\nx = input(f32, [n, 64])\ny = x + 1\noutput(y)");
};

TEST_F(ExecutorEviction, TakesTheLeastRecentlyUsedPlan) {
  const Executor executor(fusion, device, {.max_plans = 2});
  EXPECT_EQ(plans_after(executor, kAligned), 1);
  EXPECT_EQ(plans_after(executor, kOdd), 2);
  EXPECT_EQ(plans_after(executor, kAligned), 2);
  EXPECT_EQ(plans_after(executor, kEven), 3);
  EXPECT_EQ(plans_after(executor, kAligned), 3);
  EXPECT_EQ(plans_after(executor, kOdd), 4);
  EXPECT_THAT(error_of([&] { Executor(fusion, device, {.max_plans = 0}); }), HasSubstr("max_plans is 0"));
}

TEST_F(ExecutorEviction, FreesThePlanAndItsKernels) {
  RankRuntime runtime(fusion, device, std::nullopt, {.max_plans = 1});
  const auto signature = [&](int offset) {
    CallArguments arguments;
    runtime.reader().read({{"x", input(offset)}}, {}, {}, arguments);
    return arguments.signature;
  };
  const std::weak_ptr<const Kernel> kernel = runtime.load(signature(kAligned))->steps.at(0).kernel;
  const std::weak_ptr<const compile::ReusablePlan> plan = runtime.forecast(signature(kAligned)).call.reusable;
  EXPECT_FALSE(kernel.expired() || plan.expired());
  runtime.forecast(signature(kOdd));  // as `layout` does, which compiles nothing
  EXPECT_TRUE(kernel.expired() && plan.expired());
}

TEST_F(ExecutorEviction, SparesABoundCall) {
  const Executor executor(fusion, device, {.max_plans = 1});
  const DeviceTensor x = input(kAligned);
  BoundCall call = executor.bind({{"x", x}});
  EXPECT_EQ(plans_after(executor, kOdd), 2);
  call.run();
  EXPECT_EQ(download(device, call.outputs().at("y")).bytes, counting({4, 64}, 1).bytes);
  EXPECT_EQ(executor.statistics().plans, 2);
}

TEST_F(ExecutorEviction, LeavesAnIndexErrorItsMessage) {
  const Executor executor(
      read_program("x = input(f32, [4, 64])\ni = input(i64, [1])\ny = index_select(x, 0, i)\noutput(y)"),
      device, {.max_plans = 1});
  HostTensor index = HostTensor::zeros(DType::I64, {1});
  index.set(0, 4);
  const DeviceTensor x = input(kAligned), bad = upload(device, index);
  executor.run({{"x", x}, {"i", bad}});
  executor.bind({{"x", input(kOdd)}, {"i", bad}});
  EXPECT_EQ(executor.statistics().plans, 2);
  EXPECT_THAT(error_of([&] { executor.synchronize(); }),
              HasSubstr("an index into x is out of range, in step 0"));
}

TEST_F(ExecutorEviction, OnOneRankAloneKeepsTheRanksInStep) {
  const Fusion sharded = read_program(R"(
m = mesh(d=2)
x = input(f32, [8, 64], shard=[d, None])
y = sum(x + 1, 0)
output(y, shard=[None])
)");
  const auto run_rank = [&](const Communicator& communicator) {
    const Executor executor(sharded, communicator, {.max_plans = 1});
    for (const int offset : {kAligned, kOdd, kAligned}) {
      const DeviceTensor x = input(communicator.rank() == 0 ? offset : kAligned);
      EXPECT_EQ(values_of(device, executor.run({{"x", x}}).at("y"))[0], 2 * (1 + 65 + 129 + 193));
    }
    EXPECT_EQ(executor.statistics().plans, communicator.rank() == 0 ? 3 : 1);
  };
  run_in_process(2, run_rank, {.device = device});
}

// Distributions are never evicted, so their number must not follow that of the sizes.
TEST(Distributions, AreSharedBySizesOfOneMagnitude) {
  const Fusion fusion = read_program(R"(
m = mesh(d=4)
t = dim(32)
x = input(bf16, [t, 4096], shard=[d, None])
up = input(bf16, [8192, 4096], shard=[d, None])
down = input(bf16, [4096, 8192], shard=[None, d])
y = linear(reshard(tanh(linear(x, up)), [None, d]), down)
output(y, shard=[d, None])
)");
  const compile::Program program(fusion, {.peer_memory = true});
  for (std::int64_t rows = 1; rows <= 100000; ++rows) program.distribution(std::array{rows});
  EXPECT_LT(program.distribution_count(), 200);
}

}  // namespace
}  // namespace meshfuse
