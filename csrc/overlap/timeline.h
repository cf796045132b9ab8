#pragma once

#include <limits>

#include "overlap/task_graph.h"

namespace meshfuse::overlap {

/// An order of the tasks, and the time and memory that it is predicted to take on a compute stream and a
/// communication stream. It keeps the state at each position, so trying out another order for a stretch of
/// the tasks costs only that stretch.
class Timeline {
 public:
  /// Another order for the tasks from position `first` on.
  struct Stretch {
    int first = 0;
    std::vector<TaskId> tasks;
  };

  /// `tasks` must outlive it. Before changing a task, `rewind` to its position or an earlier one.
  Timeline(const TaskGraph& tasks, std::vector<TaskId> order,
           double memory_limit = std::numeric_limits<double>::infinity());

  const std::vector<TaskId>& order() const { return order_; }
  int size() const { return static_cast<int>(order_.size()); }
  int position_of(TaskId id) const { return positions_[id]; }

  double peak_bytes();
  /// How long compute stands still at a Wait.
  double stall_at(TaskId wait);
  /// When the tasks before position `end` are done, with `stretch` in place. Infinite if that stretch goes
  /// over the memory limit.
  double seconds_until(int end, const Stretch& stretch);
  /// The same for the order as it is, which is never refused.
  double seconds_until(int end);
  void adopt(const Stretch& stretch);
  void rewind(int position) { seek(position); }

 private:
  struct Clocks {
    double compute = 0, communication = 0;
  };
  struct Moment {
    std::array<Clocks, kMostCrews> crews;
    double bytes = 0;

    double seconds() const;
  };

  /// Returns the bytes in use while it runs.
  double run(TaskId id, Moment& now);
  void undo_reads(TaskId id);
  void seek(int position);

  const TaskGraph& tasks_;
  std::vector<TaskId> order_;
  std::vector<int> positions_;
  double memory_limit_;
  int cursor_ = 0;                   ///< the tasks before this position have been run, giving the next three
  std::vector<Moment> moments_;      ///< by position: before its task
  std::vector<int> reads_left_;      ///< by tensor
  std::vector<double> launch_ends_;  ///< by Start
};

}  // namespace meshfuse::overlap
