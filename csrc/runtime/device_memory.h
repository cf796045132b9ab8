#pragma once

#include "meshfuse/device_tensor.h"

namespace meshfuse {

/// Stream-ordered memory from the caller's allocator, or else from the device.
class DeviceMemory {
 public:
  /// `device` and `allocator` must outlive it.
  DeviceMemory(const Device& device, Allocator* allocator, std::size_t bytes, Stream stream);
  ~DeviceMemory();
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;

  std::byte* data() const { return static_cast<std::byte*>(data_); }

 private:
  const Device& device_;
  Allocator* allocator_;
  std::size_t bytes_;
  Stream stream_;
  void* data_ = nullptr;
};

/// The same, keeping the device and the allocator alive. The pointer's value is the memory's address.
std::shared_ptr<void> share_device_memory(const Device& device, const std::shared_ptr<Allocator>& allocator,
                                          std::size_t bytes, Stream stream);

}  // namespace meshfuse
