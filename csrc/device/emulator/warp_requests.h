#pragma once

#include <cstdint>
#include <vector>

#include "device/kernel.h"

namespace meshfuse::emulator {

/// Lanes run one after another here. This puts their accesses back together into the requests that a
/// warp would issue, and counts those requests' sectors and bank conflicts.
class WarpRequests {
 public:
  enum class Space : std::uint8_t { Global, Shared };

  /// `occurrence` is equal for accesses that a warp makes together.
  [[gnu::always_inline]] void add(std::uint64_t occurrence, Space space, int bytes, int lane,
                                  std::uint64_t address) {
    // A lane mostly repeats the sequence of the lane before it.
    const bool predicted = next_ < requests_.size() && requests_[next_].occurrence == occurrence &&
                           (requests_[next_].lanes >> lane & 1) == 0;
    const std::uint32_t index = predicted ? next_ : find(occurrence, space, bytes, lane);
    Request& request = requests_[index];
    request.tally.add(address);
    LaneAccess& access = accesses_.emplace_back();  // filled in place: copying a temporary stalls the load
    access.address = address;
    access.previous = request.last_access;
    access.lane = lane;
    request.last_access = static_cast<std::int32_t>(accesses_.size() - 1);
    request.lanes |= 1U << lane;
    next_ = index + 1 == requests_.size() ? 0 : index + 1;
  }

  /// Call it when all lanes have reached the same point.
  void flush(KernelCounts& counts);

 private:
  static constexpr int kSectorBytes = 32;

  /// Counts addresses as they come, which is right if they ascend. Accesses are aligned to their common
  /// width, so two are either the same or disjoint.
  struct Tally {
    std::uint64_t last = 0;  ///< no memory is in this sector
    std::uint16_t distinct = 0, sectors = 0;
    bool ascending = true;

    void add(std::uint64_t address) {
      if (address < last) ascending = false;
      if (address != last) ++distinct;
      sectors = static_cast<std::uint16_t>(sectors + (address / kSectorBytes != last / kSectorBytes ? 1 : 0));
      last = address;
    }
  };
  struct Request {
    std::uint64_t occurrence;
    std::uint32_t lanes;
    std::int32_t last_access;  ///< -1 ends the list
    std::uint32_t slot;
    std::uint8_t bytes;
    Space space;
    Tally tally;
  };
  struct LaneAccess {
    std::uint64_t address;
    std::int32_t previous;
    std::int32_t lane;
  };

  std::uint32_t find(std::uint64_t occurrence, Space space, int bytes, int lane);
  std::uint32_t slot_of(std::uint64_t occurrence) const;
  void count_sectors(const Request& request, KernelCounts& counts) const;
  void count_bank_conflicts(const Request& request, KernelCounts& counts) const;

  std::vector<Request> requests_;
  std::vector<LaneAccess> accesses_;
  /// An open-addressed table of the latest request of each occurrence; -1 where empty.
  std::vector<std::int32_t> slots_ = std::vector<std::int32_t>(64, -1);
  std::uint32_t next_ = 0;
};

}  // namespace meshfuse::emulator
