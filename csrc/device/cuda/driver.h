#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "device/cuda/shared_library.h"

namespace meshfuse::cuda {

[[noreturn]] void refuse(CUresult result, const char* call);

inline CUstream as_stream(void* stream) { return static_cast<CUstream>(stream); }
inline CUdeviceptr as_address(const void* memory) { return reinterpret_cast<CUdeviceptr>(memory); }

/// A function of the driver. Calling it throws on failure.
template <typename Pointer>
struct Function {
  const char* name;
  Pointer unchecked;

  template <typename... Args>
  void operator()(Args... args) const {
    if (const CUresult result = unchecked(args...); result != CUDA_SUCCESS) refuse(result, name);
  }
};

/// The driver API. Each function is asked for at the version of the signature that we call, since a
/// name's newest version may take other arguments.
class Driver {
  SharedLibrary library_;
  void* find(const char* name, int version) const;

 public:
  /// Loads it on first use.
  static const Driver& get();

// NOLINTBEGIN(bugprone-macro-parentheses): `name` is being declared
#define MESHFUSE_DRIVER_FUNCTION(name, version)                                        \
  Function<PFN_cu##name##_v##version> name {                                           \
    "cu" #name, reinterpret_cast<PFN_cu##name##_v##version>(find("cu" #name, version)) \
  }
  // NOLINTEND(bugprone-macro-parentheses)
  MESHFUSE_DRIVER_FUNCTION(Init, 2000);
  MESHFUSE_DRIVER_FUNCTION(DriverGetVersion, 2020);
  MESHFUSE_DRIVER_FUNCTION(GetErrorName, 6000);
  MESHFUSE_DRIVER_FUNCTION(GetErrorString, 6000);
  MESHFUSE_DRIVER_FUNCTION(DeviceGetCount, 2000);
  MESHFUSE_DRIVER_FUNCTION(DeviceGet, 2000);
  MESHFUSE_DRIVER_FUNCTION(DeviceGetName, 2000);
  MESHFUSE_DRIVER_FUNCTION(DeviceGetUuid, 11040);
  MESHFUSE_DRIVER_FUNCTION(DeviceGetAttribute, 2000);
  MESHFUSE_DRIVER_FUNCTION(DeviceCanAccessPeer, 4000);
  MESHFUSE_DRIVER_FUNCTION(DevicePrimaryCtxRetain, 7000);
  MESHFUSE_DRIVER_FUNCTION(CtxGetCurrent, 4000);
  MESHFUSE_DRIVER_FUNCTION(CtxGetDevice, 2000);
  MESHFUSE_DRIVER_FUNCTION(CtxPushCurrent, 4000);
  MESHFUSE_DRIVER_FUNCTION(CtxPopCurrent, 4000);
  MESHFUSE_DRIVER_FUNCTION(CtxSynchronize, 2000);
  MESHFUSE_DRIVER_FUNCTION(CtxEnablePeerAccess, 4000);
  MESHFUSE_DRIVER_FUNCTION(ThreadExchangeStreamCaptureMode, 10010);
  MESHFUSE_DRIVER_FUNCTION(MemPoolCreate, 11020);
  MESHFUSE_DRIVER_FUNCTION(MemPoolSetAttribute, 11020);
  MESHFUSE_DRIVER_FUNCTION(MemPoolSetAccess, 11020);
  MESHFUSE_DRIVER_FUNCTION(MemPoolTrimTo, 11020);
  MESHFUSE_DRIVER_FUNCTION(MemAllocFromPoolAsync, 11020);
  MESHFUSE_DRIVER_FUNCTION(MemFreeAsync, 11020);
  MESHFUSE_DRIVER_FUNCTION(MemHostAlloc, 2020);
  MESHFUSE_DRIVER_FUNCTION(MemAlloc, 3020);
  MESHFUSE_DRIVER_FUNCTION(IpcGetMemHandle, 4010);
  MESHFUSE_DRIVER_FUNCTION(IpcOpenMemHandle, 11000);
  MESHFUSE_DRIVER_FUNCTION(IpcCloseMemHandle, 4010);
  MESHFUSE_DRIVER_FUNCTION(MemcpyHtoDAsync, 3020);
  MESHFUSE_DRIVER_FUNCTION(MemcpyDtoHAsync, 3020);
  MESHFUSE_DRIVER_FUNCTION(MemcpyDtoDAsync, 3020);
  MESHFUSE_DRIVER_FUNCTION(MemsetD8Async, 3020);
  MESHFUSE_DRIVER_FUNCTION(CtxGetStreamPriorityRange, 5050);
  MESHFUSE_DRIVER_FUNCTION(StreamCreateWithPriority, 5050);
  MESHFUSE_DRIVER_FUNCTION(StreamDestroy, 4000);
  MESHFUSE_DRIVER_FUNCTION(StreamSynchronize, 2000);
  MESHFUSE_DRIVER_FUNCTION(StreamIsCapturing, 10000);
  MESHFUSE_DRIVER_FUNCTION(StreamGetCaptureInfo, 10010);
  MESHFUSE_DRIVER_FUNCTION(StreamWaitEvent, 3020);
  MESHFUSE_DRIVER_FUNCTION(EventCreate, 2000);
  MESHFUSE_DRIVER_FUNCTION(EventDestroy, 4000);
  MESHFUSE_DRIVER_FUNCTION(EventRecord, 2000);
  MESHFUSE_DRIVER_FUNCTION(EventRecordWithFlags, 11010);
  MESHFUSE_DRIVER_FUNCTION(EventQuery, 2000);
  MESHFUSE_DRIVER_FUNCTION(EventSynchronize, 2000);
  MESHFUSE_DRIVER_FUNCTION(EventElapsedTime, 2000);
  MESHFUSE_DRIVER_FUNCTION(ModuleLoadData, 2000);
  MESHFUSE_DRIVER_FUNCTION(ModuleUnload, 2000);
  MESHFUSE_DRIVER_FUNCTION(ModuleGetFunction, 2000);
  MESHFUSE_DRIVER_FUNCTION(FuncSetAttribute, 9000);
  MESHFUSE_DRIVER_FUNCTION(LaunchKernel, 4000);
#undef MESHFUSE_DRIVER_FUNCTION

 private:
  Driver();
};

/// A GPU's primary context, which the CUDA runtime and so the caller's framework also use. It is
/// retained for the life of the process.
struct Context {
  explicit Context(int ordinal);

  /// For destructors: calls `function` in this context, and ignores errors, as there are at exit.
  template <typename Pointer, typename Handle>
  void destroy(const Function<Pointer>& function, Handle doomed) const noexcept {
    if (driver.CtxPushCurrent.unchecked(handle) != CUDA_SUCCESS) return;
    function.unchecked(doomed);
    CUcontext popped = nullptr;
    driver.CtxPopCurrent.unchecked(&popped);
  }

  const Driver& driver;
  CUdevice device = 0;
  CUcontext handle = nullptr;
};

/// Makes a context current, and puts back the caller's afterwards.
class ContextScope {
 public:
  explicit ContextScope(const Context& context) : driver_(context.driver) {
    CUcontext current = nullptr;
    driver_.CtxGetCurrent(&current);
    pushed_ = current != context.handle;
    if (pushed_) driver_.CtxPushCurrent(context.handle);
  }
  ~ContextScope() {
    CUcontext popped = nullptr;
    if (pushed_) driver_.CtxPopCurrent.unchecked(&popped);
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  const Driver& driver_;
  bool pushed_ = false;
};

/// For calls that have nothing to do with a graph being captured, which would otherwise break the
/// capture, even one on another thread.
class BesideCapture {
 public:
  explicit BesideCapture(const Driver& driver) : driver_(driver) {
    driver_.ThreadExchangeStreamCaptureMode.unchecked(&mode_);
  }
  ~BesideCapture() { driver_.ThreadExchangeStreamCaptureMode.unchecked(&mode_); }
  BesideCapture(const BesideCapture&) = delete;
  BesideCapture& operator=(const BesideCapture&) = delete;

 private:
  const Driver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace meshfuse::cuda
