#include "schedule/tile_walk.h"

#include <algorithm>
#include <optional>

#include "support/integers.h"

namespace meshfuse::schedule {
namespace {

constexpr size_t kThreadDims = 3;
/// More threads are given to a band while no more than this share of them is idle.
constexpr double kTolerableOvershoot = 1.25;
/// Fewer along the first band would leave each request a part of a sector.
constexpr std::int64_t kFewestThreadsAlong = 4;

double overshoot_of(std::int64_t places, std::int64_t threads) {
  return static_cast<double>(rounded_up(places, threads)) / static_cast<double>(places);
}

/// The dim that `other` has just inside the lanes of `walk`, if it is short.
std::optional<int> dim_inside_lanes(const TileWalk& walk, const TileWalk& other, const TileBox& box) {
  const std::vector<int> own = walk.order(), theirs = other.order();
  const bool is_inside = theirs.size() > 1 && theirs[1] == own[0] && box[theirs[0]] <= kLongestDimInThread &&
                         walk.lanes > 1 && box[own[0]] % (kLongestDimInThread * walk.lanes) == 0;
  return is_inside ? std::optional(theirs[0]) : std::nullopt;
}

}  // namespace

std::vector<int> TileWalk::order() const {
  std::vector<int> dims;
  for (const Band& band : bands) dims.insert(dims.end(), band.dims.begin(), band.dims.end());
  return dims;
}

std::int64_t TileWalk::places_in(const TileBox& box, size_t band) const {
  std::int64_t elements = 1;
  for (const int dim : bands[band].dims) elements *= box[dim];
  return band == 0 ? divided_up(elements, lanes) : elements;
}

void TileWalk::spread(const TileBox& box, std::int64_t threads) {
  if (std::ranges::all_of(std::span(bands).subspan(1), &Band::stays_in_thread)) {
    bands.front().threads = threads;
    return;
  }
  std::vector<size_t> threaded;
  for (size_t b = 0; b < bands.size(); ++b) {
    std::int64_t& own = bands[b].threads;
    own = 1;
    if (b > 0 && (bands[b].stays_in_thread || threaded.size() == kThreadDims)) continue;
    const std::int64_t places = places_in(box, b),
                       fewest = b == 0 ? std::min(places, kFewestThreadsAlong) : 1;
    for (; threads > 1 && (own < fewest || overshoot_of(places, 2 * own) <= kTolerableOvershoot);
         threads /= 2)
      own *= 2;
    if (b == 0 || own > 1) threaded.push_back(b);
  }
  for (; threads > 1; threads /= 2) {
    const size_t least_idle = std::ranges::min(threaded, {}, [&](size_t b) {
      const std::int64_t places = places_in(box, b);
      return overshoot_of(places, 2 * bands[b].threads) / overshoot_of(places, bands[b].threads);
    });
    bands[least_idle].threads *= 2;
  }
}

void TileWalk::take_whole_runs_of(const TileWalk& other, const TileBox& box) {
  const std::optional<int> dim = dim_inside_lanes(*this, other, box);
  if (!dim || bands.size() > 1) return;
  std::erase(bands.front().dims, *dim);
  bands.push_back({.dims = {*dim}, .stays_in_thread = true});
}

TileWalk TileWalk::regrouped_for(const TileWalk& other, const TileBox& box) const {
  const std::optional<int> dim = dim_inside_lanes(*this, other, box);
  if (!dim || bands.size() != 2 || !bands.back().stays_in_thread || bands.back().dims != std::vector{*dim})
    return *this;
  TileWalk regrouped{{bands.front()}, lanes * box[*dim]};
  std::vector<int>& dims = regrouped.bands.front().dims;
  dims.insert(dims.begin(), *dim);
  return regrouped;
}

double TileWalk::overshoot(const TileBox& box) const {
  double all = 1;
  for (size_t b = 0; b < bands.size(); ++b) all *= overshoot_of(places_in(box, b), bands[b].threads);
  return all;
}

}  // namespace meshfuse::schedule
