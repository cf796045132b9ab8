#include "device/emulator/warp_requests.h"

#include "support/target.h"

namespace meshfuse::emulator {
namespace {

constexpr std::uint64_t kNoAddress = ~std::uint64_t{0};

}  // namespace

std::uint32_t WarpRequests::slot_of(std::uint64_t occurrence) const {
  const auto mask = static_cast<std::uint32_t>(slots_.size() - 1);
  auto slot = static_cast<std::uint32_t>(occurrence * 0xff51afd7ed558ccdULL >> 32) & mask;
  while (slots_[slot] >= 0 && requests_[slots_[slot]].occurrence != occurrence) slot = (slot + 1) & mask;
  return slot;
}

WarpRequests::Request& WarpRequests::find(std::uint64_t occurrence, Site site, int lane) {
  const auto lacks_lane = [&](const Request& request) { return request.streak.end_lane <= lane; };
  if (expected_ != &requests_.back() && expected_->occurrence == occurrence && lacks_lane(*expected_))
    return *expected_;
  const auto count = static_cast<std::int32_t>(requests_.size() - 1);
  if (2 * requests_.size() >= slots_.size()) {
    slots_.assign(4 * slots_.size(), -1);
    for (std::int32_t i = 0; i < count; ++i) {
      requests_[i].slot = slot_of(requests_[i].occurrence);
      slots_[requests_[i].slot] = i;
    }
  }
  const std::uint32_t slot = slot_of(occurrence);
  if (slots_[slot] < 0 || !lacks_lane(requests_[slots_[slot]])) {
    slots_[slot] = count;
    requests_.back() = {
        .occurrence = occurrence, .streak = {.stride = site.bytes}, .slot = slot, .site = site};
    requests_.emplace_back();
  }
  return requests_[slots_[slot]];
}

void WarpRequests::add(std::uint64_t occurrence, Site site, int lane, std::uint64_t address,
                       AddressRange allowed) {
  Request& request = find(occurrence, site, lane);
  Streak& streak = request.streak;
  if (streak.count() == 1 && streak.end_lane == lane) {
    streak.stride = static_cast<std::int64_t>(address - streak.first);
    ++streak.end_lane;
  } else {
    if (streak.count() > 0) {
      ended_.push_back({streak, request.earlier});
      request.earlier = static_cast<std::int32_t>(ended_.size() - 1);
    }
    streak = {address, streak.stride, lane, lane + 1};
  }
  const std::uint64_t farthest = streak.at(kWarpSize - 1);
  request.next = allowed.lowest <= farthest && farthest <= allowed.highest ? streak.at(lane + 1) : kNoAddress;
  expected_ = &request + 1;
}

void WarpRequests::flush(const std::function<void(Site, std::span<const Streak>)>& visit) {
  for (const Request& request : std::span(requests_).first(requests_.size() - 1)) {
    streaks_.assign(1, request.streak);
    for (int i = request.earlier; i >= 0; i = ended_[i].earlier)
      streaks_.insert(streaks_.begin(), ended_[i].streak);
    visit(request.site, streaks_);
    slots_[request.slot] = -1;
  }
  requests_.assign(1, {});
  ended_.clear();
}

}  // namespace meshfuse::emulator
