#include "device/cuda/memory_pool.h"

#include <fmt/core.h>

#include <limits>

namespace meshfuse::cuda {
namespace {

CUmemLocation location_of(CUdevice gpu) {
  CUmemLocation location{};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = gpu;
  return location;
}

}  // namespace

MemoryPool::MemoryPool(const Context& context) : context_(context) {
  const ContextScope scope(context_);
  const BesideCapture beside(context_.driver);
  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = location_of(context_.device);
  context_.driver.MemPoolCreate(&handle_, &properties);
  cuuint64_t keep = std::numeric_limits<cuuint64_t>::max();
  context_.driver.MemPoolSetAttribute(handle_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep);
}

void* MemoryPool::allocate(std::size_t bytes, CUstream stream) const {
  const ContextScope scope(context_);
  const BesideCapture beside(context_.driver);
  CUdeviceptr address = 0;
  const CUresult result = context_.driver.MemAllocFromPoolAsync.unchecked(&address, bytes, handle_, stream);
  if (result != CUDA_SUCCESS)
    refuse(result, fmt::format("allocating {} bytes on cuda:{}", bytes, context_.device).c_str());
  return reinterpret_cast<void*>(address);
}

void MemoryPool::trim() const noexcept {
  const BesideCapture beside(context_.driver);
  context_.driver.MemPoolTrimTo.unchecked(handle_, 0);
}

void MemoryPool::open_to(CUdevice gpu) const {
  int is_possible = 0;
  context_.driver.DeviceCanAccessPeer(&is_possible, gpu, context_.device);
  if (is_possible == 0) return;
  const ContextScope scope(context_);
  const BesideCapture beside(context_.driver);
  const CUmemAccessDesc access{location_of(gpu), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  context_.driver.MemPoolSetAccess(handle_, &access, std::size_t{1});
}

}  // namespace meshfuse::cuda
