// lost_rank.cmake runs this on four ranks, with a device and a workload's name as its arguments. One rank
// differs, stalls and strays, and in the last test it is killed.
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "comm/lost_rank_checks.h"
#include "meshfuse/mpi.h"

namespace meshfuse {
namespace {

DeviceKind device_kind = DeviceKind::Emulator;
const Workload* workload = nullptr;
int world_rank = 0;

/// Unlike MPI_Barrier, it sleeps.
void meet() {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  for (int done = 0; done == 0; usleep(2000)) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
}

Communicator connect_world(std::optional<Seconds> timeout = {}) {
  const Device device = Device::open({.kind = device_kind, .ordinal = world_rank});
  meet();
  return mpi::connect(MPI_COMM_WORLD, {.device = device, .timeout = timeout});
}

/// Those that would outlive this process, were it killed now. Open MPI's are kept elsewhere.
std::vector<std::string> named_segments() {
  std::vector<std::string> segments;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/dev/shm/") != std::string::npos || line.find("/SYSV") != std::string::npos)
      segments.push_back(line);
  }
  return segments;
}

// It also compiles the kernels for the others.
TEST(LostRank, ThatDiffersIsNamedAndAllGoOn) {
  RunningWorkload(*workload, connect_world()).check_mismatches(/*has_own_environment=*/true);
}

TEST(LostRank, ThatStallsIsNamedAtTheTimeout) { check_stall(*workload, connect_world(kShortTimeout), meet); }

TEST(LostRank, ThatStraysIsNamedAtTheTimeout) { check_stray(*workload, connect_world(kShortTimeout), meet); }

TEST(LostRank, ThatIsKilledIsNamed) {
  const Communicator communicator = connect_world(kShortTimeout);
  RunningWorkload running(*workload, communicator);
  EXPECT_THAT(named_segments(), ::testing::IsEmpty());
  meet();
  // From another thread, so that it strikes inside a later step.
  const std::string error = running.error_after_fault_in_call([] {
    if (::testing::UnitTest::GetInstance()->Passed()) std::fputs("the faulty rank has passed\n", stderr);
    std::thread([] { kill(getpid(), SIGKILL); }).detach();
  });
  EXPECT_THAT(error, ::testing::AnyOf(names_the_wait(communicator, *workload),
                                      ::testing::ContainsRegex("step [0-9]+ .*rank 2 has ended")));
}

}  // namespace
}  // namespace meshfuse

int main(int argc, char** argv) {
  using namespace meshfuse;
  ::testing::InitGoogleTest(&argc, argv);
  const auto named = argc == 3 ? std::ranges::find(kWorkloads, argv[2], &Workload::name) : kWorkloads.end();
  if (named == kWorkloads.end()) return 2;
  workload = &*named;
  if (std::string_view(argv[1]) == "cuda") device_kind = DeviceKind::Cuda;
  setenv("MESHFUSE_FORCE", kForcedPeerUses, 1);
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
  // MPI_Finalize would wait for the killed rank.
  if (RUN_ALL_TESTS() == 0) std::fputs("a survivor has passed\n", stderr);
}
