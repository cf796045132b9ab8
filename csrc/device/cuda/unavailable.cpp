// Takes the place of this folder's other files in a build without the CUDA Toolkit.
#include "device/cuda/cuda_device.h"
#include "device/cuda/nvrtc.h"
#include "support/check.h"

namespace meshfuse {
namespace embedded {
std::string_view cuda_intrinsics();
}
namespace {

[[noreturn]] void refuse_without_cuda() {
  fail(
      "this build of meshfuse has only the emulator. Install the CUDA Toolkit 12 or 13, and build again with "
      "-DMESHFUSE_WITH_CUDA=ON");
}

}  // namespace

int cuda_device_count() { return 0; }
std::shared_ptr<DeviceImpl> open_cuda_device(int /*ordinal*/) { refuse_without_cuda(); }
void share_memory_in_process(DeviceImpl& /*gpu*/) { refuse_without_cuda(); }

NvrtcOutput compile_with_nvrtc(std::string_view /*text*/, const Target& /*target*/) { refuse_without_cuda(); }
Target fit_to_nvrtc(Target target) { return target; }
bool nvrtc_available() { return false; }
std::string_view cuda_intrinsics() { return embedded::cuda_intrinsics(); }

}  // namespace meshfuse
