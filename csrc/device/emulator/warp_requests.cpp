#include "device/emulator/warp_requests.h"

#include <algorithm>
#include <array>

#include "support/target.h"

namespace meshfuse::emulator {
namespace {

constexpr int kBanks = 32;
constexpr int kBankBytes = 4;

}  // namespace

std::uint32_t WarpRequests::slot_of(std::uint64_t occurrence) const {
  const auto mask = static_cast<std::uint32_t>(slots_.size() - 1);
  auto slot = static_cast<std::uint32_t>(occurrence * 0xff51afd7ed558ccdULL >> 32) & mask;
  while (slots_[slot] >= 0 && requests_[slots_[slot]].occurrence != occurrence) slot = (slot + 1) & mask;
  return slot;
}

std::uint32_t WarpRequests::find(std::uint64_t occurrence, Space space, int bytes, int lane) {
  if (2 * requests_.size() >= slots_.size()) {
    slots_.assign(4 * slots_.size(), -1);
    for (size_t i = 0; i < requests_.size(); ++i) {
      requests_[i].slot = slot_of(requests_[i].occurrence);
      slots_[requests_[i].slot] = static_cast<std::int32_t>(i);
    }
  }
  const std::uint32_t slot = slot_of(occurrence);
  if (slots_[slot] < 0 || (requests_[slots_[slot]].lanes >> lane & 1) != 0) {
    slots_[slot] = static_cast<std::int32_t>(requests_.size());
    requests_.push_back({occurrence, 0, -1, slot, static_cast<std::uint8_t>(bytes), space, {}});
  }
  return slots_[slot];
}

void WarpRequests::count_sectors(const Request& request, KernelCounts& counts) const {
  Tally tally = request.tally;
  if (!tally.ascending) {
    std::array<std::uint64_t, kWarpSize> addresses;
    auto* end = addresses.data();
    for (int i = request.last_access; i >= 0; i = accesses_[i].previous) *end++ = accesses_[i].address;
    std::sort(addresses.data(), end);
    tally = {};
    std::for_each(addresses.data(), end, [&](std::uint64_t address) { tally.add(address); });
  }
  counts.used_bytes += std::int64_t{tally.distinct} * request.bytes;
  counts.sector_bytes += std::int64_t{tally.sectors} * kSectorBytes;
}

// One pass serves 128 bytes, so 8-byte accesses go by half warps and 16-byte ones by quarters. Within a
// pass, lanes conflict when they want different words of one bank.
void WarpRequests::count_bank_conflicts(const Request& request, KernelCounts& counts) const {
  const int word_bytes = std::max<int>(request.bytes, kBankBytes);
  const int lanes_per_pass = kBanks * kBankBytes / word_bytes;
  for (int i = request.last_access; i >= 0;) {
    const int pass = accesses_[i].lane / lanes_per_pass;
    std::array<std::array<std::uint32_t, kWarpSize>, kBanks> words;
    std::array<std::uint8_t, kBanks> depth{};
    int deepest = 1;
    for (; i >= 0 && accesses_[i].lane / lanes_per_pass == pass; i = accesses_[i].previous) {
      const auto word = static_cast<std::uint32_t>(accesses_[i].address) / word_bytes;
      const auto bank = word % lanes_per_pass;
      auto* end = words[bank].data() + depth[bank];
      if (std::find(words[bank].data(), end, word) != end) continue;
      *end = word;
      deepest = std::max<int>(deepest, ++depth[bank]);
    }
    counts.bank_conflicts += deepest - 1;
  }
}

void WarpRequests::flush(KernelCounts& counts) {
  for (const Request& request : requests_) {
    if (request.space == Space::Global) {
      count_sectors(request, counts);
    } else {
      count_bank_conflicts(request, counts);
    }
    slots_[request.slot] = -1;
  }
  requests_.clear();
  accesses_.clear();
  next_ = 0;
}

}  // namespace meshfuse::emulator
