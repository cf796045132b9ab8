// Each launch in turn tries to join one of the few before it, those of its own kind first. The two starts are
// brought together, by moving either, and then the two waits:
//
//   apart             a  S1  W1  x  b  S2  W2  y       S1 sends a, and x needs it; likewise b, S2 and y
//   together          a  b  S12  W12  x  y
//
// The earlier launch is the *host*, and the one that joins it the *guest*. A launch that has taken guests is
// a *bucket*.
//
// The timeline decides. One launch saves a latency, but cannot start until all its sources are made, and
// holds up the users of all its results.
#include <algorithm>
#include <limits>
#include <utility>

#include "meshfuse/interrupt.h"
#include "overlap/convoy.h"
#include "overlap/passes.h"

namespace meshfuse::overlap {
namespace {

constexpr size_t kEarlierLaunchesTried = 3, kMostCollectivesInLaunch = 256;
/// In tasks: how far apart two launches may be, and how many after them are timed.
constexpr int kFarthestApart = 2048, kTasksTimedAfter = 32;
/// Past this, latency is a small part of a launch's time, and only what is ready together crosses together.
constexpr double kBucketBytes = 32 << 20;
/// But this little is nearly all latency, and may ride along with a launch of any size.
constexpr double kPassengerBytes = 1 << 20;
/// What a merge may lose, as a share of the time of the launches. The timeline knows nothing of the host's
/// time for a launch, or of the multiprocessors that it takes from compute.
constexpr double kTolerance = 0.2;

template <typename T>
void append_all(std::vector<T>& list, const std::vector<T>& more) {
  list.insert(list.end(), more.begin(), more.end());
}

/// Gives `host` the work of `guest`, which is of the same kind.
void take_over(TaskGraph& tasks, TaskId host, TaskId guest) {
  const Task taken = std::exchange(tasks[guest], {.kind = Task::Kind::Merged, .partner = host});
  Task& task = tasks[host];
  append_all(task.results, taken.results);
  append_all(task.reads, taken.reads);
  if (task.kind == Task::Kind::Wait) return;
  append_all(task.needs, taken.needs);
  append_all(task.communications, taken.communications);
  task.seconds = cost::launch_seconds(tasks.links, task.communications);
  task.latency = std::max(task.latency, taken.latency);
  task.message_bytes += taken.message_bytes;
}

/// Whether a matmul runs between two tasks, or kernels that take more than `seconds`.
bool has_work_between(const TaskGraph& tasks, const Timeline& timeline, TaskId a, TaskId b, double seconds) {
  const int from = timeline.position_of(a), to = timeline.position_of(b);
  for (const TaskId id : std::span(timeline.order()).subspan(std::min(from, to), std::abs(to - from))) {
    if (tasks[id].computes()) seconds -= tasks[id].seconds;
    if (tasks[id].kind == Task::Kind::Library || seconds < 0) return true;
  }
  return false;
}

bool is_mostly_latency(const Task& start) { return start.seconds <= 2 * start.latency; }

/// Whether no more than packing lies between two starts, or between two waits. Between launches that are
/// mostly latency, any kernels may.
bool are_together(const TaskGraph& tasks, const Timeline& timeline, TaskId a, TaskId b) {
  const auto start_of = [&](TaskId id) -> const Task& {
    return tasks[tasks[id].kind == Task::Kind::Wait ? tasks[id].partner : id];
  };
  const Task &first = start_of(a), &second = start_of(b);
  const bool are_small = is_mostly_latency(first) && is_mostly_latency(second);
  return !has_work_between(
      tasks, timeline, a, b,
      are_small ? std::numeric_limits<double>::infinity() : (first.seconds + second.seconds) / 2);
}

/// Launches that are ready together and needed together, as those of Q, K and V are, can only hide a little
/// packing from each other. Any others are allowed less with each member, so that a bucket that has grown one
/// small loss at a time is still sent before the compute that could hide it has run out.
double bearable_loss(const TaskGraph& tasks, const Timeline& timeline, TaskId host, TaskId guest) {
  const Task &a = tasks[host], &b = tasks[guest];
  if (are_together(tasks, timeline, host, guest) && are_together(tasks, timeline, a.partner, b.partner))
    return kTolerance * (a.seconds + b.seconds) + std::min(a.latency, b.latency);
  return kTolerance * std::min(a.seconds, b.seconds) / static_cast<double>(a.results.size());
}

bool may_merge(const TaskGraph& tasks, const Timeline& timeline, TaskId earlier, TaskId later) {
  const Task &a = tasks[earlier], &b = tasks[later];
  const int from = timeline.position_of(earlier), to = timeline.position_of(later);
  if (a.crews != b.crews || a.results.size() >= kMostCollectivesInLaunch ||
      std::abs(to - from) > kFarthestApart)
    return false;
  // Between meshes, a launch that is held back leaves the whole receiving mesh idle.
  const bool is_small = a.message_bytes + b.message_bytes <= kBucketBytes ||
                        std::min(a.message_bytes, b.message_bytes) <= kPassengerBytes;
  return (is_small && a.crews[0] == a.crews[1]) || are_together(tasks, timeline, earlier, later);
}

/// The timeline takes the launches still to come as they are, though they too will merge. Where their
/// latencies swamp it, it would hold a bucket back to the very end. So one whose bytes matter waits for no
/// real work unless there is compute left to hide them.
bool may_hold_back(const TaskGraph& tasks, const Timeline& timeline, TaskId earlier, TaskId later) {
  const Task& bucket = tasks[earlier];
  if (is_mostly_latency(bucket) || are_together(tasks, timeline, earlier, later)) return true;
  double unhidden = bucket.cautious_seconds();
  for (int position = timeline.position_of(later); position < timeline.size() && unhidden > 0; ++position) {
    if (const Task& task = tasks[timeline.order()[position]]; task.computes()) unhidden -= task.seconds;
  }
  return unhidden <= 0;
}

/// Moves a task up or down until it has met another. Returns whether it has passed that one.
bool move_to(const TaskGraph& tasks, Timeline& timeline, TaskId mover, TaskId other) {
  const int goal = timeline.position_of(other);
  Convoy convoy(tasks, timeline, mover,
                goal < timeline.position_of(mover) ? Convoy::Way::Up : Convoy::Way::Down);
  bool passed = false;
  while (convoy.front() != goal) passed = convoy.advance();
  timeline.adopt(convoy.stretch());
  return passed;
}

/// The two tasks in the order that they run.
std::pair<TaskId, TaskId> in_order(const Timeline& timeline, TaskId a, TaskId b) {
  return timeline.position_of(a) < timeline.position_of(b) ? std::pair(a, b) : std::pair(b, a);
}

Timeline::Stretch stretch_of(const Timeline& timeline, int first, int end) {
  return {first, {timeline.order().begin() + first, timeline.order().begin() + end}};
}

/// Merges the launch of `guest` into that of `host` if some way of doing so is good enough.
bool try_merging(TaskGraph& tasks, Timeline& timeline, TaskId host, TaskId guest) {
  const std::array ids{host, guest, tasks[host].partner, tasks[guest].partner};
  const std::array apart{tasks[ids[0]], tasks[ids[1]], tasks[ids[2]], tasks[ids[3]]};
  const auto [earlier, later] = in_order(timeline, host, guest);
  const int first = timeline.position_of(earlier);
  const int last = timeline.position_of(in_order(timeline, ids[2], ids[3]).second);
  const int end = std::min(last + 1 + kTasksTimedAfter, timeline.size());
  const Timeline::Stretch original = stretch_of(timeline, first, last + 1);
  const double bearable = timeline.seconds_until(end) + bearable_loss(tasks, timeline, host, guest);

  for (const bool waits_late : {true, false}) {
    for (const auto& [mover, other] : {std::pair(earlier, later), std::pair(later, earlier)}) {
      if (mover == earlier && !may_hold_back(tasks, timeline, earlier, later)) continue;
      if (!move_to(tasks, timeline, mover, other)) {  // one needs the other
        timeline.adopt(original);
        return false;
      }
      if (const auto [sooner, latest] = in_order(timeline, ids[2], ids[3]); waits_late)
        move_to(tasks, timeline, sooner, latest);
      const auto [wait, spare_wait] = in_order(timeline, ids[2], ids[3]);
      timeline.rewind(first);
      take_over(tasks, host, guest);
      take_over(tasks, wait, spare_wait);
      tasks[host].partner = wait;
      tasks[wait].partner = host;
      if (timeline.seconds_until(end, stretch_of(timeline, first, last + 1)) <= bearable) return true;
      for (size_t i = 0; i < ids.size(); ++i) tasks[ids[i]] = apart[i];
      timeline.adopt(original);
    }
  }
  return false;
}

}  // namespace

std::vector<TaskId> group_launches(TaskGraph& tasks, std::vector<TaskId> order, double memory_limit) {
  Timeline timeline(tasks, std::move(order), memory_limit);
  std::vector<TaskId> launches;
  for (const TaskId id : std::vector(timeline.order())) {
    if (tasks[id].kind != Task::Kind::Start) continue;
    check_interrupt();
    std::vector<TaskId> recent;
    std::copy_n(launches.rbegin(), std::min(launches.size(), kEarlierLaunchesTried),
                std::back_inserter(recent));
    std::ranges::stable_partition(recent, [&](TaskId host) {
      return tasks[host].communications.front().kind == tasks[id].communications.front().kind;
    });
    const auto takes_it = [&](TaskId host) {
      return may_merge(tasks, timeline, host, id) && try_merging(tasks, timeline, host, id);
    };
    if (std::ranges::none_of(recent, takes_it)) launches.push_back(id);
  }
  order = timeline.order();
  std::erase_if(order, [&](TaskId id) { return tasks[id].kind == Task::Kind::Merged; });
  return order;
}

}  // namespace meshfuse::overlap
