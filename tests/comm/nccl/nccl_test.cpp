// Ranks as threads, each with a GPU of its own. For several ranks on one GPU, see mpi/mpi_test.cpp.
#include <barrier>
#include <filesystem>
#include <latch>
#include <mutex>
#include <thread>
#include <utility>

#include "comm/collective_checks.h"
#include "comm/nccl/library.h"
#include "harness/scoped_variable.h"
#include "meshfuse/interrupt.h"
#include "stand_ins/counts.h"
#include "stand_ins/graph_capture.h"

namespace meshfuse::testing {
namespace {

class NcclOnCuda : public ::testing::Test {
 protected:
  void SetUp() override {
    if (Device::gpu_count() < 4) GTEST_SKIP() << "needs 4 GPUs";
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    frees_before_ = frees_under_a_call();
  }
  void TearDown() override {
    if (!IsSkipped()) {
      EXPECT_EQ(frees_under_a_call() - frees_before_, expected_frees_under_a_call);
    }
  }
  long expected_frees_under_a_call = 0;

  static void on_ranks(int size, const std::function<void(int)>& body) {
    std::vector<std::jthread> threads;
    threads.reserve(size);
    for (int rank = 0; rank < size; ++rank)
      threads.emplace_back([&body, rank] { EXPECT_NO_THROW(body(rank)); });
  }

  static ConnectOptions options(int gpu, double seconds) {
    return {.device = Device::open({.ordinal = gpu}), .timeout = Seconds(seconds)};
  }

  static void connected(int size, double seconds, const std::function<void(const Communicator&)>& body) {
    std::vector<std::byte> shared;
    std::barrier meeting(size);
    on_ranks(size, [&](int rank) {
      const auto broadcast = [&](std::span<std::byte> bytes) {
        if (rank == 0) shared.assign(bytes.begin(), bytes.end());
        meeting.arrive_and_wait();
        std::ranges::copy(shared, bytes.begin());
      };
      body(nccl::connect(rank, size, broadcast, options(rank, seconds)));
    });
  }

  /// A communicator such as a framework has.
  ncclComm_t callers_world(int rank, int size, bool blocking = true) {
    std::call_once(once_, [&] { EXPECT_EQ(nccl::Library::get().ncclGetUniqueId(&id_), ncclSuccess); });
    const cuda::Context context(rank);
    const cuda::ContextScope scope(context);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm = nullptr;
    if (!blocking) config.blocking = 0;
    ncclResult_t state = nccl::Library::get().ncclCommInitRankConfig(&comm, size, id_, rank, &config);
    for (; !blocking && state == ncclInProgress; std::this_thread::yield())
      nccl::Library::get().ncclCommGetAsyncError(comm, &state);
    EXPECT_EQ(state, ncclSuccess);
    return comm;
  }

  /// Rank 0 runs `step` on a new communicator, while rank 1 does nothing.
  static void expect_timeout_alone(const std::function<void(TestRank&, float*)>& step) {
    std::latch done(1);
    connected(2, short_timeout(), [&](const Communicator& communicator) {
      TestRank self(communicator);
      float* value = self.upload(std::vector{1.0F});
      if (communicator.rank() == 1) {
        done.wait();
        return communicator.abort("the test is over");
      }
      const auto step_and_wait = [&] {
        step(self, value);
        self.comm.synchronize(self.site.stream);
      };
      EXPECT_THAT(step_and_wait, FailsMatching("rank 0, step 7 .test.: timed out"));
      done.count_down();
    });
  }

  /// Long enough for connecting to fit in it.
  static double short_timeout() { return stand_in::counts() != nullptr ? 1.5 : 20; }

 private:
  static long frees_under_a_call() {
    return stand_in::counts() != nullptr ? stand_in::counts()->nccl_frees_under_a_call.load() : 0;
  }

  long frees_before_ = 0;
  std::once_flag once_;
  ncclUniqueId id_{};
};

TEST_F(NcclOnCuda, DoesEveryCollective) { connected(4, 60, check_communicator); }

TEST_F(NcclOnCuda, UsesTheCallersCommunicatorsAndLeavesThemWorking) {
  on_ranks(4, [&](int rank) {
    const nccl::Library& library = nccl::Library::get();
    ncclComm_t world = callers_world(rank, 4), outer = nullptr, inner = nullptr;
    check_communicator(nccl::adopt(world));
    // The mesh is transposed: the caller's ranks 1 and 2 change places.
    EXPECT_EQ(library.ncclCommSplit(world, rank / 2, rank, &outer, nullptr), ncclSuccess);
    EXPECT_EQ(library.ncclCommSplit(world, rank % 2, rank, &inner, nullptr), ncclSuccess);
    {
      const Communicator mesh = nccl::adopt_axes(std::array<nccl::Comm, 2>{outer, inner});
      EXPECT_EQ(mesh.rank(), rank % 2 * 2 + rank / 2);
      EXPECT_EQ(mesh.device().ordinal(), rank);
      check_communicator(mesh);
    }
    EXPECT_THAT([&] { nccl::adopt(world, options((rank + 1) % 4, 60)); }, FailsMatching("but the device is"));
    for (ncclComm_t comm : {inner, outer, world}) EXPECT_EQ(library.ncclCommDestroy(comm), ncclSuccess);
  });
}

TEST_F(NcclOnCuda, ABatchIsOneGroup) {
  const stand_in::Counts* counts = stand_in::counts();
  if (counts == nullptr) GTEST_SKIP() << "only the stand-in counts its groups";
  std::vector<long> groups;
  std::barrier turn(4, [&]() noexcept { groups.push_back(counts->nccl_groups); });
  connected(4, 60, [&](const Communicator& communicator) {
    TestRank self(communicator);
    turn.arrive_and_wait();
    check_batch(self);
    turn.arrive_and_wait();
  });
  EXPECT_EQ(groups.at(1) - groups.at(0), 4);
}

TEST_F(NcclOnCuda, KeepsTheCallersNonblockingCommunicatorOutOfItsOwnGroups) {
  on_ranks(4, [&](int rank) {
    ncclComm_t world = callers_world(rank, 4, /*blocking=*/false);
    {
      const Communicator communicator = nccl::adopt(world, options(rank, 60));
      TestRank self(communicator);
      check_batch(self);
    }
    nccl::Library::get().ncclCommAbort(world);
  });
}

TEST_F(NcclOnCuda, WarmCallsDoNotWaitEvenFarAheadOfAPeer) {
  std::latch ready(2), ahead(1);
  connected(2, 60, [&](const Communicator& communicator) {
    TestRank self(communicator);
    reduce_over_world(self);
    float* values = self.upload(std::vector{1.0F, 2.0F});
    const stand_in::Counts* counts = stand_in::counts();
    ready.arrive_and_wait();
    if (communicator.rank() == 1) ahead.wait();
    const long before = counts != nullptr ? counts->synchronizations + counts->allocations : 0;
    for (int i = 0; i < 300; ++i)
      self.comm.all_gather(self.world(), values + communicator.rank(), values, 4, self.site);
    if (communicator.rank() == 0) {
      EXPECT_EQ(counts != nullptr ? counts->synchronizations + counts->allocations : 0, before);
      ahead.count_down();
    }
    EXPECT_THAT(self.download(values, 2), ::testing::ElementsAre(1, 2));
  });
}

// Rank 0's first stream is held up until its second step has had time to overtake the first.
TEST_F(NcclOnCuda, StepsOnTwoStreamsMeetInTheOrderOfTheirLaunches) {
  std::latch queued(1);
  connected(2, 60, [&](const Communicator& communicator) {
    TestRank first(communicator), second(communicator);
    float *gate = first.upload(std::vector{0.0F}), *early = first.upload(std::vector{1.0F}),
          *late = second.upload(std::vector{10.0F});
    const GroupId other = first.comm.prepare({{1, 0}}, "test");
    const auto open_gate = [&] { first.comm.all_reduce(other, gate, gate, 1, DType::F32, first.site); };
    open_gate();  // these two connect
    reduce_over_world(first);
    if (communicator.rank() == 1) {
      queued.wait();
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
    open_gate();
    first.comm.all_reduce(first.world(), early, early, 1, DType::F32, first.site);
    Stream beside = communicator.rank() == 0 ? second.site.stream : first.site.stream;
    first.comm.all_reduce(first.world(), late, late, 1, DType::F32, {"test", beside});
    if (communicator.rank() == 0) queued.count_down();
    EXPECT_THAT(first.download(early, 1), ::testing::ElementsAre(2));
    EXPECT_THAT(second.download(late, 1), ::testing::ElementsAre(20));
  });
}

TEST_F(NcclOnCuda, OpensItsMemoryToThreadsWhereNcclStoresIntoItDirectly) {
  if (stand_in::counts() == nullptr) GTEST_SKIP() << "only the stand-in can change its version";
  const ScopedVariable setting("MESHFUSE_STAND_IN", "direct_nccl");
  auto& library = const_cast<nccl::Library&>(nccl::Library::get());
  const int version = std::exchange(library.version, NCCL_VERSION(2, 23, 4));
  connected(3, 60, [](const Communicator& communicator) {
    TestRank self(communicator);
    float* value = self.upload(std::vector{1.0F});
    self.comm.all_reduce(self.world(), value, value, 1, DType::F32, self.site);
    EXPECT_THAT(self.download(value, 1), ::testing::ElementsAre(3));
  });
  library.version = version;
}

TEST_F(NcclOnCuda, NoStepCostsAThread) {
  const stand_in::Counts* counts = stand_in::counts();
  if (counts == nullptr) GTEST_SKIP() << "only the stand-in counts its threads";
  std::barrier turn(2);
  connected(2, 60, [&](const Communicator& communicator) {
    TestRank self(communicator);
    float* values = self.upload(std::vector{1.0F, 0.0F});
    const int peer = 1 - communicator.rank();
    const std::array groups{self.world(), self.comm.prepare({{1, 0}}, "test")};
    turn.arrive_and_wait();
    const long before = counts->nccl_threads;
    for (const GroupId group : groups) self.comm.all_reduce(group, values, values, 1, DType::F32, self.site);
    self.comm.exchange({{{peer, values, 4}}}, {{{peer, values + 1, 4}}}, self.site);
    EXPECT_THAT(self.download(values, 2), ::testing::ElementsAre(4, 4));
    EXPECT_EQ(counts->nccl_threads, before);
  });
}

TEST_F(NcclOnCuda, TimesOutInAFirstStepThatWaitsToConnect) {
  expect_timeout_alone([](TestRank& self, float* value) {
    self.comm.all_reduce(self.world(), value, value, 1, DType::F32, self.site);
  });
  expect_timeout_alone(
      [](TestRank& self, float* value) { self.comm.exchange({}, {{{1, value, 4}}}, self.site); });
}

TEST_F(NcclOnCuda, AWaitForARankCanBeInterrupted) {
  static thread_local bool unwanted = false;
  set_interrupt_check([] {
    if (unwanted) throw Interrupted();
  });
  const auto expect_interrupted = [](const std::function<void()>& wait) {
    unwanted = true;
    EXPECT_THROW(wait(), Interrupted);
    unwanted = false;
  };
  expect_interrupted([] { nccl::connect(0, 2, [](std::span<std::byte> /*id*/) {}, options(0, 60)); });
  std::latch done(1);
  connected(2, 60, [&](const Communicator& communicator) {
    TestRank self(communicator);
    reduce_over_world(self);
    if (communicator.rank() == 1) {
      done.wait();
      return communicator.abort("the test is over");
    }
    expect_interrupted([&] { reduce_over_world(self); });
    EXPECT_THAT([&] { self.comm.check(); }, FailsMatching("rank 0, synchronizing: interrupted"));
    communicator.device().synchronize(self.site.stream);  // which the abort has released
    done.count_down();
  });
  set_interrupt_check(nullptr);
}

TEST_F(NcclOnCuda, TimesOutInASplit) {
  expect_timeout_alone([](TestRank& self, float* /*value*/) { self.comm.prepare({{1, 0}}, self.site.step); });
}

TEST_F(NcclOnCuda, AbortsUnderABlockedStepWhereNcclCannotRevoke) {
  if (stand_in::counts() == nullptr) GTEST_SKIP() << "real NCCL need not survive it";
  auto& library = const_cast<nccl::Library&>(nccl::Library::get());
  auto* const revoke = std::exchange(library.revoke, nullptr);
  expected_frees_under_a_call = 1;
  expect_timeout_alone([](TestRank& self, float* value) {
    self.comm.all_reduce(self.world(), value, value, 1, DType::F32, self.site);
  });
  library.revoke = revoke;
}

TEST_F(NcclOnCuda, NoticesAnErrorWhileTheHostIsBlockedOnAFullQueue) {
  if (stand_in::counts() == nullptr) GTEST_SKIP() << "real NCCL does not notice mismatched counts";
  std::latch done(1);
  connected(2, 60, [&](const Communicator& communicator) {
    TestRank self(communicator);
    float* values = self.upload(std::vector{1.0F, 2.0F});
    const auto reduce = [&](size_t count) {
      self.comm.all_reduce(self.world(), values, values, count, DType::F32, self.site);
    };
    reduce(1);
    if (communicator.rank() == 1) {
      std::this_thread::sleep_for(std::chrono::milliseconds(300));  // for rank 0 to fill its queue
      reduce(2);
      done.wait();
      return communicator.abort("the test is over");
    }
    const auto run_on = [&] {
      while (true) reduce(1);
    };
    EXPECT_THAT(run_on, FailsMatching("rank 0, step 7 .test.: NCCL failed: invalid usage"));
    done.count_down();
  });
}

TEST_F(NcclOnCuda, ReplaysACapturedGraphAndTimesOutOnOne) {
  std::barrier turn(2);
  connected(2, short_timeout(), [&](const Communicator& communicator) {
    TestRank self(communicator);
    float* value = self.upload(std::vector{1.0F});
    const auto twice = [&] { self.comm.all_reduce(self.world(), value, value, 1, DType::F32, self.site); };
    twice();
    turn.arrive_and_wait();
    {
      const CapturedGraph graph(communicator.device(), self.site.stream, twice);
      turn.arrive_and_wait();
      graph.replay();
      graph.replay();
      EXPECT_THAT(self.download(value, 1), ::testing::ElementsAre(8));
      if (communicator.rank() == 0) {
        graph.replay();
        EXPECT_THAT([&] { self.comm.synchronize(self.site.stream); },
                    FailsMatching("CUDA graph.*step 7.*timed out"));
      }
    }
    turn.arrive_and_wait();
    communicator.abort("the test is over");
  });
}

TEST_F(NcclOnCuda, AStalledPeerEndsAHostThatIsBlockedOnAFullQueue) {
  std::latch done(1);
  connected(2, short_timeout(), [&](const Communicator& communicator) {
    TestRank self(communicator);
    float* value = self.upload(std::vector{1.0F});
    reduce_over_world(self);  // connects
    if (communicator.rank() == 1) {
      done.wait();
      return communicator.abort("the test is over");
    }
    const auto run_on = [&] {
      while (true) self.comm.all_reduce(self.world(), value, value, 1, DType::F32, self.site);
    };
    EXPECT_THAT(run_on, FailsMatching("rank 0, step 7 .test.: timed out"));
    communicator.device().synchronize(self.site.stream);  // which the abort has released
    done.count_down();
  });
}

TEST_F(NcclOnCuda, AbortsACommunicatorWhoseWorkIsBehindAnothersHungStep) {
  std::barrier turn(2);
  connected(2, 60, [&](const Communicator& communicator) {
    TestRank self(communicator);
    float* value = self.upload(std::vector{1.0F});
    const std::array groups{self.comm.prepare({{1, 0}}, "test"), self.world()};
    const auto on_both = [&] {
      for (const GroupId group : groups) self.comm.all_reduce(group, value, value, 1, DType::F32, self.site);
    };
    on_both();
    EXPECT_THAT(self.download(value, 1), ::testing::ElementsAre(4));
    if (communicator.rank() == 0) on_both();
    turn.arrive_and_wait();
    communicator.abort("the test is over");
    communicator.device().synchronize(self.site.stream);
  });
}

TEST_F(NcclOnCuda, GivesUpOnACommunicatorThatAGraphStillHolds) {
  std::barrier turn(2);
  std::array<std::optional<CapturedGraph>, 2> graphs;
  ::testing::internal::CaptureStderr();
  connected(2, short_timeout(), [&](const Communicator& communicator) {
    TestRank self(communicator);
    float* value = self.upload(std::vector{1.0F});
    const auto step = [&] { self.comm.all_reduce(self.world(), value, value, 1, DType::F32, self.site); };
    step();
    turn.arrive_and_wait();
    graphs.at(communicator.rank()).emplace(communicator.device(), self.site.stream, step);
    turn.arrive_and_wait();
  });
  EXPECT_THAT(::testing::internal::GetCapturedStderr(),
              ::testing::HasSubstr("Destroy CUDA graphs before their communicator"));
}

TEST_F(NcclOnCuda, LeavesTheThreadFreeToMakeABlockingCommunicator) {
  connected(2, 60, [&](const Communicator& communicator) {
    communicator.impl().prepare({{1, 0}}, "test");
    EXPECT_EQ(nccl::Library::get().ncclCommDestroy(callers_world(communicator.rank(), 2)), ncclSuccess);
  });
}

TEST_F(NcclOnCuda, RefusesThePerThreadStream) {
  connected(2, 60, [](const Communicator& communicator) {
    TestRank self(communicator);
    float* value = self.upload(std::vector{1.0F});
    const CommunicationSite site{"test", CU_STREAM_PER_THREAD};
    EXPECT_THAT([&] { self.comm.all_reduce(self.world(), value, value, 1, DType::F32, site); },
                FailsMatching("test: NCCL cannot use cudaStreamPerThread"));
  });
}

TEST_F(NcclOnCuda, TimesOutInsideABlockingCommunicatorOfTheCaller) {
  std::latch done(1);
  on_ranks(2, [&](int rank) {
    ncclComm_t world = callers_world(rank, 2);
    if (rank == 0) {
      EXPECT_THAT([&] { nccl::adopt(world, options(0, 0.1)); }, FailsMatching("connecting: timed out"));
      done.count_down();
    }
    done.wait();
    if (rank == 1 || nccl::Library::get().revoke != nullptr) nccl::Library::get().ncclCommDestroy(world);
  });
}

TEST_F(NcclOnCuda, RefusesToConnectWithoutItsPeersOrAGpu) {
  const auto alone = [](std::span<std::byte> /*bytes*/) {};
  EXPECT_THAT([&] { nccl::connect(0, 2, alone, options(0, 0.1)); },
              FailsMatching("rank 0, connecting: timed out"));
  EXPECT_THAT([&] { nccl::connect(0, 2, alone, {.device = Device::open({.kind = DeviceKind::Emulator})}); },
              FailsMatching("NCCL needs a GPU"));
}

TEST_F(NcclOnCuda, FreesACommunicatorThatFailedToConnect) {
  if (stand_in::counts() == nullptr) GTEST_SKIP() << "only the stand-in shows what is left";
  std::string folder;  // which has a file for each communicator that is alive
  const auto alone = [&](std::span<std::byte> id) { folder = reinterpret_cast<const char*>(id.data()); };
  EXPECT_THAT([&] { nccl::connect(0, 2, alone, options(0, 0.1)); }, FailsMatching("timed out"));
  EXPECT_FALSE(std::filesystem::exists(folder + "/member0"));
  EXPECT_THAT(folder, ::testing::HasSubstr("/nccl-"));
}

TEST_F(NcclOnCuda, RefusesAnOldLibrary) {
  if (stand_in::counts() == nullptr) GTEST_SKIP() << "only the stand-in can change its version";
  setenv("MESHFUSE_STAND_IN", "old", 1);
  EXPECT_THAT([] { return nccl::Library(); }, FailsMatching("is NCCL 2.18.5. Install NCCL 2.20 or later"));
  unsetenv("MESHFUSE_STAND_IN");
}

TEST_F(NcclOnCuda, ReportsAnAsynchronousError) {
  if (stand_in::counts() == nullptr) GTEST_SKIP() << "real NCCL does not notice mismatched counts";
  connected(2, 60, [](const Communicator& communicator) {
    TestRank self(communicator);
    EXPECT_THAT([&] { reduce_over_world(self, 1 + communicator.rank()); },
                FailsMatching("NCCL failed: invalid usage"));
  });
}

}  // namespace
}  // namespace meshfuse::testing
