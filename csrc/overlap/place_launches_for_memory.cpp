#include <algorithm>

#include "overlap/passes.h"

namespace meshfuse::overlap {
namespace {

/// When a task should run, to hold least memory.
enum class Urge : std::uint8_t {
  None,   ///< runs where the program wrote it
  Early,  ///< as soon as all that it needs has run
  Late,   ///< when another task needs it
};

class LaunchPlacer {
 public:
  explicit LaunchPlacer(const TaskGraph& tasks)
      : tasks_(tasks), users_(tasks.size()), urges_(tasks.size()), is_placed_(tasks.size()) {
    for (TaskId id = 0; id < tasks.size(); ++id) {
      for (const TaskId need : tasks[id].needs) users_[need].push_back(id);
    }
    for (TaskId id = 0; id < tasks.size(); ++id) {
      if (tasks[id].kind == Task::Kind::Start) judge(id);
    }
  }

  std::vector<TaskId> run() && {
    for (TaskId id = 0; id < tasks_.size(); ++id) {
      if (urges_[id] != Urge::Late) place_with_followers(id);
    }
    return std::move(order_);
  }

 private:
  /// A kernel that only prepares the source, as a cast does, goes with the launch.
  void judge(TaskId id) {
    const Task& start = tasks_[id];
    const double filled = tasks_.bytes_of(start.results);
    const bool owns_source = start.needs.size() == 1 && users_[start.needs.front()].size() == 1;
    const bool grows = filled > tasks_.bytes_of(start.reads) && !users_[start.partner].empty();
    const bool frees = !start.needs.empty() && (filled == 0 || owns_source);
    urges_[id] = grows ? Urge::Late : frees ? Urge::Early : Urge::None;
    urges_[start.partner] = grows ? Urge::Late : Urge::Early;
    if (!owns_source || tasks_[start.needs.front()].kind != Task::Kind::Kernel) return;
    const bool reads_only_inputs = tasks_[start.needs.front()].needs.empty();
    if (grows == reads_only_inputs) urges_[start.needs.front()] = urges_[id];
  }

  /// With the late tasks that it needs.
  void place(TaskId id) {
    for (std::vector pending{id}; !pending.empty();) {
      const TaskId next = pending.back();
      const std::vector<TaskId>& needs = tasks_[next].needs;
      if (const auto missing = std::ranges::find_if(needs, [&](TaskId need) { return !is_placed_[need]; });
          missing != needs.end()) {
        pending.push_back(*missing);
        continue;
      }
      pending.pop_back();
      is_placed_[next] = true;
      order_.push_back(next);
    }
  }

  void place_with_followers(TaskId id) {
    const auto has_run = [&](TaskId other) { return is_placed_[other]; };
    for (std::vector pending{id}; !pending.empty();) {
      const TaskId next = pending.back();
      pending.pop_back();
      if (has_run(next)) continue;
      place(next);
      std::copy_if(users_[next].rbegin(), users_[next].rend(), std::back_inserter(pending), [&](TaskId user) {
        return urges_[user] == Urge::Early && std::ranges::all_of(tasks_[user].needs, has_run);
      });
    }
  }

  const TaskGraph& tasks_;
  std::vector<std::vector<TaskId>> users_;
  std::vector<Urge> urges_;
  std::vector<bool> is_placed_;
  std::vector<TaskId> order_;
};

}  // namespace

std::vector<TaskId> place_launches_for_memory(const TaskGraph& tasks) { return LaunchPlacer(tasks).run(); }

}  // namespace meshfuse::overlap
