// The stand-in for libcuda: memory.
#include <cstring>
#include <deque>
#include <mutex>
#include <set>
#include <span>
#include <stdexcept>
#include <vector>

#include "device/emulator/footprint.h"
#include "device/emulator/pages.h"
#include "stand_ins/driver_state.h"
#include "stand_ins/settings.h"

struct CUmemPoolHandle_st {
  std::set<int> open_to;  ///< the other GPUs that can reach it
};

namespace stand_in {
namespace {

/// Set in a device address, which makes the host fault on it.
constexpr CUdeviceptr kDeviceBit = CUdeviceptr{1} << 55;
constexpr size_t kDeviceBytes = size_t{80} << 30;

struct Memory {
  std::mutex mutex;
  std::map<CUdeviceptr, std::shared_ptr<const meshfuse::emulator::Pages>> allocations;
  std::set<CUdeviceptr> owned_by_graphs;  ///< and not yet freed in one
  std::deque<std::vector<std::byte>> pinned;
  std::map<int, CUmemPoolHandle_st> pools;  ///< one for each GPU
};
Memory& memory() {
  static Memory& all = *new Memory;
  return all;
}

const void* as_pointer(CUdeviceptr address) { return reinterpret_cast<const void*>(address); }

CUresult allocate_async(CUdeviceptr* address, size_t bytes, CUmemoryPool /*pool*/, CUstream stream) {
  STAND_IN_TRY(obstacle());
  ++stand_in_counts.allocations;
  if (bytes > kDeviceBytes) return CUDA_ERROR_OUT_OF_MEMORY;
  const auto pages = std::make_shared<meshfuse::emulator::Pages>(meshfuse::emulator::poisoned_pages(bytes));
  const CUdeviceptr start = *address = reinterpret_cast<CUdeviceptr>(pages->get()) | kDeviceBit;
  const auto map = [start, pages] {
    const std::scoped_lock lock(memory().mutex);
    if (!memory().allocations.emplace(start, pages).second)
      throw std::runtime_error("a graph runs again before its allocation is freed");
  };
  if (!is_capturing(stream)) {
    map();
    return CUDA_SUCCESS;
  }
  // The address is fixed now, but has memory only once the graph runs.
  STAND_IN_TRY(enqueue(current_gpu(), stream, map));
  const std::scoped_lock lock(memory().mutex);
  memory().owned_by_graphs.insert(start);
  return CUDA_SUCCESS;
}

CUresult free_async(CUdeviceptr address, CUstream stream) {
  STAND_IN_TRY(obstacle());
  if (is_capturing(stream)) {
    const std::scoped_lock lock(memory().mutex);
    if (memory().owned_by_graphs.erase(address) == 0)
      return broken("a graph can free only what a graph has allocated", CUDA_ERROR_INVALID_VALUE);
  }
  return enqueue(current_gpu(), stream, [address] {
    const std::scoped_lock lock(memory().mutex);
    const auto freed = memory().allocations.extract(address);
    if (freed.empty()) throw std::runtime_error("freeing what is not allocated");
    note_free(freed.mapped()->get(), freed.mapped()->get_deleter().bytes);
  });
}

CUresult copy_async(CUstream stream, std::function<void()> copy) {
  STAND_IN_TRY(obstacle());
  return enqueue(current_gpu(), stream, std::move(copy));
}

/// A real driver would wait for the stream itself, and might keep other threads out meanwhile.
CUresult copy_pageable(CUstream stream, std::function<void()> copy) {
  if (!has_just_waited_for(stream))
    return broken("a copy of pageable memory may be behind unfinished work", CUDA_ERROR_NOT_PERMITTED);
  return copy_async(stream, std::move(copy));
}

CUresult open_pool(CUmemoryPool pool, const CUmemAccessDesc* accesses, size_t count) {
  const std::scoped_lock lock(memory().mutex);
  for (const CUmemAccessDesc& access : std::span(accesses, count)) {
    if (access.location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
        access.flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
      return CUDA_ERROR_INVALID_VALUE;
    if (is_set("no_peer_access"))
      return broken("opening a pool to a GPU that is no peer", CUDA_ERROR_INVALID_DEVICE);
    pool->open_to.insert(access.location.id);
  }
  return CUDA_SUCCESS;
}

/// The host's copies to and from an arena are signals, which it makes beside other ranks' on purpose.
std::byte* view_for_host_copy(CUdeviceptr address, size_t bytes, std::byte* (*view)(const void*, size_t)) {
  return (is_shared_memory(address) ? host_view : view)(as_pointer(address), bytes);
}

}  // namespace

CUdeviceptr add_allocation(meshfuse::emulator::Pages pages) {
  const CUdeviceptr start = reinterpret_cast<CUdeviceptr>(pages.get()) | kDeviceBit;
  const std::scoped_lock lock(memory().mutex);
  memory().allocations.emplace(start, std::make_shared<meshfuse::emulator::Pages>(std::move(pages)));
  return start;
}

void remove_allocation(CUdeviceptr address) {
  const std::scoped_lock lock(memory().mutex);
  memory().allocations.erase(address);
}

meshfuse::ParameterBounds translate(void*& pointer) {
  const auto address = reinterpret_cast<CUdeviceptr>(pointer);
  const std::scoped_lock lock(memory().mutex);
  auto found = memory().allocations.upper_bound(address);
  if (found == memory().allocations.begin()) return {};
  const auto& [start, pages] = *--found;
  const auto offset = static_cast<std::int64_t>(address - start);
  const auto bytes = static_cast<std::int64_t>(pages->get_deleter().bytes);
  if (offset >= bytes) return {};
  pointer = pages->get() + offset;
  return {-offset, bytes - offset};
}

std::byte* host_view(const void* memory, size_t bytes) {
  void* pointer = const_cast<void*>(memory);
  if (static_cast<size_t>(translate(pointer).end) < bytes)
    throw std::runtime_error("an access outside device memory");
  return static_cast<std::byte*>(pointer);
}

std::byte* view_to_read(const void* memory, size_t bytes) {
  std::byte* view = host_view(memory, bytes);
  footprint_of_work().read(view, bytes);
  return view;
}

std::byte* view_to_write(const void* memory, size_t bytes) {
  std::byte* view = host_view(memory, bytes);
  footprint_of_work().write(view, bytes);
  return view;
}

void require_access_to_pool(int gpu, int owner) {
  const std::scoped_lock lock(memory().mutex);
  if (gpu != owner && !memory().pools[owner].open_to.contains(gpu))
    throw std::runtime_error("a kernel reaches another GPU's pool, which has not been opened to it");
}

Exports memory_exports() {
  return {
      STAND_IN_EXPORT(cuMemPoolCreate, 11020,
                      [](CUmemoryPool* pool, const CUmemPoolProps* properties) {
                        STAND_IN_TRY(forbid_during_capture("cuMemPoolCreate"));
                        const std::scoped_lock lock(memory().mutex);
                        *pool = &memory().pools[current_gpu()];
                        const bool valid = properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
                                           properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                                           properties->location.id == current_gpu();
                        return valid ? obstacle() : CUDA_ERROR_INVALID_VALUE;
                      }),
      STAND_IN_EXPORT(cuMemPoolSetAttribute, 11020,
                      [](CUmemoryPool, CUmemPool_attribute, void*) { return CUDA_SUCCESS; }),
      STAND_IN_EXPORT(cuMemPoolSetAccess, 11020, open_pool),
      STAND_IN_EXPORT(cuMemPoolTrimTo, 11020,
                      [](CUmemoryPool, size_t) { return forbid_during_capture("cuMemPoolTrimTo"); }),
      STAND_IN_EXPORT(cuMemAllocFromPoolAsync, 11020, allocate_async),
      STAND_IN_EXPORT(cuMemFreeAsync, 11020, free_async),
      STAND_IN_EXPORT(cuMemHostAlloc, 2020,
                      [](void** pointer, size_t bytes, unsigned /*flags*/) {
                        STAND_IN_TRY(forbid_during_capture("cuMemHostAlloc"));
                        ++stand_in_counts.allocations;
                        const std::scoped_lock lock(memory().mutex);
                        *pointer = memory().pinned.emplace_back(bytes, std::byte{0xff}).data();
                        return obstacle();
                      }),
      STAND_IN_EXPORT(cuMemcpyHtoDAsync, 3020,
                      [](CUdeviceptr target, const void* source, size_t bytes, CUstream stream) {
                        return copy_pageable(stream, [=] {
                          std::memcpy(view_for_host_copy(target, bytes, view_to_write), source, bytes);
                        });
                      }),
      STAND_IN_EXPORT(cuMemcpyDtoHAsync, 3020,
                      [](void* target, CUdeviceptr source, size_t bytes, CUstream stream) {
                        return copy_pageable(stream, [=] {
                          std::memcpy(target, view_for_host_copy(source, bytes, view_to_read), bytes);
                        });
                      }),
      STAND_IN_EXPORT(cuMemsetD8Async, 3020,
                      [](CUdeviceptr target, unsigned char byte, size_t bytes, CUstream stream) {
                        return copy_async(stream, [=] {
                          std::memset(view_to_write(as_pointer(target), bytes), byte, bytes);
                        });
                      }),
      STAND_IN_EXPORT(cuMemcpyDtoDAsync, 3020,
                      [](CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
                        if (target < source + bytes && source < target + bytes)
                          return broken("an overlapping copy", CUDA_ERROR_INVALID_VALUE);
                        return copy_async(stream, [=] {
                          std::memcpy(view_to_write(as_pointer(target), bytes),
                                      view_to_read(as_pointer(source), bytes), bytes);
                        });
                      }),
  };
}

}  // namespace stand_in
