#include "device/launch_limits.h"

#include "support/check.h"

namespace meshfuse {

void check_block(const KernelSource& source, const Target& target) {
  for (int i = 0; i < 3; ++i) {
    if (source.block[i] < 1 || source.block[i] > target.max_block[i]) {
      fail("kernel {}: {} threads along {} are outside the limits of 1 to {}", source.name, source.block[i],
           "xyz"[i], target.max_block[i]);
    }
  }
  if (const int threads = source.block[0] * source.block[1] * source.block[2]; threads > target.max_threads) {
    fail("kernel {}: a block of {} threads is over the limit of {}", source.name, threads,
         target.max_threads);
  }
  if (source.shared_bytes > target.max_shared_bytes) {
    fail("kernel {}: {} bytes of shared memory are over the limit of {} on {}", source.name,
         source.shared_bytes, target.max_shared_bytes, target.arch());
  }
}

void check_grid(std::string_view kernel, const Grid& grid, const Target& target) {
  for (int i = 0; i < 3; ++i) {
    if (grid[i] < 0 || grid[i] > target.max_grid[i]) {
      fail("kernel {}: {} blocks along {} are over the limit of {}", kernel, grid[i], "xyz"[i],
           target.max_grid[i]);
    }
  }
}

}  // namespace meshfuse
