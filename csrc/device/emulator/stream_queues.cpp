#include "device/emulator/stream_queues.h"

#include <algorithm>
#include <atomic>
#include <type_traits>
#include <utility>

#include "device/emulator/emulated_arena.h"
#include "support/check.h"
#include "support/environment.h"

namespace meshfuse::emulator {
namespace {

constexpr int kCallersQueue = 0;

thread_local StreamQueues* current_queues = nullptr;
thread_local const StreamQueues::RunningWork* running_work = nullptr;
std::atomic<std::uint64_t> calls_so_far = 0;

/// Changes one of the pointers above until the end of a scope.
template <typename Pointer>
class PointerScope {
 public:
  PointerScope(Pointer& pointer, std::type_identity_t<Pointer> value)
      : pointer_(pointer), outer_(std::exchange(pointer, value)) {}
  ~PointerScope() { pointer_ = outer_; }
  PointerScope(const PointerScope&) = delete;
  PointerScope& operator=(const PointerScope&) = delete;

 private:
  Pointer& pointer_;
  Pointer outer_;
};

}  // namespace

StreamQueues::StreamQueues(Stream callers, std::uint64_t seed, Names names)
    : names_(std::move(names)), random_(seed), call_(++calls_so_far), outer_(current_queues) {
  // The first count stands for what the caller did before the call, which other streams must wait for too.
  queues_.push_back({callers});
  queues_[kCallersQueue].clock.advance(kCallersQueue);
  ended_.advance(kCallersQueue);
  current_queues = this;
}

StreamQueues::~StreamQueues() { current_queues = outer_; }

StreamQueues* StreamQueues::current() { return current_queues; }

const StreamQueues::RunningWork* StreamQueues::running() { return running_work; }

int StreamQueues::number_of(Stream stream) {
  const auto number = static_cast<int>(std::ranges::find(queues_, stream, &Queue::stream) - queues_.begin());
  if (number == std::ssize(queues_)) queues_.push_back({stream});
  queues_[number].clock.merge(seen_by_host_);
  return number;
}

void StreamQueues::enqueue(Stream stream, StreamWork work, WorkKind kind) {
  const int number = number_of(stream);
  Queue& queue = queues_[number];
  if (queue.clock[kCallersQueue] == 0) {
    fail("rank {}: {} does not wait for the work that was on the caller's stream before the call",
         names_.rank, names_.step(step_));
  }
  const int turn = kind == WorkKind::WithOtherRanks ? static_cast<int>(turns_.size()) : -1;
  queue.waiting.push_back({step_, queue.clock, turn, std::move(work)});
  queue.clock.advance(number);
  if (turn >= 0) turns_.push_back(queue.clock);
}

void StreamQueues::record(const Event& event, Stream stream) {
  events_[&event] = queues_[number_of(stream)].clock;
}

void StreamQueues::hold(const Event& event, Stream stream) {
  const int number = number_of(stream);
  // An event that was last recorded before the call has been reached.
  if (const auto found = events_.find(&event); found != events_.end())
    queues_[number].clock.merge(found->second);
}

bool StreamQueues::reached(const Event& event) const {
  const auto found = events_.find(&event);
  return found == events_.end() || ended_.covers(found->second);
}

void StreamQueues::synchronize(const Event& event) {
  const auto found = events_.find(&event);
  if (found == events_.end()) return;
  run_until(found->second);
  seen_by_host_.merge(found->second);
}

void StreamQueues::synchronize(Stream stream) {
  const VectorClock& end = queues_[number_of(stream)].clock;
  run_until(end);
  seen_by_host_.merge(end);
}

void StreamQueues::catch_up(Stream stream) { run_until(queues_[number_of(stream)].clock); }

void StreamQueues::finish() {
  const VectorClock& end = queues_[number_of(queues_[kCallersQueue].stream)].clock;
  for (int number = 0; number < std::ssize(queues_); ++number) {
    if (end[number] == queues_[number].clock[number]) continue;
    step_ = queues_[number].waiting.back().step;
    fail("rank {}: the call ends, but the caller's stream has not waited for {}", names_.rank,
         names_.step(step_));
  }
  // Only now is all work known, so only from here on can any be forgotten.
  is_finishing_ = true;
  run_until(end);
}

bool StreamQueues::is_ready(int number) const {
  const std::deque<QueuedWork>& waiting = queues_[number].waiting;
  return !waiting.empty() && ended_.covers(waiting.front().awaited) && waiting.front().turn <= next_turn_;
}

void StreamQueues::run_until(VectorClock goal) {
  // Work with other ranks that the goal includes needs all such work before it.
  bool is_needed = false;
  for (auto turn = std::ssize(turns_) - 1; turn >= next_turn_; --turn) {
    is_needed = is_needed || goal.covers(turns_[turn]);
    if (is_needed) goal.merge(turns_[turn]);
  }
  // What running work gives to the device is part of that work, and so is done at once.
  const PointerScope aside(current_queues, nullptr);
  const int step_being_queued = step_;
  std::vector<int> ready;
  while (!ended_.covers(goal)) {
    ready.clear();
    for (int number = 0; number < std::ssize(queues_); ++number) {
      if (ended_[number] < goal[number] && is_ready(number)) ready.push_back(number);
    }
    MESHFUSE_ASSERT(!ready.empty());  // work waits only for what was queued before it
    const int chosen = ready[random_() % ready.size()];
    // A step runs in one go, so that the events around it time it alone.
    step_ = queues_[chosen].waiting.front().step;
    while (ended_[chosen] < goal[chosen] && is_ready(chosen) && queues_[chosen].waiting.front().step == step_)
      run_first_of(chosen);
    if (is_finishing_) forget_what_all_follow();
  }
  step_ = step_being_queued;
}

void StreamQueues::run_first_of(int number) {
  QueuedWork next = std::move(queues_[number].waiting.front());
  queues_[number].waiting.pop_front();
  next.awaited.advance(number);
  const RunningWork running{call_, number, next.awaited, [&] { return names_.step(next.step); }};
  const PointerScope scope(running_work, &running);
  Footprint footprint;
  next.work(&footprint);
  check_accesses_to_arenas(footprint);
  ended_.advance(number);
  if (next.turn >= 0) ++next_turn_;
  if (const auto race = races_.add(number, next.awaited, next.step, std::move(footprint))) refuse(*race);
}

void StreamQueues::forget_what_all_follow() {
  for (int number = 0; number < std::ssize(queues_); ++number) {
    std::int64_t followed = ended_[number];
    for (const Queue& other : queues_) {
      if (!other.waiting.empty()) followed = std::min(followed, other.waiting.front().awaited[number]);
    }
    races_.forget(number, followed);
  }
}

void StreamQueues::refuse(RaceDetector::Race race) const {
  if (race.second.step < race.first.step) std::swap(race.first, race.second);
  const auto describe = [&](const RaceDetector::Access& access) {
    return fmt::format("{} {} {} on stream {}", names_.step(access.step), access.writes ? "writes" : "reads",
                       names_.buffer(access.step, race.address), access.stream);
  };
  fail("rank {}: a race between streams: {}, and {}. They touch the same bytes, and no event orders them",
       names_.rank, describe(race.first), describe(race.second));
}

void run_on_stream(Stream stream, StreamWork work, WorkKind kind) {
  if (current_queues != nullptr) return current_queues->enqueue(stream, std::move(work), kind);
  if (!has_connected_arenas()) return work(nullptr);
  Footprint footprint;
  work(&footprint);
  check_accesses_to_arenas(footprint);
}

std::uint64_t seed_from_environment() {
  const std::string text = environment("MESHFUSE_EMULATOR_SEED");
  const std::optional<std::uint64_t> seed = text.empty() ? 0 : parse_number<std::uint64_t>(text);
  if (!seed) fail("MESHFUSE_EMULATOR_SEED must be a whole number, 0 or more; got '{}'", text);
  return *seed;
}

}  // namespace meshfuse::emulator
