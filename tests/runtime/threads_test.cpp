// One executor among threads, forks and interruptions.
#include <barrier>
#include <latch>
#include <thread>

#include "harness/forked_child.h"
#include "harness/interruption.h"
#include "runtime/fixtures.h"

namespace meshfuse {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class ExecutorThreads : public testing::Test {
 protected:
  DeviceTensor index(int value) const {
    HostTensor host = HostTensor::zeros(DType::I64, {1});
    host.set(0, value);
    return upload(device, host);
  }
  std::string error_of_run(const DeviceTensor& i) const {
    return error_of([&] {
      executor.run({{"table", table}, {"i", i}});
      device.synchronize();
    });
  }
  std::string error_of_synchronize() const {
    return error_of([&] { executor.synchronize(); });
  }

  Device device = harness::test_device();
  Executor executor{
      read_program(
          "table = input(f32, [4, 8])\ni = input(i64, [1])\ny = index_select(table, 0, i)\noutput(y)"),
      device};
  DeviceTensor table = upload(device, counting({4, 8})), good = index(3), bad = index(4);
};

TEST_F(ExecutorThreads, EachGetTheirOwnIndexErrors) {
  std::barrier turn(2);
  const std::jthread careless([&] {
    BoundCall bound = executor.bind({{"table", table}, {"i", bad}});
    for (const bool by_binding : {false, true}) {
      by_binding ? bound.run() : void(error_of_run(bad));
      device.synchronize();
      turn.arrive_and_wait();
      turn.arrive_and_wait();
      EXPECT_THAT(by_binding ? error_of_run(good) : error_of_synchronize(),
                  HasSubstr("into table is out of range"));
      EXPECT_EQ(error_of_synchronize(), "no error");
    }
  });
  for (int round = 0; round < 2; ++round) {
    turn.arrive_and_wait();
    EXPECT_EQ(error_of_run(good), "no error");
    EXPECT_EQ(error_of_synchronize(), "no error");
    turn.arrive_and_wait();
  }
}

TEST_F(ExecutorThreads, ThatHaveEndedLeaveTheirIndexErrorsToSynchronize) {
  EXPECT_EQ(error_of_run(good), "no error");
  std::jthread([&] { EXPECT_EQ(error_of_run(bad), "no error"); }).join();
  // Enough that the flag passes to another thread.
  for (int i = 0; i < 100; ++i) {
    std::jthread([&] {
      EXPECT_EQ(error_of_run(good), "no error");
      EXPECT_EQ(error_of_run(good), "no error");
    }).join();
  }
  EXPECT_THAT(error_of_synchronize(), HasSubstr("out of range"));
  EXPECT_EQ(error_of_synchronize(), "no error");
}

TEST_F(ExecutorThreads, ThatOnlyWaitGetTheIndexErrorsOfThoseThatRun) {
  EXPECT_EQ(error_of_run(bad), "no error");
  std::jthread([&] { EXPECT_THAT(error_of_synchronize(), HasSubstr("out of range")); }).join();
  EXPECT_EQ(error_of_synchronize(), "no error");
}

constexpr std::string_view kTwice = "n = dim(4)\nx = input(f32, [n])\ny = x * 2\noutput(y)";

TEST(ForkedChild, UsesAnExecutorThatAnotherThreadWasPlanningFor) {
  const Device device = emulator();
  const Executor executor(read_program(kTwice), device);
  const DeviceTensor x = upload(device, counting({2}));
  const auto doubles = [&] {
    return values_of(device, executor.run({{"x", x}}).at("y")) == std::vector{0., 2.};
  };
  // The interruption check is a way to stop a thread in the middle of planning.
  std::latch planning(1), forked(1);
  const std::jthread planner([&] {
    const ScopedInterruption pause([&] {
      if (!planning.try_wait()) planning.count_down();
      forked.wait();
      return false;
    });
    EXPECT_TRUE(doubles());
  });
  planning.wait();
  EXPECT_EQ(executor.statistics().plans, 0);
  EXPECT_TRUE(holds_in_forked_child(doubles));
  forked.count_down();
}

TEST(ForkedChild, PlansAndRunsWhateverOtherThreadsWereDoing) {
  const Device device = emulator();
  const Fusion fusion = read_program(kTwice);
  const Executor shared(fusion, device);
  const DeviceTensor x = upload(device, counting({2}));
  const auto doubles = [&](const Executor& executor) {
    return values_of(device, executor.run({{"x", x}}).at("y")) == std::vector{0., 2.};
  };
  ASSERT_TRUE(doubles(shared));
  const std::jthread warm([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) ASSERT_TRUE(doubles(shared));
  });
  const std::jthread cold([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) ASSERT_TRUE(doubles(Executor(read_program(kTwice), device)));
  });
  for (int i = 0; i < 100; ++i) {
    ASSERT_TRUE(holds_in_forked_child([&] { return doubles(shared) && doubles(Executor(fusion, device)); }));
  }
}

TEST(Interruption, EndsPlanningOrEmulationAndLeavesTheExecutorUsable) {
  const Device device = emulator();
  const Executor executor(read_program(kTwice), device);
  const DeviceTensor x = upload(device, counting({3}));
  for (const int plans : {0, 1}) {
    {
      const ScopedInterruption interruption;
      EXPECT_THROW(executor.run({{"x", x}}), Interrupted);
    }
    EXPECT_EQ(executor.statistics().plans, plans);
    EXPECT_THAT(values_of(device, executor.run({{"x", x}}).at("y")), ElementsAre(0, 2, 4));
  }
}

TEST(Interruption, EndsAWaitForARankAndTellsThatRank) {
  const std::vector<Communicator> ranks = connect_in_process(2, {.device = emulator()});
  const ScopedInterruption interruption;
  EXPECT_THROW(ranks[0].all_gather_host("a", "the roll call"), Interrupted);
  EXPECT_THAT(error_of([&] { ranks[1].all_gather_host("b", "the roll call"); }),
              HasSubstr("rank 0 gave up: the roll call: interrupted"));
}

TEST(Interruption, ReachesEveryRankOfTheProcess) {
  for (const bool first_rank_works : {false, true}) {
    std::atomic<int> interrupted = 0;
    const auto work = [&](const Communicator& communicator) {
      try {
        for (int i = 0; i < 6000 && (first_rank_works || communicator.rank() > 0); ++i) {
          check_interrupt();
          std::this_thread::sleep_for(std::chrono::milliseconds(10));
        }
      } catch (const Interrupted&) {
        ++interrupted;
        throw;
      }
    };
    const ScopedInterruption interruption;
    EXPECT_THROW(run_in_process(3, work, {.device = emulator()}), Interrupted);
    EXPECT_EQ(interrupted, first_rank_works ? 3 : 2);
  }
}

}  // namespace
}  // namespace meshfuse
