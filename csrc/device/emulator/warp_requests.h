#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "device/emulator/thread_state.h"

namespace meshfuse::emulator {

/// Consecutive lanes whose addresses are evenly spaced.
struct Streak {
  std::uint64_t first = 0;
  std::int64_t stride = 0;
  int first_lane = -1, end_lane = -1;

  int count() const { return end_lane - first_lane; }
  std::uint64_t at(int lane) const {
    return first + static_cast<std::uint64_t>(stride) * (lane - first_lane);
  }
};

/// Where an access may start.
struct AddressRange {
  std::uint64_t lowest = 0, highest = ~std::uint64_t{0};
};

/// Lanes run one after another here, in ascending order. This puts their accesses back together into
/// the requests that a warp would issue. `occurrence` is equal for accesses that a warp makes together.
class WarpRequests {
 public:
  WarpRequests() = default;
  WarpRequests(const WarpRequests&) = delete;
  WarpRequests& operator=(const WarpRequests&) = delete;

  void start_lane() { expected_ = requests_.data(); }

  /// Records the access only if it continues the streak that the lane before made at this point, as most
  /// do. It is then aligned and in range, so it needs no check of its own.
  bool extend(std::uint64_t occurrence, int lane, std::uint64_t address) {
    Request& request = *expected_;
    if (request.occurrence != occurrence || request.streak.end_lane != lane || request.next != address)
      return false;
    request.next += request.streak.stride;
    ++request.streak.end_lane;
    ++expected_;
    return true;
  }

  /// Records any access that has been checked. Its streak will not be extended outside `allowed`.
  void add(std::uint64_t occurrence, Site site, int lane, std::uint64_t address, AddressRange allowed);

  /// Hands over each request and forgets it. Call it when all lanes have reached the same point.
  void flush(const std::function<void(Site, std::span<const Streak>)>& visit);

 private:
  struct Request {
    std::uint64_t occurrence = 0;
    std::uint64_t next = 0;     ///< the address that would extend `streak`
    Streak streak;              ///< the latest
    std::int32_t earlier = -1;  ///< a list in `ended_`
    std::uint32_t slot = 0;
    Site site{};
  };
  struct Ended {
    Streak streak;
    std::int32_t earlier;
  };

  Request& find(std::uint64_t occurrence, Site site, int lane);
  std::uint32_t slot_of(std::uint64_t occurrence) const;

  std::vector<Request> requests_{1};  ///< ends with one that no access extends
  std::vector<Ended> ended_;
  /// An open-addressed table of the latest request of each occurrence; -1 where empty.
  std::vector<std::int32_t> slots_ = std::vector<std::int32_t>(64, -1);
  Request* expected_ = requests_.data();
  std::vector<Streak> streaks_;  ///< of the request being handed over
};

}  // namespace meshfuse::emulator
