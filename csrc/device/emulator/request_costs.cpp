#include "device/emulator/request_costs.h"

#include <algorithm>
#include <array>

#include "support/target.h"

namespace meshfuse::emulator {
namespace {

constexpr int kSectorBytes = 32;
constexpr int kBanks = 32;
constexpr int kBankBytes = 4;

bool is_contiguous(std::span<const Streak> request, int bytes) {
  return request.size() == 1 && request[0].stride == bytes;
}

}  // namespace

void count_sectors(std::span<const Streak> request, int bytes, KernelCounts& counts) {
  if (is_contiguous(request, bytes)) {
    const std::int64_t used = std::int64_t{request[0].count()} * bytes;
    const auto reach = static_cast<std::int64_t>(request[0].first % kSectorBytes) + used;
    counts.used_bytes += used;
    counts.sector_bytes += (reach + kSectorBytes - 1) / kSectorBytes * kSectorBytes;
    return;
  }
  std::array<std::uint64_t, kWarpSize> addresses;
  auto* end = addresses.data();
  for (const Streak& streak : request) {
    for (int lane = streak.first_lane; lane < streak.end_lane; ++lane) *end++ = streak.at(lane);
  }
  if (!std::is_sorted(addresses.data(), end)) std::sort(addresses.data(), end);
  // Accesses are aligned to their common width, so two are either the same or disjoint.
  std::uint64_t last = 0;  // no memory is in this sector
  for (const std::uint64_t address : std::span(addresses.data(), end)) {
    counts.used_bytes += address != last ? bytes : 0;
    counts.sector_bytes += address / kSectorBytes != last / kSectorBytes ? kSectorBytes : 0;
    last = address;
  }
}

// One pass serves 128 bytes, so 8-byte accesses go by half warps and 16-byte ones by quarters. Within a
// pass, lanes conflict when they want different words of one bank.
void count_bank_conflicts(std::span<const Streak> request, int bytes, KernelCounts& counts) {
  if (is_contiguous(request, bytes)) return;
  const int word_bytes = std::max(bytes, kBankBytes);
  const int lanes_per_pass = kBanks * kBankBytes / word_bytes;
  std::array<std::array<std::uint32_t, kWarpSize>, kBanks> words;
  std::array<std::uint8_t, kBanks> depth{};
  int pass = 0, deepest = 1;
  for (const Streak& streak : request) {
    for (int lane = streak.first_lane; lane < streak.end_lane; ++lane) {
      if (lane / lanes_per_pass != pass) {
        pass = lane / lanes_per_pass;
        depth = {};
        deepest = 1;
      }
      const auto word = static_cast<std::uint32_t>(streak.at(lane)) / word_bytes;
      const auto bank = word % lanes_per_pass;
      auto* end = words[bank].data() + depth[bank];
      if (std::find(words[bank].data(), end, word) != end) continue;
      *end = word;
      if (++depth[bank] <= deepest) continue;
      ++deepest;
      ++counts.bank_conflicts;
    }
  }
}

}  // namespace meshfuse::emulator
