#pragma once

#include <dlfcn.h>

#include <atomic>

namespace stand_in {

/// What the process has asked of the stand-in driver.
struct Counts {
  std::atomic<long> launches, synchronizations, allocations, module_loads;
};

/// Null unless the driver is the stand-in.
inline const Counts* counts() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  return driver != nullptr ? static_cast<const Counts*>(dlsym(driver, "stand_in_counts")) : nullptr;
}

/// The stand-in for NVRTC puts this, the source and a zero byte in front of each cubin, so that the
/// stand-in driver can run the kernel on the emulator.
inline constexpr const char* kSourceMark = "stand-in source:";

}  // namespace stand_in
