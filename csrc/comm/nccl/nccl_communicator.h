#pragma once

#include <memory>
#include <span>

#include "comm/host_link.h"
#include "comm/nccl/session.h"

namespace meshfuse::nccl {

/// `root` spans all ranks. It and `axes` are members of `session`; `axes` may be empty. Without a `link`,
/// NCCL itself is the side channel.
Communicator make_communicator(std::unique_ptr<Session> session, ncclComm_t root,
                               std::span<const ncclComm_t> axes, std::shared_ptr<HostLink> link);

/// Where this rank is in one NCCL communicator.
struct Place {
  int rank = 0, size = 0, gpu = 0;
  static Place in(ncclComm_t comm);
};

}  // namespace meshfuse::nccl
