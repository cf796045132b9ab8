#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "comm/nccl/library.h"
#include "comm/nccl/watchdog.h"
#include "device/cuda/driver.h"

namespace meshfuse::nccl {

/// All the NCCL communicators of one rank. They live and fail together, and every call on them has a
/// deadline.
///
/// NCCL can be interrupted safely only on a nonblocking communicator, but it starts a thread for each step
/// on one. So a session connects through one nonblocking root, and runs its steps on blocking children: a
/// split is as nonblocking as its parent, whatever the child will be. A step on a child can still block,
/// while it first connects to a peer or while the stream's queue is full. The watchdog then revokes the
/// children, which ends the call, and only afterwards aborts them, which frees their memory.
class Session {
 public:
  Session(const Device& device, int rank, Seconds timeout);
  ~Session();

  const Library& nccl() const { return nccl_; }
  const Device& device() const { return device_; }
  int rank() const { return rank_; }
  Seconds timeout() const { return timeout_; }

  ncclUniqueId create_id();
  /// Makes the root.
  ncclComm_t create(const ncclUniqueId& id, int size);
  /// Every rank of `parent` calls it. The result is null for NCCL_SPLIT_NOCOLOR.
  ncclComm_t split(ncclComm_t parent, int color, int key, std::string_view step);
  /// The caller keeps owning it.
  ncclComm_t borrow(ncclComm_t comm);
  bool has_borrowed(ncclComm_t comm);

  /// Runs `calls`, which use `comms` and return NCCL's result, as one group, and returns once the work is
  /// on the stream. A group may not mix blocking communicators with nonblocking ones.
  template <typename Calls>
  void enqueue(std::span<const ncclComm_t> comms, const CommunicationSite& site, const Calls& calls) {
    // A borrowed communicator may be nonblocking, and on its thread that handle is another stream.
    if (site.stream == CU_STREAM_PER_THREAD)
      fail("{}: NCCL cannot use cudaStreamPerThread; give another stream", site.step);
    const cuda::ContextScope scope(context_);
    {
      const Watchdog::Call call(*watchdog_, site.step);
      nccl_.ncclGroupStart();  // nothing may throw while it is open: the caller's own calls would join it
      const ncclResult_t result = calls();
      const ncclResult_t ended = nccl_.ncclGroupEnd();
      require(result, site.step);
      for (ncclComm_t comm : comms) settle(comm, ended, site.step);
    }
    watch(site);
  }

  /// Runs one operation from and to host memory on a private stream, and waits for it.
  using HostOperation = std::function<ncclResult_t(const void* source, void* target, cudaStream_t stream)>;
  std::string run_on_host_data(ncclComm_t comm, std::string_view source, size_t target_bytes,
                               std::string_view step, const HostOperation& operation);

  void synchronize(Stream stream);
  void check() const { watchdog_->failure().check(); }
  void abort(std::string_view reason) { watchdog_->report("aborted", reason); }

 private:
  enum class Kind : std::uint8_t { Root, Child, Borrowed };
  struct Member {
    ncclComm_t comm;
    Kind kind;
  };

  ncclComm_t admit(ncclComm_t comm, Kind kind);
  void require(ncclResult_t result, std::string_view step);
  void abort_if_interrupted(std::string_view step);
  void wait_for(Stream stream, std::string_view step);
  /// Waits out a call on `comm` that returned `result`, which may be ncclInProgress.
  void settle(ncclComm_t comm, ncclResult_t result, std::string_view step);
  void watch(const CommunicationSite& site);
  std::optional<std::string> find_error(bool during_call);
  void interrupt_call();
  void stop_work();
  void disconnect();
  /// Gives each job a thread with the GPU current. Returns whether all ended within `patience`; those that
  /// did not are left running.
  bool run_together(std::vector<std::function<void()>> jobs, Seconds patience) const;

  const Library& nccl_ = Library::get();
  Device device_;
  cuda::Context context_;
  int rank_;
  Seconds timeout_;
  std::shared_ptr<void> private_stream_;
  std::mutex mutex_;  ///< guards `members_`, which the watchdog reads
  std::vector<Member> members_;
  /// NCCL writes these from a thread of its own.
  std::shared_ptr<std::deque<ncclComm_t>> split_results_ = std::make_shared<std::deque<ncclComm_t>>();
  std::string captured_step_;  ///< the last that went into a CUDA graph
  std::optional<Watchdog> watchdog_;
};

}  // namespace meshfuse::nccl
