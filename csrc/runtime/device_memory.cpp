#include "runtime/device_memory.h"

#include "compile/signature.h"
#include "device/device.h"
#include "support/check.h"

namespace meshfuse {

DeviceMemory::DeviceMemory(const Device& device, Allocator* allocator, std::size_t bytes, Stream stream)
    : device_(device), allocator_(allocator), bytes_(bytes), stream_(stream) {
  if (bytes == 0) return;
  data_ = allocator != nullptr ? allocator->allocate(bytes, stream) : device.allocate(bytes, stream);
  if (data_ == nullptr) fail("the allocator has no memory for {} bytes", bytes);
  if (allocator != nullptr && reinterpret_cast<std::uintptr_t>(data_) % compile::kWidestAccess != 0) {
    allocator->free(data_, bytes, stream);
    fail("the allocator gave the address {}, which is not aligned to {} bytes", data_,
         compile::kWidestAccess);
  }
}

DeviceMemory::~DeviceMemory() {
  if (data_ == nullptr) return;
  if (allocator_ != nullptr) {
    allocator_->free(data_, bytes_, stream_);
    return;
  }
  try {
    device_.free(data_, stream_);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the device is lost, as its next use reports
  }
}

std::shared_ptr<void> share_device_memory(const Device& device, const std::shared_ptr<Allocator>& allocator,
                                          std::size_t bytes, Stream stream) {
  // A graph would own the memory: it is not valid until the graph runs, and must be freed between runs.
  if (!allocator && bytes > 0 && device.impl().is_capturing(stream))
    fail(
        "cannot allocate a tensor on a stream that is being captured in a CUDA graph; give the outputs or an "
        "allocator");
  struct Owner {
    Device device;
    std::shared_ptr<Allocator> allocator;
    std::optional<DeviceMemory> memory;
  };
  const auto owner = std::shared_ptr<Owner>(new Owner{device, allocator});  // NOLINT(modernize-make-shared)
  return {owner, owner->memory.emplace(owner->device, allocator.get(), bytes, stream).data()};
}

}  // namespace meshfuse
