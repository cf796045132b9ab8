#pragma once

#include <dlfcn.h>

#include <functional>

#include "device/cuda/driver.h"
#include "meshfuse/device.h"

namespace meshfuse::testing {

/// A CUDA graph of what `work` puts on `stream`, on a real driver or the stand-in. The capture is global,
/// so a forbidden call on any thread breaks it.
class CapturedGraph {
 public:
  CapturedGraph(const Device& device, Stream stream, const std::function<void()>& work)
      : context_(device.ordinal()), stream_(static_cast<CUstream>(stream)) {
    const cuda::ContextScope scope(context_);
    CUgraph graph = nullptr;
    find<PFN_cuStreamBeginCapture_v10010>("cuStreamBeginCapture", 10010)(stream_,
                                                                         CU_STREAM_CAPTURE_MODE_GLOBAL);
    work();
    find<PFN_cuStreamEndCapture_v10000>("cuStreamEndCapture", 10000)(stream_, &graph);
    find<PFN_cuGraphInstantiateWithFlags_v11040>("cuGraphInstantiateWithFlags", 11040)(&executable_, graph,
                                                                                       0);
    find<PFN_cuGraphDestroy_v10000>("cuGraphDestroy", 10000)(graph);
  }
  ~CapturedGraph() {
    find<PFN_cuGraphExecDestroy_v10000>("cuGraphExecDestroy", 10000).unchecked(executable_);
  }
  CapturedGraph(const CapturedGraph&) = delete;
  CapturedGraph& operator=(const CapturedGraph&) = delete;

  void replay() const {
    const cuda::ContextScope scope(context_);
    find<PFN_cuGraphLaunch_v10000>("cuGraphLaunch", 10000)(executable_, stream_);
  }

 private:
  template <typename Pointer>
  static cuda::Function<Pointer> find(const char* name, int version) {
    void* get_address = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuGetProcAddress_v2");
    void* function = nullptr;
    reinterpret_cast<PFN_cuGetProcAddress_v12000>(get_address)(name, &function, version, 0, nullptr);
    return {name, reinterpret_cast<Pointer>(function)};
  }

  cuda::Context context_;
  CUstream stream_;
  CUgraphExec executable_ = nullptr;
};

}  // namespace meshfuse::testing
