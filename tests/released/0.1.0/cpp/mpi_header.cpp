// Both functions of meshfuse/mpi.h, on two processes.

#undef NDEBUG
#include <meshfuse/mpi.h>

#include <array>
#include <cassert>

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  {
    const meshfuse::ConnectOptions options{
        .device = meshfuse::Device::open({.kind = meshfuse::DeviceKind::Emulator})};
    const std::array<MPI_Comm, 2> axes{MPI_COMM_SELF, MPI_COMM_WORLD};
    for (const meshfuse::Communicator& communicator :
         {meshfuse::mpi::connect(MPI_COMM_WORLD, options), meshfuse::mpi::connect_axes(axes, options)}) {
      const auto ranks = communicator.all_gather_host(std::to_string(communicator.rank()), "ranks");
      assert(ranks == (std::vector<std::string>{"0", "1"}));
    }
  }
  MPI_Finalize();
}
