// The stand-in for the CUDA runtime: the few calls that go with cuDNN.
#include <cstring>

#include "stand_ins/gpu.h"

#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

const char* cudaGetErrorString(cudaError_t /*error*/) { return "an error of the stand-in"; }

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* pCaptureStatus) {
  void* of_the_driver = nullptr;
  cuGetProcAddress("cuStreamIsCapturing", &of_the_driver, 10000, 0, nullptr);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult asked = reinterpret_cast<decltype(&cuStreamIsCapturing)>(of_the_driver)(stream, &status);
  *pCaptureStatus = static_cast<cudaStreamCaptureStatus>(status);
  return asked == CUDA_SUCCESS ? cudaSuccess : cudaErrorUnknown;
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  if (stand_in::current_gpu() < 0)
    return stand_in::broken("a memset without a context", cudaErrorInvalidValue);
  const CUresult queued = stand_in::enqueue(stand_in::current_gpu(), stream, [=] {
    std::memset(stand_in::view_to_write(devPtr, count), value, count);
  });
  return queued == CUDA_SUCCESS ? cudaSuccess : cudaErrorUnknown;
}
