// Peer memory on GPUs, real ones or the stand-ins: ranks that are threads on one card, and ranks with a GPU
// each.
#include <barrier>
#include <set>
#include <thread>

#include "comm/peer_checks.h"
#include "comm/peer_memory.h"
#include "runtime/programs/heap_count.h"
#include "runtime/programs/own_gpus.h"
#include "stand_ins/counts.h"
#include "stand_ins/graph_capture.h"

namespace meshfuse {
namespace {

using testing::CapturedGraph;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;

constexpr const char* kForceAll = "fused_collectives,chunked_matmuls";

void run_on_one_card(int ranks, const std::function<void(const Communicator&)>& body, double timeout = 0) {
  const Device device = Device::open({.kind = DeviceKind::Cuda, .ordinal = 0});
  const double usual = stand_in::counts() != nullptr ? 240 : 40;  // so that a hang is named, and not killed
  run_in_process(ranks, body, {.device = device, .timeout = Seconds(timeout > 0 ? timeout : usual)});
}

/// A capture forbids some calls on every thread, and making a graph may wait for kernels that are running.
std::unique_ptr<CapturedGraph> capture_together(std::barrier<>& meeting, CheckedCall& checked,
                                                const std::function<void()>& work = {}) {
  checked.executor.synchronize(checked.stream());
  meeting.arrive_and_wait();
  auto graph = std::make_unique<CapturedGraph>(
      checked.executor.device(), checked.stream(), work ? work : [&] { checked.call.run(); });
  meeting.arrive_and_wait();
  return graph;
}

class PeersOnOneCard : public ::testing::Test {
  void SetUp() override {
    if (Device::gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
  }
  const ScopedVariable forced_{"MESHFUSE_FORCE", kForceAll};
};

TEST_F(PeersOnOneCard, FusedCollectivesMatchTheReference) {
  for (const auto& [dp, tp] : {std::pair(1, 8), std::pair(2, 2)}) {
    run_on_one_card(dp * tp, [dp = dp, tp = tp](const Communicator& communicator) {
      for (const std::string_view program : kFusedPrograms)
        check_peer_program(on_mesh(dp, tp, program), communicator);
    });
  }
}

TEST_F(PeersOnOneCard, TwoShotsAndBlocksThatTakeTurnsMatchTheReference) {
  const ScopedVariable forced("MESHFUSE_FORCE", "fused_collectives,two_shots,turns");
  run_on_one_card(4, [](const Communicator& communicator) {
    for (const std::string_view program : kFusedPrograms)
      check_peer_program(on_mesh(1, 4, program), communicator);
  });
}

TEST_F(PeersOnOneCard, ChunkedMatmulsMatchTheReference) {
  run_on_one_card(4, [](const Communicator& communicator) {
    check_peer_program(on_mesh(1, 4, kChunkedMlp), communicator);
    check_peer_program(on_mesh(2, 2, kChunkedMlp), communicator);
  });
}

TEST_F(PeersOnOneCard, AllRanksMayUseTheDefaultStream) {
  run_on_one_card(4, [](const Communicator& communicator) {
    PeerCall peers(on_mesh(1, 4, kSumThenNorm), communicator);
    peers.executor.synchronize(peers.stream());
    peers.call.set_stream(nullptr);
    peers.call.run();
    peers.call.profile();
    peers.expect_right_outputs();
  });
}

TEST_F(PeersOnOneCard, GraphsReplayBetweenCallsOnOtherStreams) {
  std::barrier meeting(4);
  run_on_one_card(4, [&](const Communicator& communicator) {
    for (const std::string_view program : {kSumThenNorm, kChunkedMlp}) {
      PeerCall eager(on_mesh(1, 4, program), communicator, 1),
          captured(on_mesh(1, 4, program), communicator, 2);
      const auto graph = capture_together(meeting, captured);
      for (int replay = 0; replay < 3; ++replay) {
        captured.spoil_outputs();
        eager.call.run();
        graph->replay();
        eager.call.run();
        captured.expect_right_outputs();
        eager.expect_right_outputs();
      }
    }
  });
}

// Threads on one card meet on the host at every call, so only a replay lets a kernel wait in vain.
TEST_F(PeersOnOneCard, AStalledPeerIsNamedAndLearnsOfItWhenItArrives) {
  const std::string program = on_mesh(1, 3, kSumThenNorm);
  run_on_one_card(
      3, [&](const Communicator& communicator) { check_peer_program(program, communicator); });  // compiles
  std::barrier meeting(3);
  const auto stall = [&](const Communicator& communicator) {
    PeerCall peers(program, communicator);
    const auto graph = capture_together(meeting, peers);
    const auto names_it =
        ContainsRegex("^rank ., step 0 .kernel [^)]*.: .*timed out after 6 s waiting for rank 2");
    if (communicator.rank() == 2) meeting.arrive_and_wait();
    const auto start = std::chrono::steady_clock::now();
    for (int replay = 0; replay < 4; ++replay) graph->replay();
    EXPECT_THAT(error_of([&] { peers.executor.synchronize(peers.stream()); }), names_it);
    EXPECT_LT(std::chrono::steady_clock::now() - start, Seconds(18));  // only the first wait takes its time
    EXPECT_THAT(error_of([&] { peers.call.run(); }), names_it);
    if (communicator.rank() != 2) meeting.arrive_and_wait();
  };
  run_on_one_card(3, stall, 6);
}

TEST_F(PeersOnOneCard, AnAbortEndsTheOthersKernels) {
  std::barrier meeting(3);
  run_on_one_card(3, [&](const Communicator& communicator) {
    PeerCall peers(on_mesh(1, 3, kSumThenNorm), communicator);
    const auto graph = capture_together(meeting, peers);
    if (communicator.rank() != 1) graph->replay();
    meeting.arrive_and_wait();
    if (communicator.rank() == 1) return communicator.abort("out of patience");
    EXPECT_THAT(error_of([&] { peers.executor.synchronize(peers.stream()); }),
                ContainsRegex("^rank ., step 0 .kernel [^)]*.: rank 1 gave up: out of patience"));
  });
}

TEST_F(PeersOnOneCard, AnArenaServesALaterCommunicatorOnlyOnceAllMembersHaveLeft) {
  const std::string program = on_mesh(1, 2, kSumThenNorm);
  const auto arenas_of = [&](const std::function<void(const Communicator&)>& afterwards) {
    std::array<const std::byte*, 2> arenas{};
    run_on_one_card(2, [&](const Communicator& communicator) {
      check_peer_program(program, communicator);
      const PeerVerdict verdict = communicator.impl().peer_memory().find({{{0, 1}}}).value();
      arenas[communicator.rank()] = verdict.arena->memory_of(communicator.rank());
      if (afterwards) afterwards(communicator);
    });
    return std::set(arenas.begin(), arenas.end());
  };
  std::optional<Communicator> lingering;
  const std::set first = arenas_of([&](const Communicator& communicator) {
    if (communicator.rank() == 1) lingering = communicator;
  });
  for (const std::byte* arena : arenas_of({})) EXPECT_FALSE(first.contains(arena));
  lingering.reset();
  // Earlier tests may have left spare arenas too, which are taken first. Each goes to the back of the queue.
  std::set<const std::byte*> later;
  for (int turn = 0; turn < 16 && !std::ranges::includes(later, first); ++turn) later.merge(arenas_of({}));
  EXPECT_TRUE(std::ranges::includes(later, first));
}

class PeersOnOwnGpus : public ::testing::Test {
  void SetUp() override {
    if (stand_in::counts() == nullptr || Device::gpu_count() < 3)
      GTEST_SKIP() << "only the stand-in counts its calls, notices races, and can be made to fail";
  }
  const ScopedVariable forced_{"MESHFUSE_FORCE", kForceAll};

 protected:
  const std::string sum_ = on_mesh(1, 2, kSumThenNorm);
  std::barrier<> meeting_{2};
};

TEST_F(PeersOnOwnGpus, AWarmCallNeitherAllocatesNorWaitsNorCallsNccl) {
  const stand_in::Counts& counts = *stand_in::counts();
  const auto slow_calls = [&] {
    return counts.synchronizations + counts.allocations + counts.module_loads + counts.nccl_groups;
  };
  run_on_own_gpus(2, [&](const Communicator& communicator) {
    for (const std::string_view program : {kSumThenNorm, kChunkedMlp}) {
      WarmCall warm(read_program(on_mesh(1, 2, program)), communicator, {.peer_memory = true});
      // One rank after the other launches its whole call, so a call that waited for its peer would hang.
      for (int rank = 0; rank < 2; ++rank) {
        meeting_.arrive_and_wait();
        if (rank != communicator.rank()) continue;
        const long before = slow_calls();
        EXPECT_EQ(heap_allocations_outside_stand_ins([&] { warm.call.run(); }), 0);
        EXPECT_EQ(slow_calls(), before);
      }
      meeting_.arrive_and_wait();
      warm.executor.synchronize();
    }
  });
}

TEST_F(PeersOnOwnGpus, CallsOnTwoStreamsOfOneCaptureTakeTurns) {
  run_on_own_gpus(2, [&](const Communicator& communicator) {
    check_peer_program(sum_, communicator);
    PeerCall first(sum_, communicator, 1), second(sum_, communicator, 2);
    second.executor.synchronize(second.stream());
    const std::unique_ptr<Event> event = communicator.device().impl().create_event();
    const auto graph = capture_together(meeting_, first, [&] {
      event->record(first.stream());
      event->hold(second.stream());
      first.call.run();
      second.call.run();
      event->record(second.stream());
      event->hold(first.stream());
    });
    graph->replay();
    first.expect_right_outputs();
    second.expect_right_outputs();
  });
}

TEST_F(PeersOnOwnGpus, AReplayRacesWithOtherStreamsOnlyIfItsOrderIsSwitchedOff) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // the fault is sticky
  const auto replay_beside_a_call = [&](const Communicator& communicator) {
    PeerCall eager(sum_, communicator, 1), captured(sum_, communicator, 2);
    const auto graph = capture_together(meeting_, captured);
    // One rank launches both before the other's kernels can let the first end.
    if (communicator.rank() == 1) meeting_.arrive_and_wait();
    graph->replay();
    eager.call.run();
    if (communicator.rank() == 0) meeting_.arrive_and_wait();
    eager.expect_right_outputs();
    captured.expect_right_outputs();
  };
  run_on_own_gpus(2, replay_beside_a_call);
  const auto without_order = [&] {
    const ScopedVariable off("MESHFUSE_DISABLE", "replay_order");
    run_on_own_gpus(
        2,
        [&](const Communicator& communicator) {
          std::_Exit(error_of([&] { replay_beside_a_call(communicator); }) == "no error" ? 1 : 0);
        },
        20);
  };
  EXPECT_EXIT(without_order(), ::testing::ExitedWithCode(0), "stand-in: a race between streams");
}

TEST_F(PeersOnOwnGpus, AFailedReplayIsPrintedThoughNobodyAsks) {
  ::testing::internal::CaptureStderr();
  run_on_own_gpus(2, [&](const Communicator& communicator) {
    PeerCall peers(sum_, communicator);
    const auto graph = capture_together(meeting_, peers);
    if (communicator.rank() == 1) return communicator.abort("out of patience");
    graph->replay();
    communicator.device().synchronize(peers.stream());
    std::this_thread::sleep_for(std::chrono::seconds(2));
    communicator.abort("the test is over");  // or NCCL would wait for rank 1 to disconnect
  });
  EXPECT_THAT(::testing::internal::GetCapturedStderr(),
              ContainsRegex("meshfuse: rank 0, step 0 .kernel [^)]*.: rank 1 gave up"));
}

TEST_F(PeersOnOwnGpus, SettingUpIsRefusedDuringACapture) {
  const Fusion fusion = read_program(sum_);
  run_on_own_gpus(2, [&](const Communicator& communicator) {
    const Executor executor(fusion, communicator, {.peer_memory = true});
    const DeviceTensors inputs = executor.scatter(random_inputs(fusion));
    const std::shared_ptr<void> stream = executor.device().create_stream();
    const long before = stand_in::counts()->shared_allocations;
    meeting_.arrive_and_wait();
    std::string error;
    const CapturedGraph graph(executor.device(), stream.get(), [&] {
      error = error_of([&] { executor.bind(inputs, {}, {.stream = stream.get()}); });
    });
    meeting_.arrive_and_wait();
    EXPECT_EQ(stand_in::counts()->shared_allocations, before);
    EXPECT_THAT(error, HasSubstr("bind or run the call once before the capture"));
  });
}

TEST_F(PeersOnOwnGpus, AllGoBackToNcclWhereGpusCannotReachEachOther) {
  const ScopedVariable setting("MESHFUSE_STAND_IN", "no_peer_access");
  run_on_own_gpus(2, [&](const Communicator& communicator) {
    expect_fallback(sum_, communicator,
                    "connecting the arenas failed on rank 0: cuda:0 cannot reach the memory of cuda:1");
  });
}

TEST_F(PeersOnOwnGpus, AllGoBackToNcclWhereThereIsNoRoomForAnArena) {
  const ScopedVariable setting("MESHFUSE_STAND_IN", "full");
  // No other test has left a spare arena on GPU 2.
  run_on_own_gpus(3, [&](const Communicator& communicator) {
    expect_fallback(on_mesh(1, 3, kSumThenNorm), communicator,
                    "making an arena failed on .*bytes on cuda:2 failed");
  });
}

TEST_F(PeersOnOwnGpus, AllGoBackToNcclWhereSignalsAreLost) {
  run_on_own_gpus(
      2, [&](const Communicator& communicator) { check_peer_program(sum_, communicator); });  // compiles
  const ScopedVariable setting("MESHFUSE_STAND_IN", "lost_flags");
  const auto go_back = [&](const Communicator& communicator) {
    expect_fallback(sum_, communicator,
                    "the self-test failed on ranks 0, 1: its kernel did not hear from every peer within 8 s");
  };
  run_on_own_gpus(2, go_back, 16);
}

}  // namespace
}  // namespace meshfuse
