#pragma once

#include <cstddef>

#include "device/cuda/driver.h"

namespace meshfuse::cuda {

/// A GPU's stream-ordered memory. The pool is meshfuse's own, so that keeping freed memory for later calls
/// changes nothing for the rest of the process. It is never destroyed.
class MemoryPool {
 public:
  /// `context` must outlive it.
  explicit MemoryPool(const Context& context);

  void* allocate(std::size_t bytes, CUstream stream) const;
  /// Gives the memory that is not in use back to the system.
  void trim() const noexcept;
  /// Lets kernels on that GPU reach all of the pool's memory, if the hardware allows it. Enabling peer access
  /// does not cover a pool.
  void open_to(CUdevice gpu) const;

 private:
  const Context& context_;
  CUmemoryPool handle_ = nullptr;
};

}  // namespace meshfuse::cuda
