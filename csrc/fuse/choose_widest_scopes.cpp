// Alone, a reduction has the scope that its scheduler asks for. Reductions that go over the same tensors both
// ways, along rows and along columns, do better together:
//
//   - If the rows fit on chip, one kernel reads them once. The column reductions take Grid scope, since
//     each block then sees only its own rows.
//   - If not, the row kernel would read them again for its elements. The column kernel reads them anyway,
//     so those elements are left to it.
#include <algorithm>
#include <set>

#include "fuse/passes.h"
#include "ir/op_info.h"
#include "schedule/scopes.h"

namespace meshfuse::fuse {
namespace {

using dataflow::Frame;
using dataflow::Scope;
using ir::TensorId;

/// Whether a tensor is spread back over a larger one, as a normalization's statistics are.
std::vector<bool> broadcast_later(const ir::Graph& graph) {
  std::vector<bool> later(graph.size());
  for (TensorId id = graph.size(); id-- > 0;) {
    if (!ir::can_be_inlined(graph[id]) || (!later[id] && graph[id].as<ir::Broadcast>() == nullptr)) continue;
    for (const TensorId operand : graph[id].operands) later[operand] = true;
  }
  return later;
}

class ScopeChooser {
 public:
  ScopeChooser(Agenda& agenda, const Target& target, Guards& guards)
      : tasks_(agenda.tasks),
        program_(agenda.program),
        graph_(program_.graph),
        target_(target),
        guards_(guards) {}

  void run() {
    const std::vector<bool> normalizes = broadcast_later(graph_);
    std::vector<size_t> row_reductions;
    for (size_t task = 0; task < tasks_.size(); ++task) {
      Node* node = std::get_if<Node>(&tasks_[task]);
      if (node == nullptr) continue;
      for (const Node::Read& read : node->reads) readers_[read.tensor].push_back(task);
      if (!is_reduction(*node) || node->stands_alone) continue;
      const Frame frame = frame_of(*node);
      node->scope = schedule::widest_scope(frame, normalizes[node->tensor], target_, guards_);
      if (frame.runs.size() > 1 && frame.reduces_innermost()) row_reductions.push_back(task);
    }
    for (const size_t task : row_reductions) share_with_columns(task);
  }

 private:
  Node& node_at(size_t task) const { return std::get<Node>(tasks_[task]); }
  bool is_reduction(const Node& node) const { return graph_[node.tensor].as<ir::Reduce>() != nullptr; }
  static Frame frame_of(const Node& node) { return node.frame(node.write_order); }

  /// Whether `later` has to wait for `earlier`, or for a step between them that is no kernel.
  bool waits_for(size_t later, size_t earlier) const {
    std::unordered_set<TensorId> late{node_at(earlier).tensor};
    for (size_t task = earlier + 1; task <= later; ++task) {
      if (const auto* step = std::get_if<host::Step>(&tasks_[task])) {
        for (const host::Region& write : step->writes) late.insert(program_.buffers()[write.buffer].tensor);
      } else if (std::ranges::any_of(node_at(task).reads,
                                     [&](const Node::Read& read) { return late.contains(read.tensor); })) {
        late.insert(node_at(task).tensor);
      }
    }
    return late.contains(node_at(later).tensor);
  }

  void share_with_columns(size_t rows) {
    const Frame frame = frame_of(node_at(rows)), across = frame.crossed();
    std::set<TensorId> shared;
    std::set<size_t> columns;
    for (const Node::Read& read : node_at(rows).reads) {
      for (const size_t reader : readers_.at(read.tensor)) {
        const Node& other = node_at(reader);
        if (!is_reduction(other) || other.stands_alone || frame_of(other) != across) continue;
        if (graph_[read.tensor].layout().element_count() != frame.elements()) break;
        shared.insert(read.tensor);
        columns.insert(reader);
      }
    }
    if (columns.empty()) return;
    std::vector<TensorId> crossing;
    for (const size_t column : columns) crossing.push_back(node_at(column).tensor);
    if (schedule::can_reduce_across(frame, graph_, crossing, guards_)) {
      for (const size_t column : columns) {
        if (column < rows && !waits_for(rows, column)) node_at(column).scope = Scope::Grid;
      }
      return;
    }
    int64_t element_bytes = 0;
    for (const TensorId id : shared) element_bytes += size_of(graph_[id].dtype);
    if (node_at(rows).scope == Scope::Grid ||
        !guards_.holds(lt(target_.max_shared_bytes, frame.columns() * element_bytes)))
      return;
    shared.insert(node_at(rows).tensor);
    for (const TensorId id : shared) leave_readers_to_columns(id, frame);
  }

  void leave_readers_to_columns(TensorId id, const Frame& rows) {
    const auto is_row_reduction = [&](size_t task) {
      return is_reduction(node_at(task)) && frame_of(node_at(task)) == rows;
    };
    for (const size_t reader : readers_[id]) {
      Node& node = node_at(reader);
      if (is_reduction(node) || product(node.extents) != rows.elements()) continue;
      if (std::ranges::none_of(readers_[node.tensor], is_row_reduction)) node.avoids_row_kernels = true;
    }
  }

  std::vector<std::variant<Node, host::Step>>& tasks_;
  const host::Program& program_;
  const ir::Graph& graph_;
  const Target& target_;
  Guards& guards_;
  std::unordered_map<TensorId, std::vector<size_t>> readers_;  ///< tasks, by tensor
};

}  // namespace

Agenda choose_widest_scopes(Agenda agenda, const Target& target, Guards& guards) {
  ScopeChooser(agenda, target, guards).run();
  return agenda;
}

}  // namespace meshfuse::fuse
