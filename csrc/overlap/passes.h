#pragma once

#include "overlap/task_graph.h"

// The passes over a graph's tasks, in the order that `order_steps` runs them.
namespace meshfuse::overlap {

/// The program's order, but with each launch moved to where it holds memory for the shortest time. One that
/// fills more than it sends, as the all-gather of a weight does, goes just before its first use. One that
/// lets its source be freed, as the reduce-scatter of a gradient does, goes as soon as that source is made.
std::vector<TaskId> place_launches_for_memory(const TaskGraph& tasks);

/// Starts launches earlier and awaits them later, each no further than it takes to hide it.
std::vector<TaskId> hide_launches(const TaskGraph& tasks, std::vector<TaskId> order, double memory_limit);

/// Merges launches where that is predicted to cost next to nothing, or to gain. The tasks that are merged
/// away leave the order.
std::vector<TaskId> group_launches(TaskGraph& tasks, std::vector<TaskId> order, double memory_limit);

/// The graph with its tensors in the order of their tasks, and with the launches, buckets and waits marked.
ir::Graph graph_in_order(const ir::Graph& graph, const TaskGraph& tasks, std::span<const TaskId> order);

}  // namespace meshfuse::overlap
