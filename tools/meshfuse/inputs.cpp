#include "inputs.h"

#include <unistd.h>

#include <fstream>

#include "refuse.h"
#include "safetensors.h"

namespace meshfuse::command {
namespace {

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
