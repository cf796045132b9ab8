#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "meshfuse/communicator.h"

// What ranks tell one another apart from tensors.
namespace meshfuse {

/// Takes equally many bytes from every rank, and returns them all in rank order.
using GatherEqual = std::function<std::string(std::string_view bytes)>;

/// The same for bytes of any lengths.
std::vector<std::string> gather_blobs(std::string_view bytes, const GatherEqual& gather_equal);

/// What a rank says of itself on connecting.
std::string greeting(const Device& device);
/// Each rank's node, from its greeting. Refuses a mix of GPUs and emulators.
std::vector<int> nodes_of(std::span<const std::string> greetings);

}  // namespace meshfuse
