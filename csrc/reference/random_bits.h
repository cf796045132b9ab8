#pragma once

#include <array>
#include <cstdint>

namespace meshfuse::reference {

/// Philox4x32-10, with each 64-bit half of the counter and the key split low word first.
inline std::array<std::uint32_t, 4> philox(std::uint64_t block, std::uint64_t stream, std::uint64_t key) {
  const auto low = [](std::uint64_t value) { return static_cast<std::uint32_t>(value); };
  const auto high = [](std::uint64_t value) { return static_cast<std::uint32_t>(value >> 32); };
  std::array words{low(block), high(block), low(stream), high(stream)};
  for (std::uint32_t round = 0; round < 10; ++round) {
    const std::uint64_t first = words[0] * std::uint64_t{0xD2511F53};
    const std::uint64_t second = words[2] * std::uint64_t{0xCD9E8D57};
    words = {high(second) ^ words[1] ^ (low(key) + (round * 0x9E3779B9U)), low(second),
             high(first) ^ words[3] ^ (high(key) + (round * 0xBB67AE85U)), low(first)};
  }
  return words;
}

/// Cheaper bits for test data: element `position` of the SplitMix64 sequence that starts at `seed`.
inline std::uint64_t split_mix(std::uint64_t seed, std::uint64_t position) {
  std::uint64_t bits = seed + ((position + 1) * 0x9E3779B97F4A7C15);
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

}  // namespace meshfuse::reference
