#include <barrier>
#include <thread>

#include "comm/lost_rank_checks.h"

namespace meshfuse {
namespace {

using Check = std::function<void(const Workload&, const Communicator&, const std::function<void()>& meet)>;

class LostRankInProcess : public testing::Test {
 protected:
  /// All at once, since they mostly wait.
  static void check_workloads(const std::vector<Check>& checks, std::optional<Seconds> timeout = {}) {
    std::vector<std::jthread> worlds;
    for (const Check& check : checks) {
      for (const Workload& workload : kWorkloads) {
        worlds.emplace_back([&] {
          std::barrier meeting(4);
          const auto run_rank = [&](const Communicator& communicator) {
            SCOPED_TRACE(workload.name);
            check(workload, communicator, [&] { meeting.arrive_and_wait(); });
          };
          EXPECT_NO_THROW(run_in_process(4, run_rank, {.device = emulator(), .timeout = timeout}));
        });
      }
    }
  }

 private:
  const ScopedVariable forced_{"MESHFUSE_FORCE", kForcedPeerUses};
};

TEST_F(LostRankInProcess, ThatDiffersIsNamedAndAllGoOn) {
  check_workloads({[](const Workload& workload, const Communicator& communicator, const auto& /*meet*/) {
    RunningWorkload(workload, communicator).check_mismatches(/*has_own_environment=*/false);
  }});
}

// A thread cannot be killed, so it gives up instead.
TEST_F(LostRankInProcess, ThatGivesUpInACallTellsAllWhy) {
  check_workloads({[](const Workload& workload, const Communicator& communicator, const auto& /*meet*/) {
    RunningWorkload running(workload, communicator);
    communicator.all_gather_host("", "the end of the sound call");
    EXPECT_THAT(running.error_after_fault_in_call([&] { communicator.abort("out of luck"); }),
                testing::ContainsRegex("rank 2 (gave up|has aborted its communicator): out of luck"));
  }});
}

TEST_F(LostRankInProcess, ThatStallsOrStraysIsNamedAtTheTimeout) {
  check_workloads({[](const Workload& workload, const Communicator& communicator, const auto& /*meet*/) {
    const RunningWorkload compiled(workload, communicator);
  }});
  // In turn, since the sound call that comes first must end within the short timeout too.
  check_workloads({check_stall}, kShortTimeout);
  check_workloads({check_stray}, kShortTimeout);
}

}  // namespace
}  // namespace meshfuse
