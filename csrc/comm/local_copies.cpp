#include "comm/local_copies.h"

#include <algorithm>

#include "support/check.h"

namespace meshfuse {

void copy_locally(const Device& device, void* target, const void* source, std::size_t bytes, Stream stream) {
  if (target != source) device.copy(target, source, bytes, stream);
}

bool deliver_to_self(const Device& device, int rank, std::span<const Message> sends,
                     std::span<const Message> receives, Stream stream) {
  const auto is_own = [&](const Message& message) { return message.bytes > 0 && message.peer == rank; };
  auto receive = receives.begin();
  for (const Message& send : sends) {
    if (!is_own(send)) continue;
    receive = std::find_if(receive, receives.end(), is_own);
    MESHFUSE_ASSERT(receive != receives.end() && receive->bytes == send.bytes);
    copy_locally(device, receive->data, send.data, send.bytes, stream);
    ++receive;
  }
  MESHFUSE_ASSERT(std::none_of(receive, receives.end(), is_own));
  const auto is_remote = [&](const Message& message) { return message.bytes > 0 && message.peer != rank; };
  return std::ranges::any_of(sends, is_remote) || std::ranges::any_of(receives, is_remote);
}

}  // namespace meshfuse
