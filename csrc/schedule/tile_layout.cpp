#include "schedule/tile_layout.h"

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <numeric>
#include <optional>
#include <set>

#include "support/integers.h"
#include "support/interrupt.h"
#include "support/target.h"

namespace meshfuse::schedule {
namespace {

constexpr int64_t kBytesOfBank = 4;
constexpr int64_t kBytesOfAllBanks = 128;
/// Of each walk. Conflicts mostly repeat from warp to warp, so only a layout that does well in these few is
/// tried in all.
constexpr int64_t kSampledWarps = 3;
/// A conflict takes a pass through the banks as an access does, but no wider access makes up for it.
constexpr double kCostOfConflict = 4;
constexpr double kGainOfWorthwhileRotation = 1.5;
/// How many of the best swizzles are also tried with each padding.
constexpr size_t kSwizzlesPadded = 3;

/// The passes beyond the least that one request of a warp takes. Lanes conflict when they want different
/// words of one bank, and wide accesses go by half or quarter warps.
int conflicts_in(std::span<const int64_t> byte_offsets, int64_t access_bytes) {
  const int64_t word_bytes = std::max(access_bytes, kBytesOfBank);
  const auto banks = static_cast<size_t>(kBytesOfAllBanks / word_bytes);
  int conflicts = 0;
  for (size_t first = 0; first < byte_offsets.size(); first += banks) {
    std::array<std::array<int64_t, kWarpSize>, kWarpSize> wanted;
    std::array<int, kWarpSize> depth{};
    int deepest = 1;
    for (const int64_t offset : byte_offsets.subspan(first, std::min(banks, byte_offsets.size() - first))) {
      const int64_t word = offset / word_bytes;
      const size_t bank = static_cast<size_t>(word) % banks;
      int64_t* const words = wanted[bank].data();
      int& count = depth[bank];
      if (std::find(words, words + count, word) != words + count) continue;
      words[count++] = word;
      deepest = std::max(deepest, count);
    }
    conflicts += deepest - 1;
  }
  return conflicts;
}

class LayoutSearch {
 public:
  LayoutSearch(const TileBox& box, std::span<const TileWalk> walks, int element_bytes)
      : box_(box), walks_(walks), element_bytes_(element_bytes), elements_(elements_in(box)) {}

  /// Each further freedom is tried only while conflicts are left.
  TileLayout run() && {
    std::vector<Pitched> dense;
    std::vector<std::vector<Swizzle>> promising;
    for (const TileWalk& walk : walks_) {
      consider(dense.emplace_back(pitched(walk.order())), {}, best_cost_.total());
      promising.push_back(with_another_rotation(dense.back(), unrotated()));
    }
    for (size_t i = 0; i < walks_.size() && best_cost_.conflicts > 0; ++i)
      try_padding(walks_[i].order(), promising[i]);
    for (size_t i = 0; i < walks_.size() && best_cost_.conflicts > 0; ++i)
      with_another_rotation(dense[i], promising[i]);
    // A rotation costs registers and several instructions an access, so it must end many conflicts.
    const bool rotation_pays = best_.conflicts * kGainOfWorthwhileRotation < best_unrotated_.conflicts;
    return std::move(rotation_pays ? best_ : best_unrotated_);
  }

 private:
  /// For each element of a thread.
  struct Cost {
    double accesses = 0, conflicts = 0;
    double total() const { return accesses + kCostOfConflict * conflicts; }
  };
  /// Where some warps find their elements: by walk, warp, and element in the walk's order.
  using Positions = std::vector<std::vector<std::vector<int64_t>>>;
  /// Dense in some order, but for padding.
  struct Pitched {
    std::vector<int64_t> strides;
    int64_t elements;
    std::vector<int64_t> widths;  ///< by walk, before any swizzle
    Positions sampled, all;       ///< `all` is filled when it is first needed
  };

  /// `padding` follows each run of `order[0]` to `order[last_in_run]`.
  Pitched pitched(std::span<const int> order, size_t last_in_run = 0, int64_t padding = 0) const {
    Pitched layout{.strides = std::vector<int64_t>(box_.size()), .elements = 1};
    for (size_t i = 0; i < order.size(); ++i) {
      layout.strides[order[i]] = layout.elements;
      layout.elements = layout.elements * box_[order[i]] + (i == last_in_run ? padding : 0);
    }
    for (const TileWalk& walk : walks_) {
      layout.widths.push_back(width_of(walk, layout.strides));
      layout.sampled.push_back(positions_of(walk, layout.strides, kSampledWarps));
    }
    return layout;
  }

  /// Of the element in a lane of a thread's vector number `part`. Nothing if that is past the end of a band.
  std::optional<int64_t> position_of(const TileWalk& walk, std::span<const int64_t> strides, int64_t part,
                                     int64_t thread, int64_t lane) const {
    int64_t position = 0;
    for (size_t b = 0; b < walk.bands.size(); ++b) {
      const int64_t threads = walk.bands[b].threads, parts = divided_up(walk.places_in(box_, b), threads);
      int64_t rest = part % parts * threads + thread % threads;
      if (b == 0) rest = rest * walk.lanes + lane;
      part /= parts;
      thread /= threads;
      for (const int dim : walk.bands[b].dims) {
        position += rest % box_[dim] * strides[dim];
        rest /= box_[dim];
      }
      if (rest != 0) return std::nullopt;
    }
    return position;
  }

  /// For up to `most` of the vectors that the block's warps move. An idle lane repeats the first thread's
  /// place, which conflicts with nothing new.
  std::vector<std::vector<int64_t>> positions_of(const TileWalk& walk, std::span<const int64_t> strides,
                                                 int64_t most) const {
    int64_t threads = 1, parts = 1;
    for (size_t b = 0; b < walk.bands.size(); ++b) {
      threads *= walk.bands[b].threads;
      parts *= divided_up(walk.places_in(box_, b), walk.bands[b].threads);
    }
    const int64_t warps = threads / kWarpSize, count = std::min(warps * parts, most);
    std::vector<std::vector<int64_t>> sampled;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t which = i * warps * parts / count, first = which % warps * kWarpSize;
      if (!position_of(walk, strides, which / warps, first, 0)) continue;
      std::vector<int64_t>& warp = sampled.emplace_back();
      for (int64_t element = 0; element < kWarpSize * walk.lanes; ++element) {
        const int64_t lane = element % walk.lanes;
        const auto position = position_of(walk, strides, which / warps, first + element / walk.lanes, lane);
        const int64_t idle = warp.empty() ? 0 : warp[element < walk.lanes ? 0 : lane];
        warp.push_back(position.value_or(idle));
      }
    }
    return sampled;
  }

  /// As the vectorization helper will find it.
  int64_t width_of(const TileWalk& walk, std::span<const int64_t> strides) const {
    int64_t width = std::gcd<int64_t>(walk.lanes, kMaxSharedVectorBytes / element_bytes_), run = 1;
    bool goes_on = true;
    for (const int dim : walk.order()) {
      goes_on = goes_on && strides[dim] == run;
      if (goes_on) {
        run *= box_[dim];
      } else {
        width = std::gcd(width, strides[dim]);
      }
    }
    return std::gcd(width, run);
  }

  /// Stops counting at `bound`.
  Cost cost_of(const Pitched& layout, const Positions& positions, const Swizzle& swizzle,
               double bound) const {
    Cost cost;
    const auto width_in = [&](size_t walk) {
      return swizzle.rotations.empty() ? layout.widths[walk] : std::gcd(layout.widths[walk], swizzle.piece);
    };
    for (size_t w = 0; w < walks_.size(); ++w) cost.accesses += 1 / static_cast<double>(width_in(w));
    std::array<int64_t, kWarpSize> offsets{};
    for (size_t w = 0; w < walks_.size(); ++w) {
      const int64_t lanes = walks_[w].lanes, width = width_in(w);
      const auto sampled = static_cast<double>(lanes * std::ssize(positions[w]));
      for (const std::vector<int64_t>& warp : positions[w]) {
        for (int64_t lane = 0; lane < lanes && cost.total() < bound; lane += width) {
          size_t threads = 0;
          for (int64_t element = lane; element < std::ssize(warp); element += lanes)
            offsets[threads++] = swizzle(warp[element]) * element_bytes_;
          cost.conflicts += conflicts_in(std::span(offsets).first(threads), width * element_bytes_) / sampled;
        }
      }
    }
    return cost;
  }

  /// Of equal layouts the first is kept, so the simplest are tried first.
  Cost consider(Pitched& layout, const Swizzle& swizzle, double bound) {
    const bool is_unrotated = swizzle.rotations.empty();
    const double to_beat = is_unrotated ? unrotated_cost_ : best_cost_.total();
    bound = std::max(bound, to_beat);
    const Cost estimate = cost_of(layout, layout.sampled, swizzle, bound);
    if (estimate.total() >= to_beat) return estimate;
    for (size_t w = layout.all.size(); w < walks_.size(); ++w)
      layout.all.push_back(positions_of(walks_[w], layout.strides, elements_));
    const Cost cost = cost_of(layout, layout.all, swizzle, bound);
    if (cost.total() >= to_beat) return cost;
    const TileLayout found{layout.strides, swizzle, rounded_up(layout.elements, swizzle.group),
                           cost.conflicts};
    if (is_unrotated) {
      best_unrotated_ = found;
      unrotated_cost_ = cost.total();
    }
    if (cost.total() < best_cost_.total()) {
      best_ = found;
      best_cost_ = cost;
    }
    return cost;
  }

  /// Each size of piece with each size of group, the widest pieces first.
  std::vector<Swizzle> unrotated() const {
    std::vector<Swizzle> swizzles;
    for (int64_t piece = kMaxSharedVectorBytes; piece >= std::max(kBytesOfBank, element_bytes_); piece /= 2) {
      for (int64_t group = 2 * piece; group <= kBytesOfAllBanks; group *= 2)
        swizzles.push_back({piece / element_bytes_, group / element_bytes_});
    }
    return swizzles;
  }

  /// Threads that meet in a bank are some lines of banks apart, or some steps along a dim.
  std::vector<int64_t> periods_in(const Pitched& layout) const {
    std::set<int64_t> periods;
    for (int64_t period = kBytesOfAllBanks / element_bytes_; period < elements_; period *= 2)
      periods.insert(period);
    for (size_t d = 0; d < box_.size(); ++d) {
      for (int64_t steps = 1; steps < box_[d]; steps *= 2) periods.insert(steps * layout.strides[d]);
    }
    return {periods.begin(), periods.end()};
  }

  /// Adds the rotation that does best to each swizzle, and returns them best first.
  std::vector<Swizzle> with_another_rotation(Pitched& layout, const std::vector<Swizzle>& starts) {
    const std::vector<int64_t> periods = periods_in(layout);
    std::multimap<double, Swizzle> ranked;
    for (const Swizzle& start : starts) {
      check_interrupt();
      std::pair<double, Swizzle> best(std::numeric_limits<double>::max(), start);
      Swizzle swizzle = start;
      Swizzle::Rotation& added = swizzle.rotations.emplace_back();
      for (const int64_t period : periods) {
        for (int64_t pieces = 1; period % start.group == 0 && pieces * start.piece < start.group;
             pieces *= 2) {
          added = {period, pieces};
          const double bound = best_cost_.conflicts > 0 ? best.first : best_cost_.total();
          if (const double cost = consider(layout, swizzle, bound).total(); cost < bound)
            best = {cost, swizzle};
        }
      }
      ranked.insert(std::move(best));
    }
    std::vector<Swizzle> swizzles;
    for (auto& [cost, swizzle] : ranked) swizzles.push_back(std::move(swizzle));
    return swizzles;
  }

  void try_padding(std::span<const int> order, std::span<const Swizzle> swizzles) {
    const int64_t step = std::max<int64_t>(kBytesOfBank / element_bytes_, 1);
    int64_t run = 1;
    for (size_t last = 0; last < order.size(); ++last) {
      run *= box_[order[last]];
      if (run == elements_) continue;
      // Each padding brings the pitch to a whole word.
      for (int64_t padding = step - run % step;
           padding * element_bytes_ < kBytesOfAllBanks && 4 * padding <= run && best_cost_.conflicts > 0;
           padding += step) {
        Pitched padded = pitched(order, last, padding);
        consider(padded, {}, best_cost_.total());
        for (const Swizzle& swizzle : swizzles.first(std::min(kSwizzlesPadded, swizzles.size())))
          consider(padded, swizzle, best_cost_.total());
      }
    }
  }

  const TileBox& box_;
  std::span<const TileWalk> walks_;
  int64_t element_bytes_, elements_;
  TileLayout best_, best_unrotated_;
  double unrotated_cost_ = std::numeric_limits<double>::infinity();
  Cost best_cost_{.conflicts = std::numeric_limits<double>::infinity()};
};

}  // namespace

TileLayout choose_tile_layout(const TileBox& box, std::span<const TileWalk> walks, int element_bytes) {
  return LayoutSearch(box, walks, element_bytes).run();
}

}  // namespace meshfuse::schedule
