#pragma once

#include <cudaTypedefs.h>

#include <map>
#include <string_view>

#include "device/emulator/pages.h"
#include "device/emulator/peer_port.h"
#include "device/kernel.h"
#include "stand_ins/gpu.h"

// What the files of the stand-in driver share.
namespace stand_in {

/// Why the calling thread cannot use the GPU now: it has no context, or a kernel has faulted.
CUresult obstacle();
int gpu_of(CUcontext context);
bool is_capturing(CUstream stream);
CUresult wait_for(CUstream stream);
/// Whether this thread has waited for the stream, and given no stream any work since.
bool has_just_waited_for(CUstream stream);
void fault(CUresult result);

/// Of the work that this thread is running for a stream.
meshfuse::Footprint& footprint_of_work();
/// For such work: it frees this memory, as the host sees it, which no other stream may still be using.
void note_free(const std::byte* memory, std::size_t bytes);
/// For such work: what follows it on its stream comes after all that preceded the flag's latest release.
void note_acquire(const void* flag);
void note_release(const void* flag);

/// Makes device memory of the pages, and gives its address.
CUdeviceptr add_allocation(meshfuse::emulator::Pages pages);
void remove_allocation(CUdeviceptr address);
/// Whether it lies in memory from cuMemAlloc or an IPC handle.
bool is_shared_memory(CUdeviceptr address);
/// Throws unless it is such memory, and kernels on `gpu` can reach it.
void require_access(int gpu, const void* memory);
/// What the emulator takes in place of a kernel's `Peers` parameter.
std::unique_ptr<meshfuse::emulator::PeerPort> open_port(int gpu, const void* table);

/// Replaces a device pointer with the host's, and gives its allocation; nothing for any other pointer.
meshfuse::ParameterBounds translate(void*& pointer);

/// Far smaller than any GPU's L2, so that the emulator sweeps it quickly.
inline constexpr int kCacheBytes = 4096;
void note_launch(std::span<void* const> arguments);
void note_timed_event();
void note_wait();

/// Functions by name and by the version of their signature.
using Exports = std::map<std::pair<std::string_view, int>, void*>;
Exports stream_exports();
Exports graph_exports();
Exports memory_exports();
Exports peer_memory_exports();
Exports module_exports();

}  // namespace stand_in

/// The cast holds the function to the real header's signature.
#define STAND_IN_EXPORT(name, version, ...) \
  {{#name, version}, reinterpret_cast<void*>(static_cast<PFN_##name##_v##version>(__VA_ARGS__))}
#define STAND_IN_TRY(call) \
  if (const CUresult result = (call); result != CUDA_SUCCESS) return result
