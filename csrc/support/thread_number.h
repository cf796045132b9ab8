#pragma once

#include <atomic>
#include <cstdint>

namespace meshfuse {

/// Never 0, and unlike std::thread::id never that of an earlier thread.
inline std::uint64_t this_thread_number() {
  static std::atomic<std::uint64_t> threads = 0;
  thread_local const std::uint64_t number = ++threads;
  return number;
}

}  // namespace meshfuse
