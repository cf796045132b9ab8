#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "sharding/reshard/transfer.h"
#include "sharding/reshard/transfer_end.h"

namespace meshfuse::sharding {

/// The node that the planning rank runs on.
struct HomeNode {
  NodeOfRank node_of;
  int node = 0;
  std::vector<int> receivers;  ///< its ranks in the target mesh, ascending
};

/// Which replica of one part of the source serves each rank that needs some of it: the rank itself,
/// else the replicas on its node in turn, else all replicas in turn.
class SenderChoice {
 public:
  /// `holder` is any device that holds the part, which is not empty.
  SenderChoice(const TransferEnd& source, const Coordinate& holder, const TransferEnd& target,
               const HomeNode& home);

  /// Nothing where another node serves itself, which is no concern of the planning rank.
  std::optional<int> sender_for(int receiver) const;

 private:
  /// The rank's place among all that need the part.
  std::optional<int64_t> turn_of(int rank) const;
  bool holds(int rank) const;

  const TransferEnd* target_;
  const HomeNode* home_;
  Coordinate holder_;
  PartBox needing_;
  std::vector<int> holders_;  ///< ascending
  std::vector<int64_t> holders_turns_;
  std::unordered_map<int, std::vector<int>> holders_by_node_;
  std::vector<int> lacking_at_home_;
};

}  // namespace meshfuse::sharding
