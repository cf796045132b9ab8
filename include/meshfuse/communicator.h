#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "meshfuse/device.h"
#include "meshfuse/export.h"

namespace meshfuse {

class CommunicatorImpl;

using Seconds = std::chrono::duration<double>;

struct MESHFUSE_API ConnectOptions {
  /// This rank's device; by default `Device::open()`.
  std::optional<Device> device;
  /// How long a rank waits for the others in one step; by default MESHFUSE_TIMEOUT, else 300 seconds.
  std::optional<Seconds> timeout;

  Seconds effective_timeout() const;
};

/// One rank's device, and its link to the other ranks. Copies are the same communicator.
/// All ranks must use it in the same order, so one thread at a time.
class MESHFUSE_API Communicator {
 public:
  int rank() const;
  int size() const;
  const Device& device() const;
  /// Such as "NCCL 2.28.9" or "in-process".
  std::string description() const;

  /// Every rank's bytes, by rank, on every rank. For host data; `what` names the call in errors.
  std::vector<std::string> all_gather_host(std::string_view bytes, std::string_view what) const;
  /// Gives up, so that the other ranks fail instead of waiting for this one. Nothing works afterwards.
  void abort(std::string_view reason) const noexcept;

  explicit Communicator(std::shared_ptr<CommunicatorImpl> impl) : impl_(std::move(impl)) {}
  CommunicatorImpl& impl() const { return *impl_; }

 private:
  std::shared_ptr<CommunicatorImpl> impl_;
};

/// `size` ranks that share one device in this process. Each needs a thread of its own.
MESHFUSE_API std::vector<Communicator> connect_in_process(int size, const ConnectOptions& options = {});

/// Calls `body` for each of `size` in-process ranks, each on a thread of its own. If one throws, the
/// others are aborted and that first exception is rethrown.
MESHFUSE_API void run_in_process(int size, const std::function<void(const Communicator&)>& body,
                                 const ConnectOptions& options = {});

/// Bytes in host memory, to or from another rank. Never empty, and at most 2^30 of them.
struct HostMessage {
  int peer = 0;
  void* data = nullptr;
  std::size_t bytes = 0;
};

/// Messages that are all under way together.
struct HostTransfer {
  std::span<const HostMessage> sends, receives;
  int tag = 0;  ///< 0 or 1. Messages between two ranks match in order, among those of the same tag.
  Seconds timeout{};
};

/// Point-to-point messages between processes, such as MPI's or a gloo process group's.
struct HostTransport {
  int rank = 0;
  int size = 1;
  std::string name = "host transport";
  /// Starts every send and receive, then waits for all. Throws if a peer fails or time runs out.
  std::function<void(const HostTransfer&)> transfer;
  /// Optional: makes the other ranks' transfers fail now, rather than at their timeout.
  std::function<void(std::string_view reason)> abort;
};

/// Every rank calls this. Tensors on the emulator cross by `transport`; GPUs use it to set up NCCL.
MESHFUSE_API Communicator connect(HostTransport transport, const ConnectOptions& options = {});

namespace nccl {

/// An `ncclComm_t`.
using Comm = void*;

/// Sets up NCCL. Every rank calls this; `broadcast` must overwrite its bytes with rank 0's.
MESHFUSE_API Communicator connect(int rank, int size,
                                  const std::function<void(std::span<std::byte>)>& broadcast,
                                  const ConnectOptions& options = {});

/// Uses the caller's communicator, which must outlive the result. The device defaults to its GPU.
/// A failure or an abort revokes it; where NCCL has no `ncclCommRevoke`, that frees it too.
MESHFUSE_API Communicator adopt(Comm world, const ConnectOptions& options = {});

/// Likewise with one communicator for each mesh axis, outermost first. Ranks are numbered in
/// row-major order of their positions in those.
MESHFUSE_API Communicator adopt_axes(std::span<const Comm> axes, const ConnectOptions& options = {});

}  // namespace nccl
}  // namespace meshfuse
