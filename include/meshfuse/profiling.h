#pragma once

#include "meshfuse/export.h"

namespace meshfuse {

/// Brings steps to a profiler that does not read NVTX.
class MESHFUSE_API StepObserver {
 public:
  virtual ~StepObserver() = default;
  /// These two enclose the launch of a step, which a GPU runs later. `title` is that of its NVTX range.
  virtual void begin_step(const char* title) noexcept = 0;
  virtual void end_step() noexcept = 0;
};

/// Tells `observer` of each step that this thread launches from now on; null ends that. Returns the observer
/// that it replaces.
MESHFUSE_API StepObserver* observe_steps(StepObserver* observer);

}  // namespace meshfuse
