#include "sharding/reshard/sender_choice.h"

#include <algorithm>

namespace meshfuse::sharding {

SenderChoice::SenderChoice(const TransferEnd& source, const Coordinate& holder, const TransferEnd& target,
                           const HomeNode& home)
    : target_(&target), home_(&home), holder_(holder) {
  Coordinate replica = holder;
  const int64_t count = layout::part_count(source.sharding.mesh.get(), source.replicas);
  for (int64_t i = 0; i < count; ++i) {
    source.select_part(source.replicas, i, replica);
    holders_.push_back(source.rank_at(replica));
  }
  if (count == 1) return;
  std::ranges::sort(holders_);
  needing_ = parts_meeting(source, holder, target).value_or(PartBox{});
  for (const int rank : holders_) {
    if (const auto turn = turn_of(rank)) holders_turns_.push_back(*turn);
    if (home.node_of) holders_by_node_[home.node_of(rank)].push_back(rank);
  }
  std::ranges::sort(holders_turns_);
  if (!holders_by_node_.contains(home.node)) return;
  for (const int rank : home.receivers) {
    if (!holds(rank) && turn_of(rank)) lacking_at_home_.push_back(rank);
  }
}

bool SenderChoice::holds(int rank) const { return std::ranges::binary_search(holders_, rank); }

std::optional<int64_t> SenderChoice::turn_of(int rank) const {
  const std::optional<Coordinate> coordinate = target_->coordinate_of(rank);
  if (!coordinate) return std::nullopt;
  for (const int axis : target_->sharding.partial) {
    if ((*coordinate)[axis] != holder_[axis]) return std::nullopt;
  }
  int64_t turn = 0;
  for (size_t d = 0; d < needing_.size(); ++d) {
    const int64_t part = target_->part_at(target_->sharding.dims[d], *coordinate);
    if (part < needing_[d].min || part > needing_[d].max) return std::nullopt;
    turn = turn * (needing_[d].max - needing_[d].min + 1) + part - needing_[d].min;
  }
  return turn * layout::part_count(target_->sharding.mesh.get(), target_->replicas) +
         target_->part_at(target_->replicas, *coordinate);
}

std::optional<int> SenderChoice::sender_for(int receiver) const {
  if (holders_.size() == 1) return holders_.front();
  if (holds(receiver)) return receiver;
  if (home_->node_of) {
    const auto near = holders_by_node_.find(home_->node_of(receiver));
    if (near != holders_by_node_.end()) {
      if (near->first != home_->node) return std::nullopt;
      const auto turn = std::ranges::lower_bound(lacking_at_home_, receiver) - lacking_at_home_.begin();
      return near->second[turn % std::ssize(near->second)];
    }
  }
  // Ranks that serve themselves take no turn, or the same replicas would be passed over every time.
  const int64_t turn = turn_of(receiver).value_or(0);
  const int64_t passed = std::ranges::lower_bound(holders_turns_, turn) - holders_turns_.begin();
  return holders_[(turn - passed) % std::ssize(holders_)];
}

}  // namespace meshfuse::sharding
