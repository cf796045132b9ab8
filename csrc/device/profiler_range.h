#pragma once

namespace meshfuse {

/// Names the enclosed launches in a profiler (NVTX). It costs a few nanoseconds when none is attached.
class ProfilerRange {
 public:
  explicit ProfilerRange(const char* name);
  ~ProfilerRange();
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
};

}  // namespace meshfuse
