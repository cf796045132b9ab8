#include "text/suggestion.h"

#include <algorithm>
#include <cctype>
#include <vector>

namespace meshfuse::text {
namespace {

constexpr size_t kLongestNameToMatch = 64;

/// Insertions, deletions, replacements and swaps of neighbours, ignoring case.
size_t edit_distance(std::string_view a, std::string_view b) {
  const auto same = [&](size_t i, size_t j) {
    return std::tolower(static_cast<unsigned char>(a[i - 1])) ==
           std::tolower(static_cast<unsigned char>(b[j - 1]));
  };
  std::vector<size_t> table((a.size() + 1) * (b.size() + 1));
  const auto cost = [&](size_t i, size_t j) -> size_t& { return table[(i * (b.size() + 1)) + j]; };
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      cost(i, j) = i + j;
      if (i == 0 || j == 0) continue;
      cost(i, j) =
          std::min({cost(i - 1, j) + 1, cost(i, j - 1) + 1, cost(i - 1, j - 1) + (same(i, j) ? 0 : 1)});
      if (i > 1 && j > 1 && same(i, j - 1) && same(i - 1, j))
        cost(i, j) = std::min(cost(i, j), cost(i - 2, j - 2) + 1);
    }
  }
  return cost(a.size(), b.size());
}

}  // namespace

std::string suggestion(std::string_view unknown, std::span<const std::string_view> candidates) {
  if (unknown.size() > kLongestNameToMatch) return {};
  std::string_view best;
  size_t to_beat = std::min<size_t>(unknown.size() / 3, 3) + 1;
  for (const std::string_view candidate : candidates) {
    if (candidate.size() >= unknown.size() + to_beat) continue;
    if (const size_t distance = edit_distance(unknown, candidate); distance < to_beat) {
      best = candidate;
      to_beat = distance;
    }
  }
  return best.empty() ? "" : "; did you mean '" + std::string(best) + "'?";
}

}  // namespace meshfuse::text
