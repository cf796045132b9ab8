#include "runtime/agreed_sizes.h"

#include <array>
#include <string_view>

namespace meshfuse {
namespace {

constexpr std::size_t kMostExactSizes = 4096;
constexpr std::size_t kFilterBits = std::size_t{1} << 21;

std::array<std::size_t, 4> filter_bits_of(AgreedSizes::Sizes sizes) {
  const std::uint64_t hash =
      std::hash<std::string_view>()({reinterpret_cast<const char*>(sizes.data()), sizes.size_bytes()});
  const std::uint64_t stride = hash >> 32 | 1;
  std::array<std::size_t, 4> bits{};
  for (std::size_t i = 0; i < bits.size(); ++i) bits[i] = (hash + i * stride) % kFilterBits;
  return bits;
}

}  // namespace

bool AgreedSizes::contains(Sizes sizes) const {
  const auto is_set = [&](std::size_t bit) { return filter_[bit]; };
  return first_.contains(sizes) || (!filter_.empty() && std::ranges::all_of(filter_bits_of(sizes), is_set));
}

void AgreedSizes::add(Sizes sizes) {
  if (first_.size() < kMostExactSizes) {
    first_.emplace(sizes.begin(), sizes.end());
    return;
  }
  filter_.resize(kFilterBits);
  for (const std::size_t bit : filter_bits_of(sizes)) filter_[bit] = true;
}

}  // namespace meshfuse
