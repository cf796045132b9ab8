#include "comm/peer_memory.h"

#include <fmt/format.h>

#include <cstdio>
#include <exception>

#include "comm/pause.h"
#include "support/interrupt.h"

namespace meshfuse {

PeerMemory::PeerMemory(Device device, int rank, Seconds timeout)
    : device_(std::move(device)), rank_(rank), timeout_(timeout) {}

PeerMemory::~PeerMemory() {
  if (groups_.empty()) return;
  // The other ranks may never join a rank that is leaving by an exception.
  if (std::uncaught_exceptions() > 0) abandon();
  try {
    if (!order().wait_for_all()) return;
  } catch (const std::exception&) {
    return;  // the device is lost, or the process is ending
  }
  for (const auto& [address, group] : groups_) group.arena->disconnect();
}

std::optional<PeerVerdict> PeerMemory::find(const PeerNeed& need) const {
  const std::scoped_lock lock(mutex_);
  const auto found = verdicts_.find(need);
  return found != verdicts_.end() ? std::optional(found->second) : std::nullopt;
}

PeerVerdict PeerMemory::add(const PeerNeed& need, std::unique_ptr<PeerArena> arena,
                            std::vector<int> members) {
  PeerArena* address = arena.get();
  const std::scoped_lock lock(mutex_);
  if (arena) {
    groups_.emplace(address, Group{std::move(arena), std::move(members)});
    has_arenas_ = true;
    if (device_.kind() == DeviceKind::Cuda && !watcher_.joinable())
      watcher_ = std::jthread([this](const std::stop_token& stop) { watch_for_failure(stop); });
  }
  return verdicts_[need] = {.arena = address};
}

PeerVerdict PeerMemory::refuse(const PeerNeed& need, std::string reason) {
  const std::scoped_lock lock(mutex_);
  return verdicts_[need] = {.refusal = std::move(reason)};
}

CallOrder& PeerMemory::order() { return order_ ? *order_ : order_.emplace(device_.impl()); }

void PeerMemory::name_step(const PeerArena& arena, int step, const std::string& label) {
  const std::scoped_lock lock(mutex_);
  groups_.at(&arena).labels[step].insert(label);
}

std::optional<std::string> PeerMemory::failure(const HearReason& hear_reason) const {
  if (!has_arenas_) return std::nullopt;
  if (const auto wait = failure_.happened() ? std::nullopt : find_failed_wait())
    failure_.set(message_for(*wait, hear_reason));
  return failure_.message();
}

bool PeerMemory::has_a_rank_given_up() const {
  if (const std::scoped_lock lock(mutex_); is_abandoned_) return true;
  const std::optional<FailedWait> wait = find_failed_wait();
  return wait && wait->has_given_up;
}

void PeerMemory::abandon() noexcept {
  std::vector<PeerArena*> arenas;
  {
    const std::scoped_lock lock(mutex_);
    is_abandoned_ = true;
    for (const auto& [address, group] : groups_) arenas.push_back(group.arena.get());
  }
  for (PeerArena* arena : arenas) arena->abandon();
}

std::optional<PeerMemory::FailedWait> PeerMemory::find_failed_wait() const {
  const std::scoped_lock lock(mutex_);
  // Waits that end because this rank has given up are no cause, and must not hide the one that it gave.
  if (is_abandoned_) return std::nullopt;
  for (const auto& [arena, group] : groups_) {
    const std::optional<MissedDeadline> missed = arena->failure();
    if (!missed) continue;
    const auto labels = group.labels.find(missed->step);
    return FailedWait{labels != group.labels.end() ? fmt::to_string(fmt::join(labels->second, " or "))
                                                   : fmt::format("step {}", missed->step),
                      group.members.at(missed->member), missed->has_given_up, missed->has_ended};
  }
  return std::nullopt;
}

// A caller who only replays CUDA graphs never asks, and would go on with wrong results in silence.
void PeerMemory::watch_for_failure(const std::stop_token& stop) const {
  while (pause_unless_stopped(stop, kLongestSleep)) {
    const std::optional<FailedWait> wait = find_failed_wait();
    if (!wait) continue;
    std::fprintf(stderr, "meshfuse: %s\n", message_for(*wait, [] { return std::nullopt; }).c_str());
    return;
  }
}

std::string PeerMemory::message_for(const FailedWait& wait, const HearReason& hear_reason) const {
  const std::string where = fmt::format("rank {}, {}: ", rank_, wait.step);
  if (wait.has_given_up)
    return where + hear_reason().value_or(fmt::format("rank {} {}", wait.awaited_rank,
                                                      wait.has_ended ? "has ended" : "gave up"));
  return fmt::format(
      "{}{}timed out after {} s waiting for rank {} in peer memory (MESHFUSE_TIMEOUT sets the limit)", where,
      wait.awaited_rank == rank_ ? "another rank has " : "", timeout_.count(), wait.awaited_rank);
}

}  // namespace meshfuse
