// Overlapped plans over NCCL, with a thread and a GPU for each rank: real ones, or the stand-ins.
#include <barrier>
#include <thread>

#include "comm/overlap_checks.h"
#include "runtime/edited_call.h"
#include "runtime/fixtures.h"
#include "runtime/programs/heap_count.h"
#include "runtime/programs/own_gpus.h"
#include "stand_ins/counts.h"
#include "stand_ins/graph_capture.h"

namespace meshfuse {
namespace {

using testing::CapturedGraph;

TEST(Guest, ExecutorsWithTwoStreamsShareAnNcclCommunicator) {
  if (Device::gpu_count() < 4) GTEST_SKIP() << "needs 4 GPUs";
  run_on_own_gpus(4, check_overlapped_programs);
}

/// What the warm calls of all four ranks ask of the stand-ins.
struct WarmCallCosts {
  long groups = 0, groups_of_highest_priority = 0, waits_between_streams = 0, event_records = 0;
  long collective_steps = 0, planned_waits = 0;
};

WarmCallCosts costs_of_a_warm_call(std::string_view program) {
  const stand_in::Counts& counts = *stand_in::counts();
  const Fusion fusion = read_program(program);
  const auto slow_calls = [&] { return counts.synchronizations + counts.allocations + counts.module_loads; };
  WarmCallCosts costs;
  std::barrier turn(4);
  run_on_own_gpus(4, [&](const Communicator& communicator) {
    WarmCall warm(fusion, communicator);
    const Executor& executor = warm.executor;
    BoundCall& call = warm.call;
    // One rank after another launches its whole call, so a call that waited for a peer would hang.
    for (int rank = 0; rank < 4; ++rank) {
      turn.arrive_and_wait();
      if (rank != communicator.rank()) continue;
      const auto tally = [&](int sign) {
        costs.groups += sign * counts.nccl_groups;
        costs.groups_of_highest_priority += sign * counts.nccl_groups_of_highest_priority;
        costs.waits_between_streams += sign * counts.waits_between_streams;
        costs.event_records += sign * counts.event_records;
      };
      const long slow_before = slow_calls();
      tally(-1);
      EXPECT_EQ(heap_allocations_outside_stand_ins([&] { call.run(); }), 0);
      tally(1);
      EXPECT_EQ(slow_calls(), slow_before);
      EXPECT_GT(heap_allocations_outside_stand_ins([&] { call.describe(); }), 0);
      for (const StepDescription& step : call.describe().steps) {
        costs.collective_steps += step.bytes_received ? 1 : 0;
        costs.planned_waits += std::ssize(step.after);
      }
    }
    turn.arrive_and_wait();
    executor.synchronize();
  });
  return costs;
}

TEST(Guest, AWarmOverlappedCallLaunchesOneGroupAStepAndNeitherAllocatesNorWaits) {
  if (stand_in::counts() == nullptr) GTEST_SKIP() << "only the stand-in counts its calls";
  if (Device::gpu_count() < 4) GTEST_SKIP() << "needs 4 GPUs";
  for (const std::string_view program : kOverlappedPrograms) {
    const WarmCallCosts costs = costs_of_a_warm_call(program);
    EXPECT_EQ(costs.groups, costs.collective_steps);
    EXPECT_EQ(costs.groups_of_highest_priority, costs.groups);
    EXPECT_GE(costs.waits_between_streams, std::max(costs.planned_waits, 4L));
    EXPECT_LE(costs.waits_between_streams, costs.planned_waits + 2L * 4);  // a fork and a join for each rank
  }
}

TEST(Guest, ACallOnOneStreamRecordsOnlyTheWatchdogsEvents) {
  if (stand_in::counts() == nullptr) GTEST_SKIP() << "only the stand-in counts its calls";
  if (Device::gpu_count() < 4) GTEST_SKIP() << "needs 4 GPUs";
  const ScopedVariable one_stream("MESHFUSE_DISABLE", "overlap");
  const WarmCallCosts costs = costs_of_a_warm_call(kPrefetchedLayers);
  EXPECT_GT(costs.groups, 0);
  EXPECT_EQ(costs.event_records, costs.groups);
  EXPECT_EQ(costs.waits_between_streams, 0);
  EXPECT_EQ(costs.groups_of_highest_priority, 0);
}

TEST(Guest, AnOverlappedCallIsCapturedWhileAnotherRunsBesideTheCapture) {
  if (Device::gpu_count() < 4) GTEST_SKIP() << "needs 4 GPUs";
  std::barrier turn(4);
  run_on_own_gpus(4, [&](const Communicator& communicator) {
    OverlappedCall captured(kMixedCollectives, communicator), eager(kPrefetchedLayers, communicator);
    for (OverlappedCall* each : {&captured, &eager}) {
      each->call.run();
      each->spoil_outputs();
    }
    turn.arrive_and_wait();  // a capture forbids some calls on every thread
    const CapturedGraph graph(communicator.device(), captured.stream(), [&] {
      captured.call.run();
      eager.call.run();
    });
    turn.arrive_and_wait();
    eager.expect_right_outputs();
    graph.replay();
    graph.replay();
    captured.expect_right_outputs();
    captured.spoil_outputs();
    captured.call.run();  // with the events that the graph was captured with
    captured.expect_right_outputs();
  });
}

/// Makes the launch of the kernel `a` fail.
void overfill_a_grid(EditedCall& call) {
  call.loaded.call.launches[call.loaded.call.slots[call.writer_of("a")].values].grid[1] = 1 << 20;
}

TEST(Guest, ARankThatFailsWithCollectivesInFlightEndsEveryRank) {
  if (Device::gpu_count() < 2) GTEST_SKIP() << "needs 2 GPUs";
  const ScopedVariable written_order("MESHFUSE_DISABLE", "reordering,grouping");
  std::barrier turn(2);
  const auto run_rank = [&](const Communicator& communicator) {
    EditedCall call(kKernelBetweenGathers, communicator);
    call.run();
    call.synchronize();
    const auto run_and_wait = [&] {
      call.run();
      call.synchronize();
    };
    turn.arrive_and_wait();
    if (communicator.rank() == 1) {
      overfill_a_grid(call);
      EXPECT_THAT(error_of(run_and_wait), ::testing::ContainsRegex("^step 1 .kernel .* on rank 1: .*blocks"));
    }
    turn.arrive_and_wait();  // so rank 1's gather was still waiting for this one's
    if (communicator.rank() == 0) {
      EXPECT_THAT(error_of(run_and_wait),
                  ::testing::ContainsRegex("^rank 0, step . .all_gather of .*(timed out|NCCL failed)"));
    }
    communicator.device().synchronize(call.stream());  // the abort has released both streams
  };
  run_on_own_gpus(2, run_rank, stand_in::counts() != nullptr ? 8 : 30);
}

TEST(Guest, ACallThatFailsInACaptureStillJoinsItsStreams) {
  if (Device::gpu_count() < 2) GTEST_SKIP() << "needs 2 GPUs";
  const ScopedVariable written_order("MESHFUSE_DISABLE", "reordering,grouping");
  std::barrier turn(2);
  run_on_own_gpus(2, [&](const Communicator& communicator) {
    EditedCall call(kKernelBetweenGathers, communicator);
    call.run();
    call.synchronize();
    overfill_a_grid(call);
    turn.arrive_and_wait();
    const auto fail_to_run = [&] { EXPECT_THROW(call.run(), Error); };
    EXPECT_NO_THROW(CapturedGraph(communicator.device(), call.stream(), fail_to_run));
    turn.arrive_and_wait();
  });
}

TEST(Guest, TheStandInsCatchPlantedRaces) {
  if (stand_in::counts() == nullptr) GTEST_SKIP() << "a real GPU does not notice a race";
  if (Device::gpu_count() < 2) GTEST_SKIP() << "needs 2 GPUs";
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // the fault is sticky
  const ScopedVariable written_order("MESHFUSE_DISABLE", "reordering,grouping");
  const auto run_planted = [](std::string_view program, bool in_a_graph, void (*plant)(EditedCall&)) {
    std::barrier turn(2);
    run_on_own_gpus(2, [&](const Communicator& communicator) {
      EditedCall call(program, communicator);
      call.run();
      call.synchronize();
      std::fputs("the sound run has ended\n", stderr);
      plant(call);
      turn.arrive_and_wait();
      std::optional<CapturedGraph> graph;
      if (in_a_graph) graph.emplace(communicator.device(), call.stream(), [&] { call.run(); });
      turn.arrive_and_wait();
      const std::string error = error_of([&] {
        graph ? graph->replay() : call.run();
        call.synchronize();
      });
      std::_Exit(error == "no error" ? 1 : 0);
    });
  };
  const auto drop_a_wait = [](EditedCall& call) { call.drop_the_wait_before("y"); };
  const auto reuse_workspace = [](EditedCall& call) { call.put_in_the_place_of("h", "whole"); };
  const auto overwrite_an_input = [](EditedCall& call) { call.drop_the_wait_before("u"); };
  const char* caught = "the sound run has ended.*stand-in: a race between streams";
  EXPECT_EXIT(run_planted(kPrefetch, false, drop_a_wait), ::testing::ExitedWithCode(0), caught);
  EXPECT_EXIT(run_planted(kPrefetch, true, drop_a_wait), ::testing::ExitedWithCode(0), caught);
  EXPECT_EXIT(run_planted(kPrefetch, false, reuse_workspace), ::testing::ExitedWithCode(0), caught);
  EXPECT_EXIT(run_planted(kOverwriteAfterGather, false, overwrite_an_input), ::testing::ExitedWithCode(0),
              caught);
}

}  // namespace
}  // namespace meshfuse
