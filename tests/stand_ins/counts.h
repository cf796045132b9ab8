#pragma once

#include <dlfcn.h>

#include <atomic>

namespace stand_in {

/// What the process has asked of the stand-ins.
struct Counts {
  std::atomic<long> launches, synchronizations, allocations, module_loads;
  std::atomic<long> module_unloads;
  std::atomic<long> shared_allocations, open_ipc_handles;  ///< the first are those of cuMemAlloc
  std::atomic<long> event_records, waits_between_streams;
  std::atomic<long> nccl_groups, nccl_groups_of_highest_priority;  ///< that launch something
  std::atomic<long> nccl_threads;  ///< that NCCL would start for steps on nonblocking communicators
  std::atomic<long> nccl_frees_under_a_call;    ///< each of which may crash the thread that is in the call
  std::atomic<long> timings_on_an_idle_stream;  ///< which would count the host's time to launch
  std::atomic<long> timings_with_a_warm_cache;  ///< whose first kernel would find a tensor in the L2
};

/// Null unless the driver is the stand-in.
inline const Counts* counts() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  return driver != nullptr ? static_cast<const Counts*>(dlsym(driver, "stand_in_counts")) : nullptr;
}

}  // namespace stand_in
