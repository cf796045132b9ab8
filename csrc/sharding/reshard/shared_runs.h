#pragma once

#include <vector>

#include "sharding/reshard/transfer.h"
#include "sharding/reshard/transfer_end.h"

namespace meshfuse::sharding {

/// The elements that a device's piece of `source` and a device's piece of `target` have in common,
/// as runs of bytes that are contiguous in both. Wire layouts make that one run, or none.
std::vector<SelfCopy> shared_runs(const TransferEnd& source, const Coordinate& sender,
                                  const TransferEnd& target, const Coordinate& receiver,
                                  int64_t element_size);

}  // namespace meshfuse::sharding
