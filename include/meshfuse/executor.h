#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "meshfuse/communicator.h"
#include "meshfuse/device_tensor.h"
#include "meshfuse/planner.h"

namespace meshfuse {

class Call;
class RankRuntime;

struct ExecutorOptions {
  /// Refuses any communication that the program did not ask for, naming the op.
  bool strict_communication = false;
  /// Compares the ranks' programs and sizes on every call, not only on the first with those sizes.
  /// MESHFUSE_CHECK_RANKS=1 does the same.
  bool check_ranks_every_call = false;
  /// Past this many plans, the least recently used one is evicted, with its kernels.
  int max_plans = 64;
  /// These four are as in PlannerOptions.
  LinkModel links;
  std::optional<std::int64_t> overlap_budget;
  bool peer_memory = false;
  std::optional<std::int64_t> memory_budget;
};

struct RunOptions {
  /// Global sizes. One that is left out is read off an unsharded dim of an input, else takes its default.
  SizeValues sizes;
  ScalarValues scalars;  ///< those left out take their defaults
  Stream stream = nullptr;
  /// Aligned to 32 bytes, and at least CallLayout::workspace_bytes long. If empty, each run allocates it.
  std::span<std::byte> workspace;
  std::shared_ptr<Allocator> allocator;  ///< by default the device's own, which is stream-ordered
};

/// What a call needs, for a caller that brings its own memory.
struct CallLayout {
  SizeValues sizes;
  /// Those that this rank holds. `data` is null where the call was not given the memory.
  DeviceTensors outputs;
  std::size_t workspace_bytes = 0;
};

struct TuningTrial {
  int variant = 0;     ///< 0 is the heuristics' choice
  double seconds = 0;  ///< the median time of the kernels
};

struct CacheStatistics {
  std::int64_t distributions = 0;  ///< times that shardings were propagated
  std::int64_t plans = 0;          ///< times that kernels were generated
  std::int64_t calls = 0;          ///< distinct sizes, strides and alignments that a plan was evaluated for
};

/// A call whose shapes and strides are fixed, to be run again and again. One thread at a time may use it.
class MESHFUSE_API BoundCall {
 public:
  explicit BoundCall(std::unique_ptr<Call> call);
  BoundCall(BoundCall&&) noexcept;
  BoundCall& operator=(BoundCall&&) noexcept;
  ~BoundCall();

  /// `data` is the address of the first element, of any alignment. Positions are in order of declaration.
  void set_input(int position, const void* data);
  void set_input(std::string_view name, const void* data);
  void set_output(int position, void* data);
  void set_output(std::string_view name, void* data);
  void set_scalar(std::string_view name, const Number& value);
  void set_stream(Stream stream);

  /// Asynchronous. Once warm it neither allocates on the heap nor waits, and a CUDA graph may capture it.
  void run();
  /// Views of the outputs that this rank holds.
  DeviceTensors outputs() const;

  PlanDescription describe(const LinkModel& links = {});
  /// Runs once and waits. The result has each step's time, from a cold L2 on a GPU, and the emulator's
  /// counts.
  PlanDescription profile(const LinkModel& links = {});
  /// Runs each launch configuration `repeats` times, keeps the fastest, and records it in the disk
  /// cache for later processes. All ranks call it together. Returns the trial that won.
  TuningTrial tune(int repeats = 10, const std::function<void(const TuningTrial&)>& progress = {});

 private:
  std::unique_ptr<Call> call_;
};

/// Runs one rank's part of a fusion, compiling what each call needs. Tensors are this rank's pieces;
/// those of a mesh that it is not in are left out.
///
/// Copies share their caches, and any threads may call at once. With several ranks, all must make the
/// same calls of `run`, `run_into` and `bind` on a communicator in the same order, and an error in
/// one rank's call aborts the communicator.
class MESHFUSE_API Executor {
 public:
  Executor(const Fusion& fusion, const Communicator& communicator, const ExecutorOptions& options = {});
  /// For a fusion of one rank.
  explicit Executor(const Fusion& fusion, const Device& device = Device::open(),
                    const ExecutorOptions& options = {});

  /// Asynchronous on the stream. Allocates the outputs, in the memory order that suits the kernels.
  DeviceTensors run(const TensorArguments& inputs, const RunOptions& options = {}) const;
  /// Writes to the caller's outputs: all of them, but for those that overwrite an input. Once warm
  /// it neither allocates on the heap nor waits.
  void run_into(const TensorArguments& inputs, const TensorArguments& outputs,
                const RunOptions& options = {}) const;
  /// Checks and compiles, without running. Outputs that are left out are allocated, once.
  BoundCall bind(const TensorArguments& inputs, const TensorArguments& outputs = {},
                 const RunOptions& options = {}) const;
  /// Waits for the stream, and throws if another rank failed or one of this thread's runs met an index out
  /// of range. It also throws for threads that have ended, and if this one has run nothing, for any.
  void synchronize(Stream stream = nullptr) const;

  /// Neither compiles nor communicates. Only the alignment of the data pointers matters, so they may be null.
  /// Until peer memory has been set up, the workspace also suffices for a return to the library.
  CallLayout layout(const TensorArguments& inputs, const TensorArguments& outputs = {},
                    const RunOptions& options = {}) const;
  /// For the declarations, and any rank's pieces and shardings.
  const Planner& planner() const;
  int rank() const;
  const Device& device() const;
  CacheStatistics statistics() const;
  /// Why a call has gone back from peer memory to the communication library, if one has. All ranks go back
  /// together, and give the same reason.
  std::optional<std::string> peer_memory_fallback() const;

  /// This rank's pieces of whole inputs, in the order, strides and offset that the fusion declares.
  DeviceTensors scatter(const HostTensors& inputs, const SizeValues& sizes = {}) const;

  struct Gathered {
    HostTensors whole;
    std::vector<HostTensors> pieces;  ///< by rank: those that it holds
  };
  /// Synchronizes, and brings every rank's outputs to the host of rank 0; the others get nothing.
  /// All ranks call it together.
  Gathered gather(const DeviceTensors& outputs, const SizeValues& sizes = {}, Stream stream = nullptr) const;

 private:
  friend class OnDemandCall;
  const std::shared_ptr<RankRuntime>& runtime() const;

  class State;
  std::shared_ptr<State> state_;
};

}  // namespace meshfuse
