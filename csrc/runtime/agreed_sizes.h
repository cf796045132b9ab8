#pragma once

#include <algorithm>
#include <cstdint>
#include <set>
#include <span>
#include <vector>

namespace meshfuse {

/// The lists of sizes that the ranks have compared, in bounded memory.
///
/// It can never forget one: a rank that binds an old call again, alone, would then wait for a comparison that
/// the others do not make. So all but the first few thousand go into a Bloom filter, which errs only the
/// other way. It may take new sizes for agreed ones: one in a thousand after 100,000, and half after a
/// million. Ranks with equal sizes then all skip the comparison. Ranks whose sizes differ may end at the
/// timeout, and not with the difference named.
class AgreedSizes {
 public:
  using Sizes = std::span<const std::int64_t>;

  bool contains(Sizes sizes) const;
  void add(Sizes sizes);

 private:
  struct Less {
    using is_transparent = void;
    bool operator()(Sizes a, Sizes b) const { return std::ranges::lexicographical_compare(a, b); }
  };

  std::set<std::vector<std::int64_t>, Less> first_;
  std::vector<bool> filter_;  ///< empty until `first_` is full
};

}  // namespace meshfuse
