#include "comm/host_link.h"

#include <algorithm>
#include <cstdio>

#include "comm/local_copies.h"
#include "comm/side_channel.h"
#include "meshfuse/interrupt.h"
#include "support/check.h"

namespace meshfuse {
namespace {

/// MPI counts in `int`.
std::vector<HostMessage> in_pieces(std::span<const Message> messages, int own_rank, int world_size) {
  constexpr std::size_t kLargest = std::size_t{1} << 30;
  std::vector<HostMessage> pieces;
  for (const Message& message : messages) {
    MESHFUSE_ASSERT(message.peer >= 0 && message.peer < world_size);
    for (std::size_t done = 0; done < message.bytes && message.peer != own_rank; done += kLargest) {
      pieces.push_back(
          {message.peer, offset_by(message.data, done), std::min(kLargest, message.bytes - done)});
    }
  }
  return pieces;
}

}  // namespace

HostLink::HostLink(HostTransport transport, Seconds timeout)
    : transport_(std::move(transport)), timeout_(timeout) {
  if (rank() < 0 || rank() >= size()) fail("there is no rank {} in a world of {}", rank(), size());
  if (!transport_.transfer) fail("the transport has no `transfer` function");
}

void HostLink::transfer(std::span<const Message> sends, std::span<const Message> receives, Channel channel,
                        std::string_view step) {
  check();
  const std::vector<HostMessage> outgoing = in_pieces(sends, rank(), size());
  const std::vector<HostMessage> incoming = in_pieces(receives, rank(), size());
  if (outgoing.empty() && incoming.empty()) return;
  try {
    transport_.transfer({outgoing, incoming, static_cast<int>(channel), timeout_});
  } catch (const Interrupted&) {
    abort(fmt::format("{}: interrupted", step));  // some of the messages may have crossed
    throw;
  } catch (const std::exception& error) {
    const std::string reason = fmt::format("{}: {}", step, error.what());
    give_up(fmt::format("rank {}, {}", rank(), reason), reason);
    check();
  }
}

std::vector<std::string> HostLink::all_gather(std::string_view bytes, std::string_view what) {
  return gather_blobs(bytes, [&](std::string_view own) {
    std::string all(own.size() * size(), '\0');
    own.copy(all.data() + own.size() * rank(), own.size());
    std::vector<Message> sends, receives;
    for (int peer = 0; peer < size(); ++peer) {
      sends.push_back({peer, offset_by(own.data(), 0), own.size()});
      receives.push_back({peer, all.data() + own.size() * peer, own.size()});
    }
    transfer(sends, receives, Channel::Side, what);
    return all;
  });
}

std::optional<std::string> HostLink::hear_of_abort() const {
  constexpr int kLooks = 4;  // MPI's first look may only fetch a message, which a later one then finds
  try {
    for (int look = 0; look < kLooks; ++look)
      transport_.transfer({.tag = static_cast<int>(Channel::Side), .timeout = timeout_});
  } catch (const Interrupted&) {
    throw;
  } catch (const std::exception& error) {  // a callback may throw any kind
    return error.what();
  }
  return std::nullopt;
}

void HostLink::abort(std::string_view reason) noexcept {
  give_up(fmt::format("rank {} has aborted its communicator: {}", rank(), reason), reason);
}

void HostLink::give_up(std::string message, std::string_view reason_for_peers) noexcept {
  if (!failure_.set(std::move(message)) || !transport_.abort) return;
  try {
    transport_.abort(reason_for_peers);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "meshfuse: the other ranks must wait for their timeout: %s\n", error.what());
  }
}

}  // namespace meshfuse
