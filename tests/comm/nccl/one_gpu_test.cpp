// Four processes that share one GPU and cross by NCCL. It starts them itself, so it needs no MPI.
#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include "comm/collective_checks.h"
#include "meshfuse/executor.h"
#include "meshfuse/program_text.h"

namespace meshfuse::testing {
namespace {

constexpr int kRanks = 4;
using Pipes = std::array<std::array<int, 2>, kRanks>;  // from rank 0 to each

std::optional<Communicator> four_processes;

TEST(NcclOnOneGpu, DoesEveryCollective) { check_communicator(*four_processes); }

TEST(NcclOnOneGpu, RunsShardedPrograms) {
  const std::string inputs = R"(
m = mesh(dp=2, tp=2)
x = input(bf16, [64, 256], shard=[dp, tp])
w = input(bf16, [128, 256], shard=[None, tp])
uneven = input(f32, [5, 37], shard=[[dp, tp], None])
)";
  for (const char* body :
       {"y = gelu(x)\noutput(y, shard=[[dp, tp], None])", "y = softmax(x, -1)\noutput(y, shard=[None, None])",
        "y = linear(x, w, out_dtype=f32)\noutput(y, shard=[dp, tp])", "y = sum(cast(x, f32))\noutput(y)",
        "y = uneven + 1\noutput(y, shard=[tp, cyclic(dp, 4)])"}) {
    const Fusion fusion = read_program(inputs + body);
    const HostTensors whole = random_inputs(fusion);
    const Executor executor(fusion, *four_processes);
    const DeviceTensors pieces = executor.scatter(whole);
    const Executor::Gathered outputs = executor.gather(executor.run(pieces));
    if (executor.rank() != 0) continue;
    const Comparison comparison = compare_with_reference(fusion, whole, outputs.whole).at(0);
    EXPECT_EQ(comparison.mismatches, 0) << body << "\n" << comparison.first_mismatch;
  }
}

int run_as_rank(int rank, const Pipes& pipes) {
  // NCCL takes ranks on one GPU only if they seem to be on different machines.
  setenv("NCCL_HOSTID", ("rank" + std::to_string(rank)).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_NET", "Socket", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  // Then the others see the end of their pipe if rank 0 dies.
  for (int other = 0; other < kRanks && rank != 0; ++other) close(pipes[other][1]);
  const auto broadcast = [&](std::span<std::byte> bytes) {
    ssize_t moved = rank == 0 ? 0 : read(pipes[rank][0], bytes.data(), bytes.size());
    for (int other = 1; other < kRanks && rank == 0; ++other)
      moved = write(pipes[other][1], bytes.data(), bytes.size());
    if (moved != std::ssize(bytes)) throw Error("the pipe from rank 0 broke");
  };
  try {
    const Device device = Device::open({.kind = DeviceKind::Cuda, .ordinal = 0});
    four_processes = nccl::connect(rank, kRanks, broadcast, {.device = device});
  } catch (const Error& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
  const int status = RUN_ALL_TESTS();
  four_processes.reset();
  return status;
}

}  // namespace
}  // namespace meshfuse::testing

int main(int argc, char** argv) {
  using namespace meshfuse::testing;
  ::testing::InitGoogleTest(&argc, argv);
  Pipes pipes{};
  for (auto& ends : pipes) {
    if (pipe(ends.data()) != 0) return 1;
  }
  for (int rank = 0; rank < kRanks; ++rank) {
    if (fork() == 0) return run_as_rank(rank, pipes);
  }
  for (const auto& ends : pipes) close(ends[1]);
  int passed = 0;
  for (int status = 0; wait(&status) > 0;) passed += status == 0 ? 1 : 0;
  return passed == kRanks ? 0 : 1;
}
