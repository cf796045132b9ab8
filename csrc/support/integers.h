#pragma once

#include <bit>
#include <cstdint>

// Rounding of counts and sizes, which are signed here and never negative.
namespace meshfuse {

constexpr bool is_power_of_two(std::int64_t n) { return std::has_single_bit(static_cast<std::uint64_t>(n)); }

/// The least that is at least `n`.
constexpr std::int64_t power_of_two_above(std::int64_t n) {
  return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(n)));
}

/// The greatest that is at most `n`; 0 for 0.
constexpr std::int64_t power_of_two_below(std::int64_t n) {
  return static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(n)));
}

/// How many parts it takes to cover the whole.
constexpr std::int64_t divided_up(std::int64_t whole, std::int64_t part) { return (whole + part - 1) / part; }

constexpr std::int64_t rounded_up(std::int64_t n, std::int64_t unit) { return divided_up(n, unit) * unit; }

}  // namespace meshfuse
