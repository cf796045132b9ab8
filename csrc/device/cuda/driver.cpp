#include "device/cuda/driver.h"

#include <array>

#include "support/check.h"

namespace meshfuse::cuda {
namespace {

constexpr const char* kDriverAdvice = "Install NVIDIA's driver, version 525 or later";

const char* advice_for(CUresult result) {
  switch (result) {
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_LAUNCH_FAILED:
      return ". An earlier kernel faulted, and the process must restart; on the emulator, the same program "
             "names the access";
    case CUDA_ERROR_INVALID_IMAGE:
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
      return ". The driver may be older than NVRTC: update it, or use an NVRTC of its CUDA version";
    default: return "";
  }
}

}  // namespace

void refuse(CUresult result, const char* call) {
  const char* name = nullptr;
  const char* text = nullptr;
  Driver::get().GetErrorName.unchecked(result, &name);
  Driver::get().GetErrorString.unchecked(result, &text);
  fail("{} failed with {} ({}): {}{}", call, name != nullptr ? name : "an unknown error",
       static_cast<int>(result), text != nullptr ? text : "", advice_for(result));
}

Driver::Driver() : library_(std::array<std::string, 1>{"libcuda.so.1"}, kDriverAdvice) {}

void* Driver::find(const char* name, int version) const {
  const auto get_address =
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(library_.require("cuGetProcAddress_v2"));
  void* function = nullptr;  // which a missing one stays, with no error
  if (get_address(name, &function, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr) != CUDA_SUCCESS ||
      function == nullptr) {
    fail("{} has no {}. {}", library_.path(), name, kDriverAdvice);
  }
  return function;
}

const Driver& Driver::get() {
  static const Driver& driver = *new Driver;  // never destroyed: the caller's statics may hold a device
  return driver;
}

Context::Context(int ordinal) : driver(Driver::get()) {
  driver.DeviceGet(&device, ordinal);
  driver.DevicePrimaryCtxRetain(&handle, device);
}

}  // namespace meshfuse::cuda
