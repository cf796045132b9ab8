#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "meshfuse/device.h"
#include "meshfuse/dtype.h"

namespace meshfuse {

MESHFUSE_API DLDataType to_dlpack(DType dtype);
MESHFUSE_API std::optional<DType> from_dlpack(DLDataType dtype);
/// The emulator's tensors are in host memory.
MESHFUSE_API DLDevice to_dlpack(const Device& device);

/// A view of device memory that holds its own shape and strides. Copies share the memory.
struct MESHFUSE_API DeviceTensor {
  void* data = nullptr;  ///< the first element
  DType dtype = DType::F32;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;  ///< in elements; empty is row-major
  DLDevice device{kDLCPU, 0};
  std::shared_ptr<void> owner;  ///< keeps the memory alive; null where it is borrowed

  /// Valid while this object is.
  operator DLTensor() const;  // NOLINT(google-explicit-constructor)
};

using DeviceTensors = std::map<std::string, DeviceTensor, std::less<>>;

struct NamedTensor {
  std::string_view name;
  DLTensor tensor;
};

/// The tensors of one call, in any order. It borrows them, so use it only as an argument.
class TensorArguments {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  TensorArguments() = default;
  TensorArguments(std::initializer_list<NamedTensor> tensors) : borrowed_(tensors) {}
  TensorArguments(std::span<const NamedTensor> tensors) : borrowed_(tensors) {}
  TensorArguments(const std::vector<NamedTensor>& tensors) : borrowed_(tensors) {}
  /// The only form that allocates.
  TensorArguments(const DeviceTensors& tensors) {
    for (const auto& [name, tensor] : tensors) listed_.push_back({name, tensor});
  }
  // NOLINTEND(google-explicit-constructor)

  std::span<const NamedTensor> list() const { return listed_.empty() ? borrowed_ : listed_; }

 private:
  std::span<const NamedTensor> borrowed_;
  std::vector<NamedTensor> listed_;
};

/// The caller's source of device memory, for outputs and workspace.
class MESHFUSE_API Allocator {
 public:
  virtual ~Allocator() = default;
  /// Memory aligned to at least 32 bytes, for work on `stream`. `bytes` is never 0.
  virtual void* allocate(std::size_t bytes, Stream stream) = 0;
  /// Work already on `stream` may still use the memory.
  virtual void free(void* memory, std::size_t bytes, Stream stream) noexcept = 0;
};

}  // namespace meshfuse
