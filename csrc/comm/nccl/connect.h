#pragma once

#include <memory>

#include "comm/host_link.h"

namespace meshfuse::nccl {

/// Sets up NCCL through `link`, which stays on as the side channel.
Communicator connect_over(const std::shared_ptr<HostLink>& link, const Device& device, Seconds timeout);

}  // namespace meshfuse::nccl
