#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "comm/call_order.h"
#include "comm/communicator.h"
#include "comm/failure.h"

namespace meshfuse {

/// What a call needs of peer memory for one kind of group.
struct PeerNeed {
  Partition partition;
  std::size_t staging_bytes = 0;

  auto operator<=>(const PeerNeed&) const = default;
};

/// What the ranks have found out about a need. It never changes afterwards.
struct PeerVerdict {
  std::optional<std::string> refusal;  ///< the same on every rank
  PeerArena* arena = nullptr;          ///< null after a refusal, and on a rank that is in none of the groups
};

/// A rank's arenas, which all executors on its communicator share, and the failures of waits in them.
/// runtime/peer_setup.h makes them. Any thread may use it, but for `order`.
class PeerMemory {
 public:
  PeerMemory(Device device, int rank, Seconds timeout);
  /// Waits for this rank's calls, and then tells the other members that it has left.
  ~PeerMemory();
  PeerMemory(const PeerMemory&) = delete;
  PeerMemory& operator=(const PeerMemory&) = delete;

  /// Nothing until one of the next two has been called for it.
  std::optional<PeerVerdict> find(const PeerNeed& need) const;
  /// `members` are those of this rank's group. If it has none, `arena` is null.
  PeerVerdict add(const PeerNeed& need, std::unique_ptr<PeerArena> arena, std::vector<int> members);
  PeerVerdict refuse(const PeerNeed& need, std::string reason);

  bool has_arenas() const { return has_arenas_; }
  /// Calls that use any of the arenas must go through this, or they would race on its channels.
  CallOrder& order();

  /// Learns what to call a step that waits in `arena`, and may fail after its plan has been evicted.
  void name_step(const PeerArena& arena, int step, const std::string& label);
  /// Gives another rank's own words for why it has given up, if they have arrived.
  using HearReason = std::function<std::optional<std::string>()>;
  /// The error of the first wait that has failed. It costs one load, and with arenas a lock and a load for
  /// each.
  std::optional<std::string> failure(const HearReason& hear_reason) const;
  /// Whether this rank has abandoned its arenas, or a wait has failed because another rank has.
  bool has_a_rank_given_up() const;
  /// Ends the waits of this rank and of those who wait for it, now and later.
  void abandon() noexcept;

 private:
  struct Group {
    std::unique_ptr<PeerArena> arena;
    std::vector<int> members;
    std::map<int, std::set<std::string>> labels;  ///< by step, on which plans may differ
  };

  struct FailedWait {
    std::string step;
    int awaited_rank;
    bool has_given_up, has_ended;
  };

  std::optional<FailedWait> find_failed_wait() const;
  void watch_for_failure(const std::stop_token& stop) const;
  std::string message_for(const FailedWait& wait, const HearReason& hear_reason) const;

  Device device_;
  int rank_;
  Seconds timeout_;
  std::optional<CallOrder> order_;
  std::atomic<bool> has_arenas_ = false;
  mutable Failure failure_;

  mutable ForkSafeMutex mutex_;
  std::map<PeerNeed, PeerVerdict> verdicts_;
  std::map<const PeerArena*, Group> groups_;
  bool is_abandoned_ = false;
  std::jthread watcher_;
};

}  // namespace meshfuse
