#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "device/attention.h"
#include "device/gemm.h"
#include "device/kernel.h"
#include "device/peer_arena.h"
#include "meshfuse/device.h"
#include "support/target.h"

namespace meshfuse {

/// When a GPU has room for another block, it takes one from the stream of the highest priority.
enum class StreamPriority : std::uint8_t { Default, Highest };

/// A point in a stream's work.
class Event {
 public:
  virtual ~Event() = default;
  virtual void record(Stream stream) = 0;
  /// Holds back later work on `stream` until the point is reached; the host goes on.
  virtual void hold(Stream stream) = 0;
  /// On a stream that is being captured, the two above only join streams of that capture. These make the
  /// graph itself record the event, or wait for it, each time that it is replayed.
  virtual void record_at_replay(Stream stream) { record(stream); }
  virtual void hold_at_replay(Stream stream) { hold(stream); }
  virtual bool reached() = 0;
  /// Waits for this point, and gives the device's time since `start`, an event of the same device.
  virtual double seconds_since(Event& start) = 0;
};

/// An i32 that kernels write and the host reads without synchronizing. It starts as 0.
class ErrorFlag {
 public:
  explicit ErrorFlag(std::shared_ptr<std::int32_t> cell) : cell_(std::move(cell)) {}

  /// The kernel argument.
  std::int32_t* address() const { return cell_.get(); }
  /// Its value, which is then cleared.
  std::int32_t take() const {
    const std::atomic_ref cell(*cell_);
    return cell.load(std::memory_order_relaxed) == 0 ? 0 : cell.exchange(0);
  }

 private:
  std::shared_ptr<std::int32_t> cell_;
};

/// A GPU or the emulator. Every method may be called from any thread, and what it returns keeps
/// alive whatever it needs. Those that Device also has are described there.
class DeviceImpl {
 public:
  virtual ~DeviceImpl() = default;

  virtual DeviceKind kind() const = 0;
  virtual int ordinal() const = 0;
  virtual const Target& target() const = 0;
  virtual std::string description() const = 0;
  /// One word, the same for a GPU in every process. The emulator has none: it gives each rank a whole GPU.
  virtual std::string gpu_identity() const { return {}; }

  virtual void* allocate(std::size_t bytes, Stream stream) = 0;
  virtual void free(void* memory, Stream stream) = 0;
  virtual void copy_from_host(void* target, const void* source, std::size_t bytes, Stream stream) = 0;
  virtual void copy_to_host(void* target, const void* source, std::size_t bytes, Stream stream) = 0;
  virtual void copy(void* target, const void* source, std::size_t bytes, Stream stream) = 0;
  /// Sets the bytes to 0.
  virtual void clear(void* memory, std::size_t bytes, Stream stream) = 0;
  /// Says that the memory's contents are dead, as reused workspace is. The emulator poisons it.
  virtual void discard(void* memory, std::size_t bytes, Stream stream) = 0;
  /// Enqueues work that pushes every tensor out of a GPU's L2. Each pass takes some tens of microseconds.
  virtual void evict_cache(int passes, Stream stream) = 0;
  virtual ErrorFlag create_error_flag() = 0;
  /// It has `staging_bytes` for copies between ranks after the `peer::kArenaBytes` that kernels use.
  virtual std::unique_ptr<PeerArena> create_peer_arena(std::size_t staging_bytes) = 0;

  virtual std::shared_ptr<void> create_stream(StreamPriority priority) = 0;
  /// Only a timed event has `seconds_since`; the other kind is cheaper to record.
  virtual std::unique_ptr<Event> create_event(bool timed) = 0;
  std::unique_ptr<Event> create_event() { return create_event(true); }
  virtual void synchronize(Stream stream) = 0;
  /// Whether work on `stream` is being recorded into a CUDA graph instead of run.
  virtual bool is_capturing(Stream stream) = 0;
  /// If so, a number that no other capture of the process has.
  virtual std::optional<std::uint64_t> capture_of(Stream /*stream*/) { return std::nullopt; }

  /// Compiles in parallel whatever is in neither the process's cache nor the disk's.
  virtual std::vector<std::shared_ptr<const Kernel>> compile(std::span<const KernelSource> sources) = 0;
  /// For after a compile, since it too may wait for the whole GPU. It does nothing while `stream`, the
  /// caller's, is being captured.
  virtual void unload_idle_kernels(Stream /*stream*/) {}

  /// Allocates only the first time that it sees a shape.
  virtual void gemm(const Gemm& gemm, Stream stream) = 0;
  virtual std::size_t gemm_workspace_bytes() const = 0;
  /// Calls code that is not meshfuse's, with a GPU's context current on this thread.
  virtual void with_context(const std::function<void()>& work) { work(); }

  /// Why it cannot run `attention`; empty if it can.
  virtual std::string why_no_fused_attention() = 0;
  /// Also readies the kernels for these sizes and strides, so that `attention` allocates nothing.
  virtual std::size_t attention_workspace_bytes(const FusedAttention& attention) = 0;
  virtual void attention(const FusedAttention& attention, Stream stream) = 0;
};

}  // namespace meshfuse
