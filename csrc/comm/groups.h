#pragma once

#include <span>
#include <vector>

#include "comm/communicator.h"

namespace meshfuse {

/// One rank's part in a Partition.
struct RankGroup {
  std::vector<int> members;  ///< empty on an idle rank
  int position = 0;          ///< of this rank among them

  static RankGroup of(const Partition& partition, int rank, int world_size);
  int size() const { return static_cast<int>(members.size()); }
};

/// Copies within the device, unless the data is already in place.
void copy_locally(const Device& device, void* target, const void* source, std::size_t bytes, Stream stream);

/// Does the part of an exchange in which `rank` sends to itself. Returns whether anything else is left.
bool deliver_to_self(const Device& device, int rank, std::span<const Message> sends,
                     std::span<const Message> receives, Stream stream);

inline std::byte* offset_by(const void* base, std::size_t bytes) {
  return static_cast<std::byte*>(const_cast<void*>(base)) + bytes;
}

}  // namespace meshfuse
