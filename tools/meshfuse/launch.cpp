#include "launch.h"

#include <cstdlib>

#include "refuse.h"

#ifdef MESHFUSE_HAS_MPI
#include "meshfuse/mpi.h"
#endif

namespace meshfuse::command {
namespace {

using RankBody = std::function<void(const Communicator&)>;

/// How many processes Open MPI, MPICH or Slurm started; 1 without a launcher.
long launched_processes() {
  // Each of torchrun's processes would host every rank, and write the same files.
  const char* torchrun_size =
      std::getenv("TORCHELASTIC_RUN_ID") != nullptr ? std::getenv("WORLD_SIZE") : nullptr;
  if (torchrun_size != nullptr && std::strtol(torchrun_size, nullptr, 10) > 1) {
    refuse("torchrun sets up no MPI, which this command needs; use mpirun or srun, or no launcher");
  }
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const char* value = std::getenv(variable)) return std::strtol(value, nullptr, 10);
  }
  return 1;
}

#ifdef MESHFUSE_HAS_MPI
void as_mpi_rank(int world_size, const ConnectOptions& options, const RankBody& body) {
  int thread_support = 0;
  int size = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &thread_support);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (size != world_size) {
    refuse("MPI sees {} of the {} processes; use the mpirun that meshfuse was built with, or srun --mpi=pmix",
           size, world_size);
  }
  {
    const Communicator communicator = mpi::connect(MPI_COMM_WORLD, options);
    try {
      body(communicator);
    } catch (const std::exception& error) {
      // MPI_Finalize would wait for a stalled rank. Leaving without it makes the launcher end the rest.
      communicator.abort(error.what());
      throw;
    }
  }
  MPI_Finalize();
}
#else
void as_mpi_rank(int, const ConnectOptions&, const RankBody&) {
  refuse(
      "this meshfuse was built without MPI; install it (libopenmpi-dev) and build again, or run without a "
      "launcher");
}
#endif

}  // namespace

void on_each_rank(int world_size, const Options& options, const RankBody& body) {
  const long processes = launched_processes();
  if (processes > 1 && processes != world_size) {
    refuse("the program needs {0} rank(s), and {1} processes were launched; use -np {0}", world_size,
           processes);
  }
  ConnectOptions connection{.device = Device::open({.kind = options.device, .arch = options.arch})};
  if (options.timeout) connection.timeout = Seconds(*options.timeout);
  if (processes > 1) {
    as_mpi_rank(world_size, connection, body);
  } else {
    run_in_process(world_size, body, connection);
  }
}

std::string describe_ranks(const Communicator& communicator) {
  const std::string device = communicator.device().description();
  return communicator.size() == 1
             ? device
             : fmt::format("{}, {} ranks ({})", device, communicator.size(), communicator.description());
}

}  // namespace meshfuse::command
