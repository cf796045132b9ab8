#pragma once

#include <memory>

#include "device/device.h"

namespace meshfuse::cuda {

/// Matrix products on one GPU, whose context must be current. Its methods may be called from any thread.
class CublasLt {
 public:
  /// Loads the library only when a product needs it, since that takes up to a second.
  explicit CublasLt(DeviceImpl& device);
  ~CublasLt();

  void multiply(const Gemm& gemm, Stream stream);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace meshfuse::cuda
