#pragma once

#include <map>
#include <memory>

#include "device/device.h"

namespace meshfuse::cuda {

/// Sets a product's row-major result to its bias, or to zero: for k = 0, and for a bias that the library
/// cannot add. One thread at a time.
class FillResult {
 public:
  explicit FillResult(DeviceImpl& device) : device_(device) {}
  void operator()(const Gemm& gemm, Stream stream);

 private:
  DeviceImpl& device_;
  std::map<int, std::shared_ptr<const Kernel>> kernels_;  ///< by element size
};

}  // namespace meshfuse::cuda
