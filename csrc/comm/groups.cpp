#include "comm/groups.h"

#include <algorithm>

#include "support/check.h"

namespace meshfuse {

RankGroup RankGroup::of(const Partition& partition, int rank, int world_size) {
  RankGroup own;
  std::vector<bool> seen(world_size);
  for (const std::vector<int>& members : partition) {
    for (int position = 0; const int member : members) {
      if (member < 0 || member >= world_size) {
        fail("the program uses rank {}, but the communicator has {} ranks", member, world_size);
      }
      MESHFUSE_ASSERT(!seen[member]);
      seen[member] = true;
      if (member == rank) own = {members, position};
      ++position;
    }
  }
  return own;
}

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
