// Under mpirun -np 2: `mismatch size` or `mismatch program` makes rank 1 differ in that.
#include <cstdio>
#include <string>

#include "meshfuse/executor.h"
#include "meshfuse/mpi.h"
#include "meshfuse/ops.h"

namespace mf = meshfuse;

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int status = 0;
  try {
    const mf::Communicator world =
        mf::mpi::connect(MPI_COMM_WORLD, {.device = mf::Device::open({.kind = mf::DeviceKind::Emulator})});
    const std::string difference = world.rank() == 1 && argc > 1 ? argv[1] : "";
    mf::Fusion fusion;
    const mf::Mesh mesh = fusion.mesh({{"d", 2}});
    const mf::Tensor x = fusion.input("x", mf::DType::F32, {fusion.dim("t")}, {.shard = {mesh["d"]}});
    fusion.output("y", difference == "program" ? cos(x) : sin(x), {.shard = {mf::replicated}});

    const mf::SizeValues sizes{{"t", difference == "size" ? 10 : 8}};
    const mf::Executor executor(fusion, world);
    executor.run(executor.scatter(random_inputs(fusion, 0, {.sizes = sizes}), sizes), {.sizes = sizes});
  } catch (const mf::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    status = 1;
  }
  MPI_Finalize();
  return status;
}
