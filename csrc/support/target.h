#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace meshfuse {

inline constexpr int kWarpSize = 32;
/// The widest access to shared memory, on every target.
inline constexpr int kMaxSharedVectorBytes = 16;
/// The limit on a kernel's parameters where the driver or NVRTC is older than CUDA 12.1.
inline constexpr int kMaxParameterBytesOfCuda120 = 4096;

/// In bytes: of every matrix, row and vector of scales in a product of fp8 matrices.
inline constexpr int kFp8ProductAlignment = 16;

/// What planning knows about a GPU. Heuristics read this, never a live device.
struct Target {
  int compute_capability = 0;  ///< 90 for sm_90
  int multiprocessors = 0;
  int max_shared_bytes = 0;          ///< for one block
  int max_vector_bytes = 16;         ///< in global memory
  int max_cluster_blocks = 1;        ///< that run at once and reach one another's shared memory
  bool has_async_copies = false;     ///< from global to shared memory
  int max_local_bytes = 512 * 1024;  ///< for one thread
  int max_threads = 1024;
  int max_tile_elements = 16384;  ///< that reductions may make a block hold at once; 0 rules out all tiles
  std::array<int, 3> max_block{1024, 1024, 64};
  std::array<std::int64_t, 3> max_grid{2147483647, 65535, 65535};
  int max_parameter_bytes = 32764;
  bool folds_small_kernels = true;       ///< repeating a little work in each block costs less than a launch
  bool multiplies_fp8 = false;           ///< in cuBLASLt, with a scale for each matrix
  bool scales_rows_of_products = false;  ///< or one for each row and column

  /// All else follows from these three.
  static Target of(int compute_capability, int multiprocessors, int max_shared_bytes);
  /// The best-known GPU of an architecture such as "sm_90".
  static Target named(std::string_view arch);
  /// All that `named` takes, oldest first.
  static std::vector<std::string> names();
  std::string arch() const { return "sm_" + std::to_string(compute_capability); }
};

}  // namespace meshfuse
