#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "comm/communicator.h"
#include "device/device.h"
#include "meshfuse/executor.h"
#include "runtime/argument_reader.h"
#include "runtime/plan_cache.h"
#include "runtime/rank_agreement.h"

namespace meshfuse {

/// A call plan with its kernels loaded and its groups of ranks prepared.
struct LoadedPlan {
  struct Step {
    const Kernel* kernel = nullptr;
    GroupId group = 0;
    std::vector<ParameterBounds> bounds;  ///< for the emulator, like the next
    std::vector<BufferId> fresh_buffers;  ///< workspace whose life starts here
  };
  CallPlan call;
  std::vector<Step> steps;
  int64_t workspace_bytes = 0;  ///< with the matmul library's scratch
};

/// What all calls of one executor share. Any thread may use it.
class RankRuntime {
 public:
  RankRuntime(const Fusion& fusion, Device device, std::optional<Communicator> communicator,
              const ExecutorOptions& options);

  const Planner& planner() const { return planner_; }
  const Program& program() const { return program_; }
  const ArgumentReader& reader() const { return reader_; }
  const Device& device() const { return device_; }
  /// Null for an executor that was given only a device.
  CommunicatorImpl* communicator() const { return communicator_ ? &communicator_->impl() : nullptr; }
  /// Null where there is no other rank.
  RankAgreement* agreement() { return agreement_ ? &*agreement_ : nullptr; }
  int rank() const { return communicator_ ? communicator_->rank() : 0; }
  int world_size() const { return communicator_ ? communicator_->size() : 1; }
  const Dumps& dumps() const { return plans_.dumps(); }
  CacheStatistics statistics();

  /// Neither compiles nor communicates.
  CallPlan plan(const Signature& signature);
  int64_t workspace_bytes(const CallPlan& call) const;
  /// Null if the signature is new, or forgotten.
  std::shared_ptr<const LoadedPlan> find(const Signature& signature);
  std::shared_ptr<const LoadedPlan> load(const Signature& signature);
  std::shared_ptr<const LoadedPlan> load_variant(const CallPlan& call, int variant);
  /// For this executor's later calls, and those of later processes.
  void adopt_variant(const LoadedPlan& heuristic, const LoadedPlan& best, int variant);

  std::int32_t* error_flag() const { return error_flag_.address(); }
  /// Throws if a kernel has met an index out of range since the last look.
  void raise_index_error() const {
    if (const int flag = error_flag_.take(); flag != 0) refuse_index(flag - 1);
  }
  void synchronize(Stream stream) const;

  /// Calls `action`; if it throws, the other ranks are told instead of being left to wait.
  template <typename Action>
  decltype(auto) or_abort(const Action& action) const {
    try {
      return action();
    } catch (const std::exception& error) {
      if (communicator_ && communicator_->size() > 1) communicator_->abort(error.what());
      throw;
    }
  }

 private:
  std::shared_ptr<const LoadedPlan> load_call(CallPlan call);
  [[noreturn]] void refuse_index(int step_id) const;

  Planner planner_;
  const Program& program_;
  Device device_;
  std::optional<Communicator> communicator_;
  ArgumentReader reader_;
  std::optional<RankAgreement> agreement_;
  ErrorFlag error_flag_;
  std::atomic<const ReusablePlan*> last_indexing_plan_ = nullptr;

  // Two locks, so that a thread that compiles does not hold up those with warm calls.
  std::mutex planning_mutex_;
  PlanCache plans_;
  std::map<std::shared_ptr<const ReusablePlan>, std::vector<std::shared_ptr<const Kernel>>> kernels_;
  int64_t call_count_ = 0;
  std::mutex loaded_mutex_;
  std::unordered_map<Signature, std::shared_ptr<const LoadedPlan>, Signature::Hash> loaded_;
};

}  // namespace meshfuse
