#include "schedule/tile_box.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "support/integers.h"

namespace meshfuse::schedule {
namespace {

using std::int64_t;

constexpr int64_t kBytesOfSector = 32;
constexpr int64_t kBytesOfVector = 16;
// A box's cost is a rough time, where 1 is that of a plain copy. These are estimates, not measurements.
constexpr double kBytesLostEachRun = 8;
constexpr double kCostOfEachFurtherAccess = 0.08;  ///< for 16 bytes
constexpr double kCostOfIdleThreads = 0.3;
constexpr double kCostOfTwiceOrHalfTheSize = 0.06;
/// A side that is no power of two seldom has a layout without bank conflicts. That counts only against one so
/// long that a power of two would do as well.
constexpr double kCostOfOddSide = 0.06;
constexpr int64_t kLongestFreeOddSide = 32;
/// The best boxes for the first orders are the only ones that are grown for the next.
constexpr size_t kBoxesGrown = 96;
/// How many boxes are returned, and how much worse than the best they may be.
constexpr size_t kBoxesOffered = 3;
constexpr double kCostOfRunnersUp = 0.08;

/// Ascending: powers of two, which keep runs aligned, and divisors, which leave no remainder.
std::vector<int64_t> sides_for(const TiledDim& dim, int64_t most) {
  std::vector<int64_t> sides;
  for (int64_t side = 2; side <= most && side < (dim.may_change ? 2 : 1) * dim.extent; side *= 2)
    sides.push_back(side);
  for (int64_t side = 2; !dim.may_change && side <= std::min(most, dim.extent); ++side) {
    if (dim.extent % side == 0 && std::ranges::count(sides, side) == 0) sides.push_back(side);
  }
  std::ranges::sort(sides);
  return sides;
}

class BoxChooser {
 public:
  BoxChooser(std::span<const TiledDim> dims, int64_t wanted, int64_t most)
      : dims_(dims), wanted_(wanted), most_(most) {
    for (const TiledDim& dim : dims) sides_.push_back(sides_for(dim, most));
  }

  std::vector<TileBox> run(std::span<const TiledTraffic> traffic) const {
    std::vector<TileBox> boxes{TileBox()};
    for (const TiledDim& dim : dims_) boxes.front().push_back(dim.must_be_whole ? dim.extent : 1);
    for (size_t served = 1; served <= traffic.size(); ++served) {
      std::map<TileBox, double> costs;
      for (const TileBox& start : boxes) {
        for (TileBox& box : grown_along(start, traffic[served - 1].order)) costs.try_emplace(std::move(box));
      }
      boxes.clear();
      for (auto& [box, cost] : costs) {
        cost = cost_of(box, traffic);
        boxes.push_back(box);
      }
      std::ranges::stable_sort(boxes, {}, [&](const TileBox& box) { return costs.at(box); });
      boxes.resize(std::min(boxes.size(), kBoxesGrown));
    }
    boxes.resize(std::min(boxes.size(), kBoxesOffered));
    const double bound = cost_of(boxes.front(), traffic) + kCostOfRunnersUp;
    std::erase_if(boxes, [&](const TileBox& box) { return cost_of(box, traffic) > bound; });
    return boxes;
  }

 private:
  bool holds_whole(const TileBox& box, int dim) const {
    return !dims_[dim].may_change && box[dim] == dims_[dim].extent;
  }

  /// `box`, and each way to lengthen its run in `order`.
  std::vector<TileBox> grown_along(TileBox box, std::span<const int> order) const {
    std::vector<TileBox> boxes{box};
    for (const int dim : order) {
      for (const int64_t side : sides_[dim]) {
        if (side <= box[dim]) continue;
        box[dim] = side;
        if (elements_in(box) > most_) return boxes;
        boxes.push_back(box);
      }
      if (box[dim] < dims_[dim].extent) break;
    }
    return boxes;
  }

  double cost_of(const TileBox& box, const TiledTraffic& traffic) const {
    int64_t run = 1, alignment = kBytesOfSector;
    bool goes_on = true;
    for (const int dim : traffic.order) {
      // A gap of less than the run, as after three channels of four, lies in sectors that are read anyway.
      const int64_t stride = traffic.strides[dim];
      goes_on = goes_on && stride >= run && stride < 2 * run;
      if (goes_on) run = stride * box[dim];
      if (!goes_on || !holds_whole(box, dim))
        alignment = std::gcd(alignment, (goes_on ? run : stride) * traffic.element_bytes);
      goes_on = goes_on && holds_whole(box, dim);
    }
    const int64_t run_bytes = run * traffic.element_bytes;
    alignment = std::gcd(alignment, run_bytes);
    const int64_t accesses = kBytesOfVector / std::min(alignment, kBytesOfVector);
    return (kBytesLostEachRun + static_cast<double>(kBytesOfSector - alignment)) /
               static_cast<double>(run_bytes) +
           kCostOfEachFurtherAccess * static_cast<double>(accesses - 1);
  }

  double cost_of(const TileBox& box, std::span<const TiledTraffic> traffic) const {
    double cost = 0, weight = 0;
    for (const TiledTraffic& some : traffic) {
      cost += some.weight * cost_of(box, some);
      weight += some.weight;
    }
    cost /= std::max(weight, 1.0);
    double covered = 1;  // what the tiles cover, over what there is
    for (size_t d = 0; d < box.size(); ++d) {
      const int64_t extent = dims_[d].extent, tiles = divided_up(extent, box[d]);
      if (!dims_[d].may_change) covered *= static_cast<double>(tiles * box[d]) / static_cast<double>(extent);
      if (box[d] > kLongestFreeOddSide && !is_power_of_two(box[d])) cost += kCostOfOddSide;
    }
    const double size = static_cast<double>(elements_in(box)) / static_cast<double>(wanted_);
    return cost + kCostOfIdleThreads * (covered - 1) + kCostOfTwiceOrHalfTheSize * std::abs(std::log2(size));
  }

  std::span<const TiledDim> dims_;
  int64_t wanted_, most_;
  std::vector<std::vector<int64_t>> sides_;  ///< by dim
};

}  // namespace

int64_t elements_in(const TileBox& box) {
  return std::accumulate(box.begin(), box.end(), int64_t{1}, std::multiplies());
}

std::vector<TileBox> choose_tile_boxes(std::span<const TiledDim> dims, std::span<const TiledTraffic> traffic,
                                       int64_t wanted, int64_t most) {
  return BoxChooser(dims, wanted, most).run(traffic);
}

}  // namespace meshfuse::schedule
