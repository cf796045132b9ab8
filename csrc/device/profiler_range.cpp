#include "device/profiler_range.h"

#include <utility>

#include "meshfuse/profiling.h"

#ifdef MESHFUSE_HAS_NVTX
#include <nvtx3/nvToolsExt.h>
#endif

namespace meshfuse {
namespace {

thread_local StepObserver* step_observer = nullptr;

}  // namespace

StepObserver* observe_steps(StepObserver* observer) { return std::exchange(step_observer, observer); }

ProfilerRange::ProfilerRange(const char* name) {
#ifdef MESHFUSE_HAS_NVTX
  nvtxRangePushA(name);
#endif
  if (step_observer != nullptr) step_observer->begin_step(name);
}

ProfilerRange::~ProfilerRange() {
  if (step_observer != nullptr) step_observer->end_step();
#ifdef MESHFUSE_HAS_NVTX
  nvtxRangePop();
#endif
}

}  // namespace meshfuse
