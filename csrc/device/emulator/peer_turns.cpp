#include "device/emulator/peer_turns.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <tuple>

#include "support/check.h"
#include "support/interrupt.h"
#include "support/peer_layout.h"

namespace meshfuse::emulator {
namespace {

// Each thread of a started block has a stack, and 64 blocks of 512 threads would touch 200 MB of them on
// every rank. So a rank starts only a few at a time, unless nothing else can move.
constexpr int kUsualParkedBlocks = 4;

timespec moment_after(std::chrono::nanoseconds wait) {
  const std::int64_t nanoseconds =
      std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch() + wait).count();
  return {nanoseconds / std::nano::den, nanoseconds % std::nano::den};
}

bool has_member(std::uint32_t members, int member) { return (members >> member & 1) != 0; }

}  // namespace

bool is_in_channel_of(int block, int byte) { return byte / peer::kChannelBytes == block; }

std::string place_in_arena(std::int64_t byte) {
  if (byte >= peer::kArenaBytes) return fmt::format("staging byte {}", byte - peer::kArenaBytes);
  if (byte >= peer::kFirstSlab) {
    const auto [slab, in_slab] = std::div(byte - peer::kFirstSlab, std::int64_t{peer::kSlabBytes});
    return fmt::format("byte {} of slab {} of channel {}", in_slab, slab % 2, slab / 2);
  }
  const auto [channel, in_channel] = std::div(byte, std::int64_t{peer::kChannelBytes});
  if (in_channel < peer::kEpochInChannel)
    return fmt::format("flag {} of channel {}", in_channel / 4, channel);
  if (in_channel == peer::kEpochInChannel) return fmt::format("the epoch of channel {}", channel);
  return fmt::format("byte {} of channel {}", in_channel, channel);
}

void PeerTurns::Seat::prepare(std::uint64_t own_seed) {
  seed = own_seed;
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  const bool is_ready = pthread_mutex_init(&lock, &attributes) == 0 && sem_init(&bell, /*pshared=*/1, 0) == 0;
  pthread_mutexattr_destroy(&attributes);
  if (!is_ready) fail("this system has no locks that processes can share");
}

PeerTurns::PeerTurns(std::vector<Member> members, int position, const std::byte* own_memory,
                     std::chrono::nanoseconds deadline)
    : members_(std::move(members)),
      position_(position),
      own_memory_(own_memory),
      deadline_(deadline),
      process_(getpid()) {}

PeerTurns::~PeerTurns() {
  if (getpid() == process_) become(State::Ended);  // a forked child's copy does not speak for the rank
}

void PeerTurns::become(State state) noexcept {
  own().state = state;
  for (int member = 0; member < size(); ++member) {
    const State theirs = state_of(member);
    const bool may_be_in_vain = theirs == State::Parked && state != State::Parked;
    const bool may_have_deferred = theirs == State::Ready && (position_ == leader() || state == State::Ended);
    if (may_be_in_vain || may_have_deferred) sem_post(&members_[member].seat->bell);
  }
}

void PeerTurns::lock() {
  if (!error_.empty()) throw Error(error_);
  seen_at_ = std::chrono::steady_clock::now();
  try {
    relock();
  } catch (const Error& error) {
    give_up(error.what());
    throw;
  }
}

void PeerTurns::relock() {
  while (true) {
    const timespec until = moment_after(kLongestSleep);
    const int result = pthread_mutex_timedlock(&group().lock, &until);
    if (result == EOWNERDEAD) pthread_mutex_consistent(&group().lock);  // `nap` finds out who has died
    if (result == 0 || result == EOWNERDEAD) break;
    MESHFUSE_ASSERT(result == ETIMEDOUT);
    check_interrupt();
    check_patience(group().lock_holder);
  }
  holds_lock_ = true;
  group().lock_holder = position_;
  if (group().failure.view().empty()) return;
  if (const int missed = group().missed_member; missed >= 0 && missed != position_) record_miss(missed);
  error_ = fmt::format("rank {} gave up: {}", members_[group().failed_member].rank, group().failure.view());
  unlock();
  throw Error(error_);
}

void PeerTurns::unlock() noexcept {
  if (std::exchange(holds_lock_, false)) pthread_mutex_unlock(&group().lock);
}

void PeerTurns::enter(std::string_view kernel, int blocks, int resident_limit) {
  lock();
  Seat& seat = own();
  seat.kernel.assign(kernel);
  seat.blocks = seat.unstarted_blocks = blocks;
  seat.resident_limit = resident_limit;
  seat.must_fill_up = blocks > resident_limit || (position_ == leader() && seed() % 2 == 1);
  seat.state = State::Ready;
}

void PeerTurns::take_turn() {
  unlock();
  check_interrupt();
  relock();
  while (position_ != leader() && state_of(leader()) == State::Ready) nap(leader());
}

bool PeerTurns::admit_block(int parked) {
  Seat& seat = own();
  if (seat.unstarted_blocks == 0 || parked >= seat.resident_limit) return false;
  if (parked >= kUsualParkedBlocks && !seat.must_fill_up) return false;
  --seat.unstarted_blocks;
  note_progress();
  return true;
}

void PeerTurns::signal(int member) {
  Seat& seat = *members_[member].seat;
  if (State parked = State::Parked; seat.state.compare_exchange_strong(parked, State::Ready))
    sem_post(&seat.bell);
}

void PeerTurns::sleep(std::span<const Waiter> waiters) {
  Seat& seat = own();
  seat.awaited_members = 0;
  seat.highest_waiting_block = -1;
  seat.waiter_count = static_cast<int>(waiters.size());
  for (const auto& [who, flag] : waiters) {
    seat.awaited_members |= 1U << flag.member;
    if (is_in_channel_of(who.block, flag.byte))
      seat.highest_waiting_block = std::max(seat.highest_waiting_block, who.block);
  }
  std::vector<Waiter> shown(std::min(waiters.size(), seat.first_waiters.size()));
  std::ranges::partial_sort_copy(waiters, shown, [](const Waiter& a, const Waiter& b) {
    return std::tie(a.who.block, a.who.thread) < std::tie(b.who.block, b.who.thread);
  });
  for (size_t i = 0; i < shown.size(); ++i) {
    seat.first_waiters[i].waiter = shown[i];
    std::memcpy(&seat.first_waiters[i].found, own_memory_ + shown[i].flag.byte, sizeof(std::uint32_t));
  }
  step_ = waiters.front().flag.step;
  become(State::Parked);
  while (seat.state == State::Parked) {
    judge_wait();
    if (seat.state == State::Parked) nap(most_overdue_member());
  }
}

void PeerTurns::nap(int awaited) {
  check_patience(awaited);
  unlock();
  const timespec until = moment_after(std::min<std::chrono::nanoseconds>(kLongestSleep, deadline_));
  if (sem_timedwait(&own().bell, &until) == 0) {
    while (sem_trywait(&own().bell) == 0) continue;
  } else {
    for (const Member& member : members_) {
      if (!member.mapping->has_owner()) member.seat->state = State::Ended;
    }
  }
  check_interrupt();
  relock();
}

// The ranks run one at a time here, so the deadline counts only while none of them gets anywhere.
void PeerTurns::check_patience(int awaited) {
  check_not_abandoned(awaited);
  const auto now = std::chrono::steady_clock::now();
  if (const std::uint64_t progress = group().progress; progress != seen_progress_) {
    seen_progress_ = progress;
    seen_at_ = now;
  }
  if (now - seen_at_ < deadline_) return;
  record_miss(awaited);
  fail("timed out after {} s waiting for rank {} (MESHFUSE_TIMEOUT sets the limit){}",
       std::chrono::duration<double>(deadline_).count(), members_[awaited].rank,
       holds_lock_ ? describe(1U << position_) : "");
}

void PeerTurns::check_not_abandoned(int awaited) {
  if (own().has_abandoned) {
    record_miss(awaited);
    fail("the wait for rank {} was abandoned", members_[awaited].rank);
  }
  for (int member = 0; member < size(); ++member) {
    if (!members_[member].seat->has_abandoned) continue;
    record_miss(member);
    fail("rank {} gave up", members_[member].rank);
  }
}

void PeerTurns::record_miss(int member) {
  if (has_missed_) return;
  const bool has_abandoned = members_[member].seat->has_abandoned;
  const bool has_ended = !has_abandoned && !members_[member].mapping->has_owner();
  miss_ = {member, step_, has_abandoned || has_ended || state_of(member) == State::Ended, has_ended};
  has_missed_ = true;
}

std::optional<MissedDeadline> PeerTurns::failure() const {
  return has_missed_ ? std::optional(miss_) : std::nullopt;
}

bool PeerTurns::has_left_behind(int member, int waiting) const {
  const Seat &gone = *members_[member].seat, &left = *members_[waiting].seat;
  return gone.exchanging_launches == left.exchanging_launches + 1 &&
         gone.last_exchanging_blocks <= left.highest_waiting_block;
}

std::uint32_t PeerTurns::stuck_members() const {
  std::uint32_t stuck = 1U << position_, visited = 0;
  while (stuck != visited) {
    const int waiting = std::countr_zero(stuck & ~visited);
    visited |= 1U << waiting;
    if (state_of(waiting) != State::Parked) continue;
    for (int member = 0; member < size(); ++member) {
      if (!has_member(members_[waiting].seat->awaited_members, member)) continue;
      const State state = state_of(member);
      if (state == State::Ready || (state == State::Away && !has_left_behind(member, waiting))) return 0;
      stuck |= 1U << member;
    }
  }
  return stuck;
}

void PeerTurns::judge_wait() {
  check_not_abandoned(most_overdue_member());
  for (int member = 0; member < size(); ++member) {
    if (!has_member(own().awaited_members, member) || state_of(member) != State::Ended ||
        has_left_behind(member, position_))
      continue;
    record_miss(member);
    fail("rank {} has ended without signalling{}", members_[member].rank, describe(1U << position_));
  }
  const std::uint32_t stuck = stuck_members();
  if (stuck == 0) return;
  bool can_start_more = false;
  for (int member = 0; member < size(); ++member) {
    Seat& seat = *members_[member].seat;
    if (!has_member(stuck, member) || seat.state != State::Parked) continue;
    if (seat.must_fill_up || seat.unstarted_blocks == 0) continue;
    seat.must_fill_up = can_start_more = true;
    signal(member);
  }
  if (!can_start_more) fail("a deadlock between ranks{}", describe(stuck));
}

// One that is Parked is only waiting for another in turn.
int PeerTurns::most_overdue_member() const {
  const std::uint32_t awaited = own().awaited_members;
  for (int member = 0; member < size(); ++member) {
    if (has_member(awaited, member) && state_of(member) != State::Parked) return member;
  }
  return std::countr_zero(awaited);
}

std::string PeerTurns::describe(std::uint32_t members) const {
  std::string text;
  for (int member = 0; member < size(); ++member) {
    if (!has_member(members, member)) continue;
    const Seat& seat = *members_[member].seat;
    if (seat.state == State::Ready) continue;
    text += fmt::format("\n  rank {} {} kernel {}, with a grid of {}", members_[member].rank,
                        seat.state == State::Parked ? "is in" : "has left", seat.kernel.view(), seat.blocks);
    if (seat.state != State::Parked) continue;
    if (seat.blocks > seat.resident_limit) {
      text += fmt::format("; {} blocks cannot start, since only {} are resident at once",
                          seat.unstarted_blocks, seat.resident_limit);
    }
    const auto shown = std::min<int>(seat.waiter_count, static_cast<int>(seat.first_waiters.size()));
    for (const auto& [waiter, found] : std::span(seat.first_waiters).first(shown)) {
      text += fmt::format("\n    block {}, thread {} waits for rank {} to set {} to {} {}, and finds {}",
                          waiter.who.block, waiter.who.thread, members_[waiter.flag.member].rank,
                          place_in_arena(waiter.flag.byte), waiter.flag.wants_equal ? "exactly" : "at least",
                          waiter.flag.value, found);
    }
    if (seat.waiter_count > shown)
      text += fmt::format("\n    and {} more threads wait", seat.waiter_count - shown);
  }
  return text.empty() ? text : ":" + text;
}

void PeerTurns::leave(bool has_exchanged) {
  if (has_exchanged) {
    ++own().exchanging_launches;
    own().last_exchanging_blocks = own().blocks;
  }
  become(State::Away);
  unlock();
}

void PeerTurns::give_up(std::string_view error) noexcept {
  if (error_.empty()) error_ = error;
  // Who abandons its waits has heard of a failure already, and that says more than this error does.
  if (holds_lock_ && !own().has_abandoned && group().failure.view().empty()) {
    group().failure.assign(error);
    group().failed_member = position_;
    group().missed_member = failure() ? failure()->member : -1;
  }
  become(State::Ended);
  unlock();
}

void PeerTurns::ring_all() const noexcept {
  for (const Member& member : members_) sem_post(&member.seat->bell);
}

}  // namespace meshfuse::emulator
