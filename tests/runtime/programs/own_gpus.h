#pragma once

#include "runtime/fixtures.h"

namespace meshfuse {

/// Ranks over NCCL, with a thread and a GPU for each.
inline void run_on_own_gpus(int ranks, const std::function<void(const Communicator&)>& body,
                            double timeout = 120) {
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  const auto run_rank = [&](const Communicator& host) {
    const auto broadcast = [&](std::span<std::byte> bytes) {
      const std::string_view own(reinterpret_cast<const char*>(bytes.data()), bytes.size());
      host.all_gather_host(own, "the id")[0].copy(reinterpret_cast<char*>(bytes.data()), bytes.size());
    };
    const Device device = Device::open({.kind = DeviceKind::Cuda, .ordinal = host.rank()});
    body(nccl::connect(host.rank(), ranks, broadcast, {.device = device, .timeout = Seconds(timeout)}));
  };
  run_in_process(ranks, run_rank, {.device = emulator()});
}

/// A rank's call that has run once, and has a workspace of its own, so that it need not allocate again.
struct WarmCall {
  WarmCall(const Fusion& fusion, const Communicator& communicator, const ExecutorOptions& options = {})
      : executor(fusion, communicator, options),
        inputs(executor.scatter(random_inputs(fusion))),
        bytes(executor.layout(inputs).workspace_bytes),
        workspace(
            upload(executor.device(), HostTensor::zeros(DType::U8, {static_cast<std::int64_t>(bytes)}))),
        call(executor.bind(inputs, {}, {.workspace = {static_cast<std::byte*>(workspace.data), bytes}})) {
    call.run();
    executor.synchronize();
  }

  Executor executor;
  DeviceTensors inputs;
  std::size_t bytes;
  DeviceTensor workspace;
  BoundCall call;
};

}  // namespace meshfuse
