#include "launch.h"

#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "refuse.h"
#include "safetensors.h"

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

/// Refuses now what would otherwise end with the process being killed.
void check_host_memory(const Fusion& fusion, DeviceKind device) {
  double needed = 0;
  const auto add = [&](const auto& declarations) {
    for (const auto& tensor : declarations) {
      double bytes = size_of(tensor.dtype);
      for (const Size& extent : tensor.shape) bytes *= static_cast<double>(extent.evaluate());
      needed += bytes;
    }
  };
  add(fusion.inputs());
  add(fusion.outputs());
  // The emulator's memory is the host's too.
  if (device == DeviceKind::Emulator || (device == DeviceKind::Auto && Device::gpu_count() == 0)) needed *= 2;
  const double memory =
      static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
  if (needed > memory) {
    refuse(
        "the inputs and outputs need at least {:.1f} GiB, and this host has {:.1f} GiB of memory; try "
        "smaller sizes with --set, or `meshfuse plan`, which needs no data",
        needed / 0x1p30, memory / 0x1p30);
  }
}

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

HostTensors load_inputs(const Fusion& fusion, const Options& options) {
  check_host_memory(fusion, options.device);
  if (options.inputs.empty()) return random_inputs(fusion, options.seed);

  std::ifstream file(options.inputs, std::ios::binary);
  if (file.peek(); !file && !file.eof()) refuse_file("read", options.inputs);
  file.clear();
  std::vector<std::string> names;
  for (const InputDescription& input : fusion.inputs()) names.push_back(input.name);
  try {
    HostTensors inputs = read_safetensors(file, names);
    check_inputs(fusion, inputs);
    return inputs;
  } catch (const Error& error) {
    refuse("{}: {}", options.inputs, error.what());
  }
}

}  // namespace meshfuse::command
