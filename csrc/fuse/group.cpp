// Turns the agenda's tasks into steps:
//
//   1. Each node joins the group that `Grouping` finds for it, or starts one. A reduction that its kernel
//      cannot finish is factored in two: the kernel stores states, and their merge is added as a new node.
//   2. Once every kernel has its frame, the numbers of blocks that share its reductions are settled.
//   3. Kernels that are nearly all launch are folded into their neighbours.
//   4. Tensors are renumbered, those that another step reads get buffers, and each group becomes a step.
#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "dataflow/kernel_problem.h"
#include "fuse/fold_small_kernels.h"
#include "fuse/grouping.h"
#include "fuse/passes.h"
#include "fuse/totals.h"
#include "layout/memory_order.h"
#include "schedule/scopes.h"
#include "schedule/tile_scopes.h"

namespace meshfuse::fuse {
namespace {

using ir::TensorId;
using Role = dataflow::Member::Role;

/// The entries of `of` whose extents are not 1.
std::vector<Expr> without_unit_dims(std::span<const Expr> of, std::span<const Expr> extents) {
  std::vector<Expr> kept;
  for (size_t d = 0; d < extents.size(); ++d) {
    if (extents[d] != 1) kept.push_back(of[d]);
  }
  return kept;
}

/// Whether `user` has one element for each result of the reduction, and reads just that one.
bool finishes(const ir::Graph& graph, const Node& user, const Node& reduction) {
  layout::LocalLayout results = graph[reduction.tensor].layout();
  if (ir::field_count(graph[reduction.tensor].as<ir::Reduce>()->kind) > 1) results.dims.pop_back();
  const layout::Shape extents = results.extents();
  if (without_unit_dims(extents, extents) != without_unit_dims(user.extents, user.extents)) return false;
  return std::ranges::all_of(user.reads, [&](const Node::Read& read) {
    if (read.tensor != reduction.tensor) return true;
    std::vector<Expr> at;
    for (const layout::LocalDim& dim : results.dims) at.push_back(dim.to_local(read.at[at.size()]));
    return without_unit_dims(at, extents) == without_unit_dims(user.variables, user.extents);
  });
}

/// The new id of each tensor, once those that were added for a reduction stand before it.
std::vector<TensorId> operands_first(const ir::Graph& graph) {
  std::vector<TensorId> new_ids(graph.size(), -1);
  TensorId next = 0;
  const auto number = [&](const auto& self, TensorId id) -> void {
    if (new_ids[id] >= 0) return;
    for (const TensorId operand : graph[id].operands) self(self, operand);
    new_ids[id] = next++;
  };
  for (TensorId id = 0; id < graph.size(); ++id) number(number, id);
  return new_ids;
}

/// Makes the reduction a merge of a new tensor of states, which it returns. That reduces only the `first`
/// dims, and for each of `blocks` if there are any. A sum of [8, 32, 10] to [32], first over dim 0 in 5
/// blocks, has states of [5, 32, 10], and their merge is over dims 0 and 2.
TensorId factor_reduction(ir::Graph& graph, TensorId id, const std::vector<bool>& first,
                          const std::optional<Expr>& blocks) {
  ir::Tensor states = graph[id];
  const ir::Tensor& operand = graph[states.operands[0]];
  auto& reduce = std::get<ir::Reduce>(states.op);
  ir::Reduce merge{.kind = reduce.kind, .merges_states = true};
  const auto keep_apart = [&](int dim, const Expr& extent, const std::vector<layout::Cut>& cuts) {
    merge.dims.push_back(dim);
    states.shape.insert(states.shape.begin() + dim, extent);
    if (!states.sharding) return;
    states.sharding->dims.insert(states.sharding->dims.begin() + dim, cuts);
    for (const layout::Cut& cut : cuts) std::erase(states.sharding->partial, cut.axis);
  };
  if (blocks) keep_apart(0, *blocks, {});
  for (int d = 0, kept = blocks ? 1 : 0; d < std::ssize(first); ++d) {
    if (first[d]) continue;
    if (std::erase(reduce.dims, d) > 0)
      keep_apart(kept, operand.shape[d],
                 operand.sharding ? operand.sharding->dims[d] : std::vector<layout::Cut>());
    ++kept;
  }
  reduce.per_block = blocks.has_value();
  states.name.clear();
  const TensorId added = graph.add(std::move(states));
  graph[id].op = std::move(merge);
  graph[id].operands = {added};
  return added;
}

dataflow::Frame with_counts(const dataflow::Frame& frame, const Substitution& counts) {
  dataflow::Frame counted;
  for (const dataflow::Frame::Run& run : frame.runs)
    counted.append(substitute(run.extent, counts), run.reduced);
  return counted;
}

/// The tensors in memory that lie behind a `cat` in some member's expression, and that the step does not
/// read. `reads` is ascending.
std::vector<TensorId> find_never_loaded(const host::Program& program, const dataflow::KernelSegment& segment,
                                        std::span<const TensorId> reads) {
  std::vector<TensorId> found;
  std::set<std::pair<TensorId, bool>> seen;
  const auto look_behind = [&](const auto& self, TensorId user, bool is_behind_cat) -> void {
    is_behind_cat = is_behind_cat || program.graph[user].as<ir::Concat>() != nullptr;
    for (const TensorId operand : program.graph[user].operands) {
      if (program.graph[operand].is_number || !seen.emplace(operand, is_behind_cat).second) continue;
      if (!program.memory.contains(operand)) {
        self(self, operand, is_behind_cat);
      } else if (is_behind_cat && !std::ranges::binary_search(reads, operand)) {
        found.push_back(operand);
      }
    }
  };
  for (const dataflow::Member& member : segment.members) look_behind(look_behind, member.tensor, false);
  return found;
}

class KernelFormer {
 public:
  KernelFormer(Agenda& agenda, const Target& target, Guards& guards)
      : agenda_(agenda),
        program_(agenda.program),
        graph_(program_.graph),
        memory_(program_.memory),
        target_(target),
        guards_(guards),
        grouping_(graph_, target, guards) {}

  void run() {
    find_reductions_by_hand();
    for (const std::vector<TensorId>& terms : reductions_in_totals(graph_)) {
      for (const TensorId term : terms) total_of_[term] = terms.front();
    }
    for (auto& task : agenda_.tasks) {
      if (auto* step = std::get_if<host::Step>(&task)) {
        add_step(std::move(*step));
      } else if (const Node& node = std::get<Node>(task); !waiting_reductions_.contains(node.tensor)) {
        for (const Node::Read& read : node.reads) add_waiting_merges(read.tensor);
        add_node(refreshed(node));
      }
    }
    std::vector<int> sequence(grouping_.groups().size());
    std::iota(sequence.begin(), sequence.end(), 0);
    std::ranges::sort(sequence, {}, [&](int group) { return grouping_.groups()[group].time; });
    count_blocks(sequence);
    if (target_.folds_small_kernels) fold_small_kernels(grouping_.groups(), sequence, program_, guards_);
    list_steps(sequence, renumber());
  }

 private:
  /// A hand schedule on the result of `mean`, say, is on a division. The sum must then run in the same loops.
  void find_reductions_by_hand() {
    if (std::ranges::all_of(graph_.tensors,
                            [](const ir::Tensor& tensor) { return tensor.hand_schedule.empty(); }))
      return;
    // A null reader is a kernel among peers, which has no node.
    std::unordered_map<TensorId, std::unordered_set<const Node*>> readers;
    for (const auto& task : agenda_.tasks) {
      const auto* step = std::get_if<host::Step>(&task);
      if (const auto* launch = step != nullptr ? step->as<host::Launch>() : nullptr) {
        for (const TensorId read : loaded_by(launch->segment)) readers[read].insert(nullptr);
      }
      const Node* node = std::get_if<Node>(&task);
      for (size_t i = 0; node != nullptr && i < node->reads.size(); ++i)
        readers[node->reads[i].tensor].insert(node);
    }
    for (const auto& task : agenda_.tasks) {
      const Node* reduction = std::get_if<Node>(&task);
      if (reduction == nullptr || !is_reduction(reduction->tensor) || reduction->stands_alone) continue;
      const std::unordered_set<const Node*>& users = readers[reduction->tensor];
      if (memory_[reduction->tensor].buffer || users.size() != 1 || users.contains(nullptr)) continue;
      const Node& user = **users.begin();
      if (graph_[user.tensor].hand_schedule.empty() || is_reduction(user.tensor) ||
          !finishes(graph_, user, *reduction))
        continue;
      if (reduction_of_.emplace(user.tensor, reduction).second) waiting_reductions_.insert(reduction->tensor);
    }
  }

  bool is_reduction(TensorId id) const { return graph_[id].as<ir::Reduce>() != nullptr; }

  /// The node's orders follow what it reads, which its kernel may have laid out anew.
  Node refreshed(const Node& node) const {
    if (std::ranges::none_of(node.reads,
                             [&](const Node::Read& read) { return laid_out_anew_.contains(read.tensor); }))
      return node;
    Node fresh = Node::of(graph_, memory_, guards_, node.tensor, node.scatters);
    if (agenda_.fixed_layouts.contains(node.tensor)) fresh.write_as_placed(graph_, memory_, guards_);
    fresh.reduced = node.reduced;
    fresh.stands_alone = node.stands_alone;
    fresh.scope = node.scope;
    fresh.avoids_row_kernels = node.avoids_row_kernels;
    fresh.normalizes = node.normalizes;
    return fresh;
  }

  std::vector<TensorId> loaded_by(const dataflow::KernelSegment& segment) const {
    std::vector<TensorId> loaded;
    for (const dataflow::Access& access : dataflow::KernelProblem(graph_, memory_, segment).accesses) {
      if (!access.is_store) loaded.push_back(access.tensor);
    }
    return loaded;
  }

  void add_peer_kernel(dataflow::KernelSegment segment) {
    for (const TensorId read : loaded_by(segment)) add_waiting_merges(read);
    std::vector<TensorId> members;
    for (const dataflow::Member& member : segment.members) members.push_back(member.tensor);
    const int index = grouping_.add_library_call(members, loaded_by(segment));
    Group& group = grouping_.groups()[index];
    group.segment = std::move(segment);
    group.starter = members.front();
    group.separation = {.reason = "the ranks have agreed on what it computes, since it talks to its peers"};
  }

  void add_step(host::Step step) {
    if (auto* launch = std::get_if<host::Launch>(&step.work))
      return add_peer_kernel(std::move(launch->segment));
    const auto tensors_of = [&](std::span<const host::Region> regions) {
      std::vector<TensorId> tensors;
      for (const host::Region& region : regions) tensors.push_back(program_.buffers()[region.buffer].tensor);
      return tensors;
    };
    const int group = grouping_.add_library_call(tensors_of(step.writes), tensors_of(step.reads));
    steps_.emplace(group, std::move(step));
  }

  void join(const Node& node, const Grouping::Fit& fit) {
    grouping_.join(node, fit);
    if (node.scatters || agenda_.fixed_layouts.contains(node.tensor)) return;
    std::vector<int> order = node.result_order(graph_, fit.member.order);
    if (order == memory_[node.tensor].allocation.order) return;
    memory_.set_order(node.tensor, std::move(order));
    laid_out_anew_.insert(node.tensor);
  }

  void add_node(Node node) {
    const auto reduction = reduction_of_.find(node.tensor);
    if (reduction != reduction_of_.end()) return add_by_hand(refreshed(*reduction->second), &node);
    if (node.stands_alone && is_reduction(node.tensor)) return add_by_hand(std::move(node), nullptr);

    // A total's merge costs no further launch, and a cluster would keep the term out of its fellows' batch.
    if (total_of_.contains(node.tensor) && is_reduction(node.tensor) &&
        !graph_[node.tensor].as<ir::Reduce>()->merges_states &&
        guards_.holds(lt(schedule::kMaxLoneReduction, product(node.extents))))
      node.scope = dataflow::Scope::Grid;
    const auto found = node.scatters       ? grouping_.find_fit_of_scatter(node)
                       : node.stands_alone ? std::nullopt
                                           : grouping_.find_fit(node);
    const Grouping::Fit fit = found ? *found : grouping_.new_group(node, !node.stands_alone);
    if (!fit.member.reduces()) return join(node, fit);
    if (fit.first_step) node = *fit.first_step;
    const Group& group = grouping_.groups()[fit.group];
    const bool stays = fit.rows == Grouping::Fit::Rows::Stay;
    const bool spans_grid = fit.in_tiles
                                ? fit.across_tiles
                                : fit.member.role == Role::CrossReduction ||
                                      (stays && (group.reduces() ? group.row_blocks.has_value()
                                                                 : node.scope == dataflow::Scope::Grid));
    if (spans_grid ||
        std::ranges::count(node.reduced, true) < std::ssize(graph_[node.tensor].as<ir::Reduce>()->dims))
      return add_in_two_steps(std::move(node), fit, spans_grid);
    join(node, fit);
  }

  /// The kept dims go first, in their own order, as the hand schedule's first loops do.
  void add_by_hand(Node reduction, const Node* user) {
    reduction.stands_alone = true;
    reduction.write_order = layout::row_major_order(reduction.extents.size());
    std::ranges::stable_partition(reduction.write_order, [&](int d) { return !reduction.reduced[d]; });
    const Grouping::Fit fit = grouping_.new_group(reduction, false);
    join(reduction, fit);
    if (user != nullptr)
      join(*user, {fit.group, {user->tensor, Role::Rows, layout::row_major_order(user->extents.size())}});
  }

  /// Factors a reduction in two: the node's kernel stores states, and a merge of those takes its place.
  void add_in_two_steps(Node node, Grouping::Fit fit, bool per_block) {
    const TensorId id = node.tensor;
    Group& group = grouping_.groups()[fit.group];
    std::optional<Expr>& blocks =
        fit.member.role == Role::CrossReduction ? group.cross_blocks : group.row_blocks;
    if (per_block && !blocks) blocks = Expr::parameter("blocks", {.min = 1});
    const bool leaves_dims =
        std::ranges::count(node.reduced, true) < std::ssize(graph_[id].as<ir::Reduce>()->dims);
    const int64_t likely_blocks =
        per_block && leaves_dims
            ? schedule::blocks_per_reduction(node.frame(fit.member.order),
                                             group.normalizes || node.normalizes, target_, guards_)
            : 1;
    node.tensor = fit.member.tensor =
        factor_reduction(graph_, id, node.reduced, per_block ? blocks : std::nullopt);
    if (group.starter == id) group.starter = node.tensor;
    grouping_.join(node, fit);

    std::vector<int> order = dataflow::result_order(graph_, fit.member);
    if (per_block) order.insert(order.begin(), 0);
    if (std::ssize(order) < graph_[node.tensor].rank())
      order.insert(order.begin(), graph_[node.tensor].rank() - 1);
    memory_.place(node.tensor, {.order = std::move(order)});
    if (per_block && fit.member.role == Role::RowReduction && graph_[node.tensor].rank() == 1 &&
        total_of_.contains(id)) {
      graph_[node.tensor].shape[0] = count_row_blocks(group);
      return waiting_merges_[total_of_.at(id)].push_back(id);
    }
    Node merge = Node::of(graph_, memory_, guards_, id, false);
    merge.normalizes = node.normalizes;
    // A state for each block is few enough for one block to merge, unless whole dims are left to it too.
    if (leaves_dims) {
      const dataflow::Frame frame = merge.frame(merge.write_order);
      merge.scope =
          schedule::scope_of_merge(per_block ? with_counts(frame, {{*blocks, likely_blocks}}) : frame,
                                   merge.normalizes, target_, guards_);
    }
    add_node(std::move(merge));
  }

  /// The merges of one total's terms wait until one of those is read, so that one kernel can do them all.
  void add_waiting_merges(TensorId read) {
    const auto total = total_of_.find(read);
    if (total == total_of_.end()) return;
    std::vector<TensorId> merges = std::exchange(waiting_merges_[total->second], {});
    if (merges.empty()) return;
    std::ranges::sort(merges);
    if (merges.size() > 1) share_one_merge(graph_, merges);
    for (const TensorId merge : std::span(merges).first(merges.size() - 1)) {
      memory_.forget(merge);
      laid_out_anew_.insert(merge);
    }
    add_node(Node::of(graph_, memory_, guards_, merges.back(), false));
  }

  /// The first answer holds, even if the group's frame changes later, since a shape may already rely on it.
  Expr count_row_blocks(const Group& group) {
    const auto [count, is_new] = block_counts_.try_emplace(*group.row_blocks);
    if (!is_new) return count->second;
    count->second =
        group.segment.reduces_in_tiles
            ? schedule::blocks_across_tiles(group.frame_of_states(graph_).value(), target_, guards_)
            : schedule::blocks_per_reduction(group.segment.frame, group.normalizes, target_, guards_);
    return count->second;
  }

  /// How many blocks share a reduction depends on the frame that its kernel has ended up with.
  void count_blocks(std::span<const int> sequence) {
    for (const int index : sequence) {
      Group& group = grouping_.groups()[index];
      group.segment.frame = with_counts(group.segment.frame, block_counts_);
      if (group.row_blocks) count_row_blocks(group);
      if (group.cross_blocks) {
        block_counts_[*group.cross_blocks] =
            schedule::blocks_per_cross_reduction(group.segment.frame, group.segment.batches(),
                                                 group.count(Role::CrossReduction), target_, guards_);
      }
      for (const dataflow::Member& member : group.segment.members) {
        const auto* reduce = graph_[member.tensor].as<ir::Reduce>();
        if (reduce != nullptr && reduce->per_block)
          graph_[member.tensor].shape[0] = substitute(graph_[member.tensor].shape[0], block_counts_);
      }
    }
  }

  std::vector<TensorId> renumber() {
    std::vector<TensorId> new_ids = operands_first(graph_);
    std::vector<ir::Tensor> tensors(graph_.size());
    for (TensorId id = 0; id < graph_.size(); ++id) {
      for (TensorId& operand : graph_[id].operands) operand = new_ids[operand];
      tensors[new_ids[id]] = std::move(graph_[id]);
    }
    graph_.tensors = std::move(tensors);
    graph_.redirect(new_ids);
    memory_.renumber(graph_, new_ids);
    return new_ids;
  }

  host::Step launch_of(Group& group, std::span<const TensorId> new_ids) const {
    const Separation& why = group.separation;
    host::Launch launch{
        std::move(group.segment),
        fmt::format("{} starts a kernel: {}{}", graph_.label(new_ids[group.starter]),
                    why.needs ? "it needs " + graph_.label(new_ids[*why.needs]) : "", why.reason)};
    host::Step step;
    for (dataflow::Member& member : launch.segment.members) {
      member.tensor = new_ids[member.tensor];
      if (!memory_[member.tensor].buffer) continue;
      step.writes.push_back(program_.region_of(member.tensor));
      if (member.role == Role::Scatter) step.reads.push_back(step.writes.back());
    }
    const std::vector<TensorId> reads = reads_of(group, new_ids);
    for (const TensorId read : reads) step.reads.push_back(program_.region_of(read));
    launch.segment.never_loaded = find_never_loaded(program_, launch.segment, reads);
    step.work = std::move(launch);
    return step;
  }

  static std::vector<TensorId> reads_of(const Group& group, std::span<const TensorId> new_ids) {
    std::vector<TensorId> reads;
    for (const TensorId read : group.reads) reads.push_back(new_ids[read]);
    std::ranges::sort(reads);
    return reads;
  }

  void list_steps(std::span<const int> sequence, std::span<const TensorId> new_ids) {
    // Only now is it known which members some other step reads, and so must be stored.
    for (const int index : sequence) {
      for (const TensorId read : reads_of(grouping_.groups()[index], new_ids))
        memory_.require_buffer(graph_, read);
    }
    for (const int index : sequence) {
      Group& group = grouping_.groups()[index];
      if (!group.segment.members.empty()) program_.steps.push_back(launch_of(group, new_ids));
      const auto step = steps_.find(index);
      if (step == steps_.end()) continue;
      if (auto* call = std::get_if<host::LibraryCall>(&step->second.work))
        call->tensor = new_ids[call->tensor];
      if (auto* copy = std::get_if<host::Copy>(&step->second.work)) copy->tensor = new_ids[copy->tensor];
      if (auto* collective = std::get_if<host::Collective>(&step->second.work)) {
        for (host::Collective::Part& part : collective->parts) part.tensor = new_ids[part.tensor];
      }
      program_.steps.push_back(std::move(step->second));
    }
  }

  Agenda& agenda_;
  host::Program& program_;
  ir::Graph& graph_;
  dataflow::MemoryMap& memory_;
  const Target& target_;
  Guards& guards_;
  Grouping grouping_;
  std::unordered_map<int, host::Step> steps_;  ///< those that are no kernels, by group
  std::unordered_set<TensorId> laid_out_anew_;
  std::unordered_map<TensorId, const Node*> reduction_of_;  ///< by the tensor whose hand schedule it runs in
  std::unordered_set<TensorId> waiting_reductions_;
  std::unordered_map<TensorId, TensorId> total_of_;  ///< by reduction: the first one in its total
  std::unordered_map<TensorId, std::vector<TensorId>> waiting_merges_;  ///< by that
  Substitution block_counts_;
};

}  // namespace

host::Program group(Agenda agenda, const Target& target, Guards& guards) {
  KernelFormer(agenda, target, guards).run();
  return std::move(agenda.program);
}

}  // namespace meshfuse::fuse
