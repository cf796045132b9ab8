// Splits make a tree of each dim, whose leaves are the digits of an index. A device axis takes one digit
// away:
//
//   x.split(0, 4)            n -> rounds, {4}
//   x.split(0, 3)            rounds -> rest, {3}
//   x.parallelize(1, tp)     index i is on device i / 4 % 3, which is cyclic(tp, 4)
//
// What is left of the tree, `rest` and `{4}`, is then `split(0, 4)` of the dim that a device holds. So the
// calls come apart into cuts, and steps that know nothing of devices.
#include "ops/axis_tree.h"

#include <algorithm>
#include <array>

#include "layout/memory_order.h"
#include "ops/builder.h"

namespace meshfuse::ops {
namespace {

using StepKind = layout::DomainStep::Kind;
constexpr int kNone = -1;

struct Node {
  Expr extent;
  int parent = kNone;  ///< of a part of a split
  int outer = kNone, inner = kNone;
  StepKind split = StepKind::Split;  ///< how it was split, if it was
  bool from_merge = false;           ///< somewhere above it
  std::optional<int> mesh_axis;
  int64_t devices = 1;        ///< of the device axes at or below it
  bool is_gone = false;       ///< only device axes are left of it
  bool deals_blocks = false;  ///< the first of the two splits of a cyclic shard
};

/// A call, with nodes in place of positions.
struct NodeCall {
  const AxisCall* call;
  int node = kNone, next = kNone, merged = kNone;
  std::vector<int> axes_after;
};

class AxisTree {
 public:
  AxisTree(Builder& builder, const layout::Shape& shape, const layout::Mesh* mesh,
           std::span<const AxisCall> calls)
      : builder_(builder), mesh_(mesh), rank_(static_cast<int>(shape.size())) {
    for (const Expr& extent : shape) nodes_.push_back({extent});
    std::vector<int> axes = layout::row_major_order(shape.size());
    for (const AxisCall& call : calls) replay(call, axes);
    for (size_t id = nodes_.size(); id-- > 0;) {
      Node& node = nodes_[id];
      if (node.outer == kNone) continue;
      node.devices = nodes_[node.outer].devices * nodes_[node.inner].devices;
      node.is_gone = nodes_[node.outer].is_gone && nodes_[node.inner].is_gone;
    }
  }

  AxisMeaning meaning() {
    AxisMeaning result;
    if (mesh_ != nullptr) {
      result.cuts.resize(rank_);
      for (int dim = 0; dim < rank_; ++dim) add_cuts(dim, result.cuts[dim]);
    }
    for (size_t i = calls_.size(); i-- > 0 && !result.allocation;) {
      if (calls_[i].call->sets_allocation) result.allocation = allocation_after(i);
    }
    if (!calls_.back().call->places()) result.hand_schedule = local_steps(calls_.size() - 1, false);
    return result;
  }

 private:
  int add(Node node) {
    nodes_.push_back(std::move(node));
    return static_cast<int>(nodes_.size()) - 1;
  }

  void replay(const AxisCall& call, std::vector<int>& axes) {
    const layout::DomainStep& step = call.step;
    NodeCall& replayed = calls_.emplace_back(NodeCall{&call});
    const auto take = [&](int id) {
      if (nodes_[id].mesh_axis)
        builder_.refuse("axis {} is already the device axis of {}",
                        std::ranges::find(axes, id) - axes.begin(), axis_of(id).name);
      return id;
    };
    const auto split = [&](int id) {
      replayed.node = take(id);
      const Expr rest = ceil_div(nodes_[id].extent, step.factor);
      const bool inner_is_given = step.kind == StepKind::Split;
      const int outer = add(
          {.extent = inner_is_given ? rest : step.factor, .parent = id, .from_merge = nodes_[id].from_merge});
      const int inner = add(
          {.extent = inner_is_given ? step.factor : rest, .parent = id, .from_merge = nodes_[id].from_merge});
      nodes_[id].split = step.kind;
      return std::pair{nodes_[id].outer = outer, nodes_[id].inner = inner};
    };
    const auto merge = [&](int outer, int inner) {
      replayed.node = take(outer);
      replayed.next = take(inner);
      return replayed.merged =
                 add({.extent = nodes_[outer].extent * nodes_[inner].extent, .from_merge = true});
    };
    if (!call.sets_allocation) layout::apply_step(step, axes, split, merge);
    if (!call.sets_allocation && step.kind == StepKind::Parallelize) replayed.node = take(axes[step.axis]);
    if (call.mesh_axis) {
      Node& node = nodes_[replayed.node];
      node.mesh_axis = call.mesh_axis;
      node.devices = axis_of(replayed.node).size;
      node.is_gone = true;
      if (node.from_merge) refuse(replayed.node, "it comes from a merge, and a shard cuts one dim");
    }
    replayed.axes_after = axes;
  }

  const layout::MeshAxis& axis_of(int id) const { return mesh_->axes[nodes_[id].mesh_axis.value()]; }
  bool is_outer(int id) const { return nodes_[nodes_[id].parent].outer == id; }

  [[noreturn]] void refuse(int id, std::string_view why) const {
    builder_.refuse("an axis of {} cannot be the device axis of {}={}: {}",
                    builder_.describe(nodes_[id].extent), axis_of(id).name, axis_of(id).size, why);
  }

  /// Whether it is all that a device holds of a dim: the dim, or the chunk that a device axis leaves of that.
  bool is_whole_share(int id) const {
    const int parent = nodes_[id].parent;
    if (parent == kNone) return true;
    return !is_outer(id) && nodes_[parent].split == StepKind::OuterSplit &&
           nodes_[nodes_[parent].outer].mesh_axis && is_whole_share(parent);
  }

  /// Outermost digit first, so that each cut leaves the weights of the later ones as they were.
  void add_cuts(int id, std::vector<layout::Cut>& cuts) {
    if (nodes_[id].mesh_axis) cuts.push_back(cut_of(id));
    if (nodes_[id].outer == kNone) return;
    add_cuts(nodes_[id].outer, cuts);
    add_cuts(nodes_[id].inner, cuts);
  }

  layout::Cut cut_of(int id) {
    const int axis = nodes_[id].mesh_axis.value(), parent = nodes_[id].parent;
    const bool of_outer_split =
        parent != kNone && nodes_[parent].split == StepKind::OuterSplit && is_outer(id);
    const int grandparent = parent == kNone ? kNone : nodes_[parent].parent;
    const bool in_the_middle = grandparent != kNone && nodes_[parent].split == StepKind::Split &&
                               nodes_[grandparent].split == StepKind::Split &&
                               is_outer(id) != is_outer(parent);
    if (parent != kNone && !of_outer_split && !in_the_middle)
      refuse(id, "it is not a whole dim, the outer half of an outer_split, or the middle of two splits");
    if (!builder_.unify(nodes_[id].extent, axis_of(id).size)) refuse(id, "their sizes differ");
    if (parent == kNone || (of_outer_split && is_whole_share(parent))) return {axis};
    if (in_the_middle) nodes_[grandparent].deals_blocks = true;
    return digit_cut(id);
  }

  /// For a device axis below other splits. It is the digit `i / weight % devices` of the index only if it
  /// goes round a whole number of times within each of them.
  layout::Cut digit_cut(int id) {
    const int parent = nodes_[id].parent;
    const int64_t devices = axis_of(id).size;
    Expr weight = is_outer(id) ? nodes_[nodes_[parent].inner].extent : 1;
    Expr round = weight * devices;  // in units of the node that the walk has reached
    bool is_outermost = is_outer(id);
    int top = parent;
    for (; !is_whole_share(top); top = nodes_[top].parent) {
      const Node& above = nodes_[nodes_[top].parent];
      if (above.split != StepKind::Split)
        refuse(id, "it lies within an outer_split that makes no device axis");
      if (is_outer(top)) {
        weight = weight * nodes_[above.inner].extent;
        round = round * nodes_[above.inner].extent;
      } else if (nodes_[top].extent % round != 0) {
        refuse(id, "a split above it leaves a remainder");
      }
      is_outermost = is_outermost && is_outer(top);
    }
    if (!is_outermost) return {nodes_[id].mesh_axis.value(), weight};

    Expr grain = devices;
    for (int node = parent; node != top; node = nodes_[node].parent)
      grain = grain * nodes_[nodes_[nodes_[node].parent].inner].extent;
    for (; nodes_[top].parent != kNone; top = nodes_[top].parent)
      grain = grain * nodes_[nodes_[nodes_[top].parent].outer].extent;
    if (!builder_.assume(eq(nodes_[top].extent % grain, 0), "a dim that its devices share in whole blocks"))
      refuse(id, fmt::format("it cuts blocks of a dim of {}, which is no multiple of {}; make the device "
                             "axis before the blocks",
                             builder_.describe(nodes_[top].extent), to_string(grain)));
    return {nodes_[id].mesh_axis.value()};
  }

  /// The node that stands for `id` once the splits that only make device axes are left out.
  int remainder_of(int id) const {
    const Node& node = nodes_[id];
    if (node.outer == kNone || node.is_gone) return id;
    return nodes_[node.outer].is_gone   ? remainder_of(node.inner)
           : nodes_[node.inner].is_gone ? remainder_of(node.outer)
                                        : id;
  }

  std::vector<int> local_axes(std::span<const int> axes) const {
    std::vector<int> local;
    for (const int id : axes) {
      if (!nodes_[id].is_gone) local.push_back(remainder_of(id));
    }
    return local;
  }

  /// Steps from a device's dims to its axes after call number `last`. In memory, the rounds and the blocks of
  /// a cyclic shard stay one compact dim unless something comes between them.
  std::vector<layout::DomainStep> local_steps(size_t last, bool in_memory) const {
    std::vector<layout::DomainStep> steps;
    std::vector<int> axes, wanted = local_axes(calls_[last].axes_after);
    std::string origin = in_memory ? "" : calls_[last].call->step.origin;
    const auto position = [&](int id) {
      return static_cast<int>(std::ranges::find(axes, remainder_of(id)) - axes.begin());
    };
    const auto bring_to_front = [&](const std::vector<int>& first) {
      std::vector<int> order(first.size());
      std::ranges::transform(first, order.begin(), position);
      for (int at = 0; at < std::ssize(axes); ++at) {
        if (std::ranges::count(order, at) == 0) order.push_back(at);
      }
      if (std::ranges::is_sorted(order)) return;
      const std::vector<int> before = axes;
      std::ranges::transform(order, axes.begin(), [&](int at) { return before[at]; });
      steps.push_back({.kind = StepKind::Reorder, .order = std::move(order), .origin = origin});
    };
    const auto merge = [&](int outer, int inner, int merged) {
      if (position(inner) != position(outer) + 1) bring_to_front({outer, inner});
      const int at = position(outer);
      steps.push_back({.kind = StepKind::Merge, .axis = at, .origin = origin});
      axes[at] = remainder_of(merged);
      axes.erase(axes.begin() + at + 1);
    };

    // A dim that lies wholly across devices has one element here, and no axis of its own.
    for (int dim = 0; dim < rank_; ++dim) axes.push_back(remainder_of(dim));
    const std::vector<int> held = local_axes(axes);
    if (held.empty()) return {};
    for (int dim = 0; dim < rank_; ++dim) {
      if (nodes_[dim].is_gone) merge(dim, held.front(), held.front());
    }
    for (const NodeCall& replayed : std::span(calls_).first(last + 1)) {
      layout::DomainStep step = replayed.call->step;
      if (replayed.node == kNone || nodes_[replayed.node].is_gone) continue;
      if (step.kind == StepKind::Merge) {
        merge(replayed.node, replayed.next, replayed.merged);
        continue;
      }
      if (step.kind == StepKind::Parallelize ? in_memory : remainder_of(replayed.node) != replayed.node)
        continue;
      step.axis = position(replayed.node);
      if (step.kind != StepKind::Parallelize) {
        const Node& whole = nodes_[replayed.node];
        const std::array parts{remainder_of(whole.outer), remainder_of(whole.inner)};
        if (const auto together = std::ranges::search(wanted, parts);
            in_memory && whole.deals_blocks && !together.empty()) {
          wanted.erase(together.begin() + 1);
          axes[step.axis] = parts[0];
          continue;
        }
        step.factor /= nodes_[step.kind == StepKind::Split ? whole.inner : whole.outer].devices;
        axes[step.axis] = parts[1];
        axes.insert(axes.begin() + step.axis, parts[0]);
      }
      if (in_memory) step.origin.clear();
      steps.push_back(std::move(step));
    }
    bring_to_front(wanted);
    // Even loops that end as they began are a demand.
    if (steps.empty() && !in_memory)
      steps.push_back(
          {.kind = StepKind::Reorder, .order = layout::row_major_order(axes.size()), .origin = origin});
    return steps;
  }

  /// Without a split, the steps come to an order of the dims.
  layout::Allocation allocation_after(size_t call) const {
    std::vector<layout::DomainStep> steps = local_steps(call, true);
    if (std::ranges::any_of(steps, &layout::DomainStep::splits)) return {.steps = std::move(steps)};
    using Dims = std::vector<int>;
    std::vector<Dims> axes;
    for (int dim = 0; dim < rank_; ++dim) axes.push_back({dim});
    for (const layout::DomainStep& step : steps) {
      layout::apply_step(
          step, axes, [](const Dims& dims) { return std::pair{dims, dims}; },
          [](Dims outer, const Dims& inner) {
            outer.insert(outer.end(), inner.begin(), inner.end());
            return outer;
          });
    }
    layout::Allocation allocation;
    for (const Dims& dims : axes) allocation.order.insert(allocation.order.end(), dims.begin(), dims.end());
    return allocation;
  }

  Builder& builder_;
  const layout::Mesh* mesh_;
  int rank_;
  std::vector<Node> nodes_;  ///< the dims first
  std::vector<NodeCall> calls_;
};

}  // namespace

AxisMeaning interpret_axis_calls(Builder& builder, const layout::Shape& shape, const layout::Mesh* mesh,
                                 std::span<const AxisCall> calls) {
  if (std::ranges::any_of(calls, &AxisCall::places)) return AxisTree(builder, shape, mesh, calls).meaning();
  AxisMeaning meaning;
  for (const AxisCall& call : calls) meaning.hand_schedule.push_back(call.step);
  return meaning;
}

}  // namespace meshfuse::ops
