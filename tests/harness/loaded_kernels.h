#pragma once

#include <fstream>
#include <string>

namespace meshfuse {

/// How many of the emulator's kernels are mapped into this process.
inline int loaded_kernel_count() {
  std::ifstream maps("/proc/self/maps");
  int count = 0;
  for (std::string line; std::getline(maps, line);) {
    if (line.find("meshfuse-kernel") != std::string::npos && line.find(" r-xp ") != std::string::npos)
      ++count;
  }
  return count;
}

}  // namespace meshfuse
