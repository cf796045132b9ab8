// Takes the place of this folder's other files in a build without NCCL's header.
#include "comm/nccl/connect.h"
#include "support/check.h"

namespace meshfuse::nccl {
namespace {

[[noreturn]] void refuse_without_nccl() {
  fail(
      "this build of meshfuse has no NCCL, which GPUs in different processes need. Install the CUDA Toolkit "
      "and NCCL 2.20 or later (apt install libnccl-dev), and build again with -DMESHFUSE_WITH_NCCL=ON");
}

}  // namespace

Communicator connect_over(const std::shared_ptr<HostLink>& /*link*/, const Device& /*device*/,
                          Seconds /*timeout*/) {
  refuse_without_nccl();
}
Communicator connect(int /*rank*/, int /*size*/,
                     const std::function<void(std::span<std::byte>)>& /*broadcast*/,
                     const ConnectOptions& /*options*/) {
  refuse_without_nccl();
}
Communicator adopt(Comm /*world*/, const ConnectOptions& /*options*/) { refuse_without_nccl(); }
Communicator adopt_axes(std::span<const Comm> /*axes*/, const ConnectOptions& /*options*/) {
  refuse_without_nccl();
}

}  // namespace meshfuse::nccl
