#include "overlap/task_graph.h"

#include <algorithm>
#include <limits>
#include <map>
#include <unordered_map>

#include "cost/predict.h"
#include "ir/op_info.h"
#include "meshfuse/interrupt.h"
#include "overlap/chunk_matmuls.h"
#include "overlap/ring_gain.h"
#include "sharding/reshard/call_forecast.h"
#include "sharding/reshard/layout.h"

namespace meshfuse::overlap {
namespace {

using ir::TensorId;

/// About as many as fusion lets one expression, and one kernel, have.
constexpr size_t kMostReads = 24, kMostTensorsInKernel = 40;

/// Whether a library can be pointed at the operand's memory instead.
bool only_rearranges(const ir::Tensor& tensor) {
  return ir::execution_of(tensor) == ir::Execution::View || tensor.as<ir::Reshard>() != nullptr;
}

/// Which tensors are likely to be stored: all that cannot be inlined, outputs, what is computed for a
/// library, and what is computed for several users.
std::vector<bool> forecast_stored(const ir::Graph& graph) {
  std::vector<bool> stored(graph.size()), for_library(graph.size());
  std::vector<int> users(graph.size());
  for (const ir::OutputDeclaration& output : graph.outputs) stored[output.tensor] = true;
  for (TensorId id = graph.size(); id-- > 0;) {
    const ir::Tensor& tensor = graph[id];
    const bool is_free = only_rearranges(tensor) || (ir::widens(graph, tensor) && !for_library[id]);
    stored[id] = !tensor.is_number &&
                 (stored[id] || !ir::can_be_inlined(tensor) || !tensor.hand_schedule.empty() ||
                  tensor.pass == ir::Pass::Saved || (!is_free && (for_library[id] || users[id] > 1)));
    if (tensor.in_peer_kernel) stored[id] = tensor.is_member_of_peer_kernel();
    if (ir::is_later_result(tensor)) continue;
    const ir::Execution execution = ir::execution_of(tensor);
    for (const TensorId operand : tensor.operands) {
      users[operand] += is_free && !stored[id] ? std::min(users[id], 2) : 1;
      if (execution == ir::Execution::Library || execution == ir::Execution::Collective ||
          (!stored[id] && for_library[id]))
        for_library[operand] = true;
    }
  }
  return stored;
}

class TaskFinder {
 public:
  TaskFinder(const ir::Graph& graph, const sharding::Traffic& traffic, const LinkModel& links)
      : graph_(graph),
        traffic_(traffic),
        stored_(forecast_stored(graph)),
        loads_(graph.size()),
        elements_(graph.size()),
        maker_(graph.size(), -1),
        readers_(graph.size()),
        tasks_{.links = links, .bytes = std::vector<double>(graph.size())} {}

  TaskGraph run() && {
    for (const ir::OutputDeclaration& output : graph_.outputs)
      outputs_[output.tensor] = output.into ? graph_.inputs[*output.into].tensor : output.tensor;
    for (TensorId id = 0; id < graph_.size(); ++id) visit(id);
    for (const auto& [output, place] : outputs_) {
      if (place != output) follow_readers(output, place);
    }
    for (TaskId id = 0; id < tasks_.size(); ++id) price(id);
    return std::move(tasks_);
  }

 private:
  void visit(TensorId id) {
    check_interrupt();
    const ir::Tensor& tensor = graph_[id];
    std::vector<TensorId> reads;
    for (const TensorId operand : tensor.operands)
      std::ranges::copy(loads_[operand], std::back_inserter(reads));
    std::ranges::sort(reads);
    reads.erase(std::unique(reads.begin(), reads.end()), reads.end());
    if (!stored_[id] && reads.size() <= kMostReads) {
      loads_[id] = std::move(reads);
      return;
    }
    loads_[id] = {id};
    elements_[id] = piece_of(id);
    if (tensor.as<ir::Input>() != nullptr) return;
    const bool is_in_ring = tasks_.size() > 0 && tasks_.all.back().kind == Task::Kind::Library &&
                            continues_ring(graph_, tasks_.all.back().results, id);
    const TaskId task = is_in_ring || ir::is_later_result(tensor)
                            ? tasks_.size() - 1
                            : kernel_to_join(id, reads).value_or(tasks_.size());
    if (task == tasks_.size()) {
      const bool is_library = ir::execution_of(tensor) == ir::Execution::Library;
      if (is_library) last_library_ = task;
      tasks_.all.push_back({.kind = is_library ? Task::Kind::Library : Task::Kind::Kernel,
                            .crews = {crew_of(tensor), crew_of(tensor)}});
    }
    tasks_[task].results.push_back(id);
    for (const TensorId read : reads) {
      if (maker_[read] == task || std::ranges::count(tasks_[task].reads, read) > 0) continue;
      tasks_[task].reads.push_back(read);
      if (maker_[read] >= 0) tasks_[task].needs.push_back(maker_[read]);
      readers_[read].push_back(task);
    }
    maker_[id] = task;
    if (const auto* op = tensor.as<ir::Communicate>()) make_launch(id, op->kind);
  }

  double piece_of(TensorId id) const {
    return traffic_.largest_piece(graph_[id].shape, graph_[id].sharding.value_or(layout::Sharding{}));
  }
  double bytes_of(TensorId id) const { return elements_[id] * size_of(graph_[id].dtype); }
  double elements_visited(TensorId id) const {
    return ir::can_be_inlined(graph_[id]) ? elements_[id]
                                          : std::max(elements_[id], piece_of(graph_[id].operands[0]));
  }

  /// Fusion puts a tensor into the last kernel that it needs, if that goes over as many elements or has
  /// reduced them. A launch that was placed between the two would find nothing left to hide behind.
  std::optional<TaskId> kernel_to_join(TensorId id, std::span<const TensorId> reads) {
    if (const auto& place = graph_[id].in_peer_kernel) {
      return peer_tasks_.try_emplace(place->kernel.get(), tasks_.size()).first->second;
    }
    if (!ir::can_be_inlined(graph_[id]) && graph_[id].as<ir::Reduce>() == nullptr &&
        !ir::ordered_dim(graph_[id]))
      return std::nullopt;
    TaskId latest = -1;
    for (const TensorId read : reads) latest = std::max(latest, maker_[read]);
    if (latest < 0 || tasks_[latest].kind != Task::Kind::Kernel ||
        tasks_[latest].crews[0] != crew_of(graph_[id]))
      return std::nullopt;
    const Task& kernel = tasks_[latest];
    if (graph_[kernel.results.front()].in_peer_kernel) return std::nullopt;
    if (graph_[id].is_in_backward_pass() && latest < last_library_ &&
        !graph_[kernel.results.front()].is_in_backward_pass())
      return std::nullopt;
    if (kernel.results.size() + kernel.reads.size() > kMostTensorsInKernel) return std::nullopt;
    if (const auto output = outputs_.find(id); output != outputs_.end()) {
      if (std::ranges::any_of(readers_[output->second], [&](TaskId reader) { return reader > latest; }))
        return std::nullopt;
    }
    const double visited = elements_visited(id);
    const bool fits =
        visited == elements_visited(kernel.results.front()) ||
        std::ranges::any_of(kernel.results, [&](TensorId other) { return elements_[other] == visited; });
    return fits ? std::optional(latest) : std::nullopt;
  }

  /// A result that only its own kernel reads is never stored.
  void price(TaskId id) {
    Task& task = tasks_[id];
    double bytes = 0;
    for (const TensorId result : task.results) {
      if (!outputs_.contains(result) && readers_[result].empty() && !ir::is_factored_call(graph_[result]))
        continue;
      bytes += bytes_of(result);
      if (!outputs_.contains(result)) tasks_.bytes[result] = bytes_of(result);
    }
    if (!task.computes()) return;
    const TensorId first = task.results.front();
    if (const auto& place = graph_[first].in_peer_kernel) {
      task.seconds = place->kernel->predicted_seconds;
      return;
    }
    if (ir::is_factored_call(graph_[first])) {
      task.seconds = seconds_of_call(task.results);
      return;
    }
    if (const auto seconds = seconds_as_ring(graph_, task.results, traffic_, tasks_.links)) {
      task.seconds = *seconds;
      return;
    }
    const bool is_library = task.kind == Task::Kind::Library;
    const double most_read = is_library ? std::numeric_limits<double>::infinity() : elements_visited(first);
    for (const TensorId read : task.reads)
      bytes += std::min(most_read, elements_[read]) * size_of(graph_[read].dtype);
    task.seconds = is_library ? cost::matmul_seconds(tasks_.links, flops_of(first), bytes,
                                                     graph_[graph_[first].operands[0]].dtype)
                              : cost::kernel_seconds(tasks_.links, bytes);
  }

  double seconds_of_call(const std::vector<TensorId>& results) const {
    std::vector<layout::Sharding> shardings;
    for (const std::vector<TensorId>* arguments : {&graph_[results.front()].operands, &results}) {
      for (const TensorId id : *arguments)
        shardings.push_back(graph_[id].sharding.value_or(layout::Sharding{}));
    }
    return cost::call_seconds(tasks_.links,
                              sharding::forecast_call(graph_, results.front(), shardings, traffic_));
  }

  double flops_of(TensorId matmul) const {
    const ir::Tensor& left = graph_[graph_[matmul].operands[0]];
    return 2 * elements_[matmul] * traffic_.largest_matrix(left.shape, sharding::sharding_of(left)).columns;
  }

  /// Turns the tensor's task, which is the last so far, into a Start, and adds its Wait.
  void make_launch(TensorId id, ir::CommunicationKind kind) {
    const TaskId start_id = maker_[id]++;
    Task& start = tasks_[start_id];
    const TensorId source = graph_[id].operands[0];
    const cost::Communication communication = traffic_.communication(
        kind, graph_[id].shape, graph_[id].dtype, layout::effective(sharding::sharding_of(graph_[source])),
        layout::effective(sharding::sharding_of(graph_[id])), tasks_.links);
    start.kind = Task::Kind::Start;
    start.communications = {communication};
    start.partner = maker_[id];
    start.crews[0] = crew_of(graph_[source]);
    start.seconds = cost::communication_seconds(tasks_.links, communication);
    start.latency = start.seconds - cost::seconds_on_the_wire(tasks_.links, communication);
    start.message_bytes = std::max(elements_[id], piece_of(source)) * size_of(graph_[id].dtype);
    for (const TensorId read : start.reads) readers_[read].push_back(start.partner);
    tasks_.all.push_back({.kind = Task::Kind::Wait,
                          .reads = start.reads,
                          .needs = {start_id},
                          .partner = start_id,
                          .crews = start.crews});
  }

  /// An output that overwrites an input would take a copy if it overtook a reader of the old value.
  void follow_readers(TensorId output, TensorId input) {
    if (maker_[output] < 0) return;
    const Task& last = tasks_[maker_[output]];
    const TaskId writer = last.computes() ? maker_[output] : last.partner;
    std::ranges::copy_if(readers_[input], std::back_inserter(tasks_[writer].needs),
                         [&](TaskId reader) { return reader < writer; });
  }

  /// A mesh joins the first crew that has one of its devices.
  int crew_of(const ir::Tensor& tensor) {
    const layout::Mesh* mesh = tensor.sharding ? tensor.sharding->mesh.get() : nullptr;
    if (mesh == nullptr) return 0;
    const auto [entry, is_new] = mesh_crews_.try_emplace(mesh);
    if (!is_new) return entry->second;
    const auto known =
        std::ranges::find_if(mesh->devices, [&](int rank) { return rank_crews_.contains(rank); });
    entry->second = known != mesh->devices.end() ? rank_crews_.at(*known) : crew_count_++ % kMostCrews;
    for (const int rank : mesh->devices) rank_crews_.emplace(rank, entry->second);
    return entry->second;
  }

  const ir::Graph& graph_;
  const sharding::Traffic& traffic_;
  // These five are by tensor.
  std::vector<bool> stored_;
  std::vector<std::vector<TensorId>> loads_;  ///< the stored tensors that a user of it reads
  std::vector<double> elements_;              ///< of its piece, if it is stored
  std::vector<TaskId> maker_;                 ///< the task after which it is there
  std::vector<std::vector<TaskId>> readers_;
  std::map<TensorId, TensorId> outputs_;  ///< each with the input that it overwrites, or else itself
  std::unordered_map<const layout::Mesh*, int> mesh_crews_;
  std::unordered_map<int, int> rank_crews_;
  std::unordered_map<const ir::PeerKernel*, TaskId> peer_tasks_;
  TaskId last_library_ = -1;
  int crew_count_ = 0;
  TaskGraph tasks_;
};

}  // namespace

TaskGraph find_tasks(const ir::Graph& graph, const sharding::Traffic& traffic, const LinkModel& links) {
  return TaskFinder(graph, traffic, links).run();
}

}  // namespace meshfuse::overlap
