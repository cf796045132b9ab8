#include "overlap/order_steps.h"

#include <algorithm>
#include <numeric>

#include "overlap/passes.h"
#include "overlap/timeline.h"

namespace meshfuse::overlap {
namespace {

/// Room for the collective in flight and the next one, each with its source and its target.
double default_budget(const TaskGraph& tasks) {
  constexpr double kBuffers = 4, kLeastBytes = 64 << 20;
  double largest = 0;
  for (const Task& task : tasks.all) largest = std::max(largest, task.message_bytes);
  return std::max(kBuffers * largest, kLeastBytes);
}

/// Where it makes one launch of several, it merges their tasks in `tasks` too.
std::vector<TaskId> best_order(TaskGraph& tasks, std::optional<int64_t> budget, const Features& features) {
  const double allowance = budget ? static_cast<double>(*budget) : default_budget(tasks);

  std::vector<TaskId> order(tasks.all.size());
  std::iota(order.begin(), order.end(), 0);
  double peak = Timeline(tasks, order).peak_bytes();
  if (features.reordering) {
    std::vector<TaskId> frugal = place_launches_for_memory(tasks);
    if (const double frugal_peak = Timeline(tasks, frugal).peak_bytes(); frugal_peak <= peak + allowance) {
      order = std::move(frugal);
      peak = std::min(peak, frugal_peak);
    }
  }

  const double limit = peak + allowance;
  if (features.reordering) order = hide_launches(tasks, std::move(order), limit);
  // Whether two launches do better as one depends on how well they can be hidden apart, and the one launch
  // may then need more compute beside it.
  if (features.grouping) order = group_launches(tasks, std::move(order), limit);
  if (features.reordering && features.grouping) order = hide_launches(tasks, std::move(order), limit);
  return order;
}

}  // namespace

ir::Graph order_steps(ir::Graph graph, const LinkModel& links, std::optional<int64_t> budget,
                      const Features& features, Guards& guards) {
  if (!graph.communicates()) return graph;
  TaskGraph tasks = find_tasks(graph, sharding::Traffic::by_magnitude(graph, guards), links);
  const std::vector<TaskId> order = best_order(tasks, budget, features);
  return graph_in_order(graph, tasks, order);
}

std::vector<Exposure> find_exposures(const ir::Graph& graph, const LinkModel& links,
                                     std::optional<int64_t> budget, const Features& features,
                                     Guards& guards) {
  TaskGraph tasks = find_tasks(graph, sharding::Traffic::by_magnitude(graph, guards), links);
  std::vector<Exposure> exposures(graph.size());
  for (const Task& alone : tasks.all) {
    if (alone.kind == Task::Kind::Start)
      exposures[alone.results.front()] = {-1, alone.seconds, alone.seconds - alone.latency};
  }
  Timeline timeline(tasks, best_order(tasks, budget, features));
  for (const TaskId id : timeline.order()) {
    const Task& launch = tasks[id];
    if (launch.kind != Task::Kind::Start || launch.seconds <= 0) continue;
    const double share =
        features.overlap ? std::min(timeline.stall_at(launch.partner) / launch.cautious_seconds(), 1.0) : 1;
    double apart = 0;
    for (const ir::TensorId part : launch.results) apart += exposures[part].seconds;
    for (const ir::TensorId part : launch.results) {
      Exposure& own = exposures[part];
      own = {id, share * launch.seconds * own.seconds / apart, share * own.on_the_wire};
    }
  }
  return exposures;
}

double forecast_seconds(const ir::Graph& graph, const LinkModel& links, std::optional<int64_t> budget,
                        const Features& features, Guards& guards) {
  TaskGraph tasks = find_tasks(graph, sharding::Traffic::by_magnitude(graph, guards), links);
  std::vector<TaskId> order = best_order(tasks, budget, features);
  for (Task& task : tasks.all) task.latency = task.seconds;  // so that caution no longer lengthens it
  Timeline timeline(tasks, std::move(order));
  double hidden = 0;
  for (const TaskId id : timeline.order()) {
    if (tasks[id].kind == Task::Kind::Start)
      hidden += tasks[id].seconds - timeline.stall_at(tasks[id].partner);
  }
  return timeline.seconds_until(timeline.size()) + cost::kSlowdownBesideCollective * hidden;
}

MemoryForecast forecast_memory(const ir::Graph& graph, const sharding::Traffic& traffic,
                               const LinkModel& links) {
  const TaskGraph tasks = find_tasks(graph, traffic, links);
  return {Timeline(tasks, place_launches_for_memory(tasks)).peak_bytes(),
          graph.communicates() ? default_budget(tasks) : 0};
}

}  // namespace meshfuse::overlap
