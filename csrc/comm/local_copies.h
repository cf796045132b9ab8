#pragma once

#include <span>

#include "comm/communicator.h"

// The parts of a communication that stay on one rank.
namespace meshfuse {

/// Copies within the device, unless the data is already in place.
void copy_locally(const Device& device, void* target, const void* source, std::size_t bytes, Stream stream);

/// Does the part of an exchange in which `rank` sends to itself. Returns whether anything else is left.
bool deliver_to_self(const Device& device, int rank, std::span<const Message> sends,
                     std::span<const Message> receives, Stream stream);

inline std::byte* offset_by(const void* base, std::size_t bytes) {
  return static_cast<std::byte*>(const_cast<void*>(base)) + bytes;
}

}  // namespace meshfuse
