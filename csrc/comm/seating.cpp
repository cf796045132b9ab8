#include "comm/seating.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <sstream>

#include "device/device.h"
#include "support/check.h"
#include "support/peer_layout.h"

// A greeting has two lines: 'G' or 'E' and the host's name; then the process, the device's multiprocessors
// and its identity.
namespace meshfuse {
namespace {

struct Seat {
  int process = 0, multiprocessors = 0;
  std::string gpu;  ///< empty on the emulator
};

Seat seat_in(const std::string& greeting) {
  Seat seat;
  std::istringstream(greeting.substr(greeting.find('\n'))) >> seat.process >> seat.multiprocessors >>
      seat.gpu;
  return seat;
}

// Any block may need a whole multiprocessor. An H100 has 132: a rank alone gets 64 blocks, each of two ranks
// over NCCL 32, and each of eight threads 16.
int resident_blocks(int multiprocessors, int ranks, bool library_has_kernels) {
  constexpr int kLeftForOtherWork = 4, kBlocksOfNccl = 32;
  const int share = std::max(multiprocessors - kLeftForOtherWork, 0) / ranks;
  return share - (library_has_kernels ? std::min(kBlocksOfNccl, share / 2) : 0);
}

}  // namespace

int peer_blocks_on_own_gpus(int multiprocessors) {
  return std::min(peer::kMaxBlocks, resident_blocks(multiprocessors, 1, /*library_has_kernels=*/true));
}

std::string greeting(const Device& device) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format("{}{}\n{} {} {}", device.kind() == DeviceKind::Cuda ? 'G' : 'E', host.data(), getpid(),
                     device.impl().target().multiprocessors, device.impl().gpu_identity());
}

std::vector<int> nodes_of(std::span<const std::string> greetings) {
  const auto device_in = [](std::string_view text) {
    return text.starts_with('G') ? "a GPU" : "the emulator";
  };
  std::map<std::string_view, int> numbers;
  std::vector<int> nodes;
  for (const std::string_view text : greetings) {
    if (text[0] != greetings[0][0]) {
      fail("rank 0 runs on {}, but rank {} on {}", device_in(greetings[0]), nodes.size(), device_in(text));
    }
    const std::string_view host = text.substr(0, text.find('\n'));
    nodes.push_back(numbers.emplace(host, static_cast<int>(numbers.size())).first->second);
  }
  return nodes;
}

Seating seating_of(std::span<const std::string> greetings, bool library_has_kernels) {
  Seating seating{nodes_of(greetings), peer::kMaxBlocks};
  std::vector<Seat> seats(greetings.size());
  std::ranges::transform(greetings, seats.begin(), seat_in);
  std::map<std::string_view, int> ranks_on;
  std::set<std::pair<std::string_view, int>> contexts;
  for (const Seat& seat : seats) {
    if (seat.gpu.empty()) continue;
    ++ranks_on[seat.gpu];
    if (!contexts.emplace(seat.gpu, seat.process).second) seating.threads_share_a_gpu = true;
  }
  for (const Seat& seat : seats) {
    // An emulated rank stands for one that has a GPU to itself.
    const int blocks = seat.gpu.empty()
                           ? peer_blocks_on_own_gpus(seat.multiprocessors)
                           : resident_blocks(seat.multiprocessors, ranks_on[seat.gpu], library_has_kernels);
    seating.peer_blocks = std::min(seating.peer_blocks, blocks);
  }
  return seating;
}

}  // namespace meshfuse
