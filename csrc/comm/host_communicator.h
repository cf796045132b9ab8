#pragma once

#include <memory>
#include <vector>

#include "comm/host_link.h"

namespace meshfuse {

/// Collectives as point-to-point messages in host memory, each finished when its call returns. Data on
/// a GPU is copied through the host, which is for ranks that share one.
std::shared_ptr<CommunicatorImpl> make_host_communicator(std::shared_ptr<HostLink> link, Device device,
                                                         std::vector<int> nodes);

}  // namespace meshfuse
