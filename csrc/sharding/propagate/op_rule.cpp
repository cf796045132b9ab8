#include "sharding/propagate/op_rule.h"

#include <algorithm>

#include "sharding/propagate/cut_mapping.h"

namespace meshfuse::sharding {
namespace {

using layout::Cuts;
using Link = ir::DimLink;

std::vector<Cuts> cuts_at(const layout::Sharding& sharding, const std::vector<int>& dims) {
  std::vector<Cuts> cuts;
  cuts.reserve(dims.size());
  for (const int d : dims) cuts.push_back(sharding.dims[d]);
  return cuts;
}

void set_cuts_at(layout::Sharding& sharding, const std::vector<int>& dims, std::vector<Cuts> cuts) {
  for (size_t i = 0; i < dims.size(); ++i) sharding.dims[dims[i]] = std::move(cuts[i]);
}

/// Maps as many of the cuts as `map` takes, giving up the innermost first.
template <typename Map>
std::vector<Cuts> map_outermost(std::vector<Cuts> cuts, const Map& map) {
  for (size_t d = cuts.size();;) {
    if (auto mapped = map(cuts)) return std::move(*mapped);
    while (cuts[d - 1].empty()) --d;
    cuts[d - 1].pop_back();
  }
}

/// The same axes, all cutting the first of `rank` dims into chunks.
std::vector<Cuts> as_outer_chunks(const std::vector<Cuts>& cuts, size_t rank) {
  std::vector<Cuts> chunks(rank);
  for (const Cuts& dim : cuts) {
    for (const layout::Cut& cut : dim) chunks.front().emplace_back(cut.axis);
  }
  return chunks;
}

/// A reshape has no links for dims of extent 1, but one that is cut stays on its device if it is paired.
void pair_unit_dims(std::vector<Link>& links, const layout::Shape& result) {
  auto unit = result.begin();
  for (Link& link : links) {
    if (link.kind != Link::Kind::Fixed) continue;
    unit = std::find(unit, result.end(), Expr(1));
    if (unit == result.end()) return;
    link = {Link::Kind::Same, link.operand_dims, {static_cast<int>(unit++ - result.begin())}};
  }
}

bool has_fields(const ir::Tensor& tensor) {
  const auto* reduce = tensor.as<ir::Reduce>();
  return reduce != nullptr && ir::field_count(reduce->kind) > 1;
}

}  // namespace

OpPlacement filled_from(OpPlacement first, const OpPlacement& second) {
  layout::Sharding& work = first.work;
  if (!work.mesh) return second;
  if (work.mesh != second.work.mesh) return first;
  for (size_t d = 0; d < work.dims.size(); ++d) {
    const Cuts& offered = second.work.dims[d];
    if (!layout::refines(offered, work.dims[d])) continue;
    for (size_t i = work.dims[d].size(); i < offered.size(); ++i) {
      if (!uses_axis(work, offered[i].axis)) work.dims[d].push_back(offered[i]);
    }
  }
  if (work.partial.empty() || first.carriers == second.carriers) {
    work.partial = joined(work.partial, without(second.work.partial, axes_of(work.dims)));
    first.carriers = work.partial.empty() ? 0 : second.carriers;
  }
  return first;
}

OpRule::OpRule(const ir::Graph& graph, ir::TensorId tensor, const PendingSums& sums, Guards& guards)
    : graph_(&graph),
      tensor_(&graph[tensor]),
      guards_(&guards),
      linearity_(linearity_of(graph, tensor)),
      addends_(sums.demanded[tensor]),
      work_rank_(tensor_->shape.size()) {
  if (ir::is_factored_call(*tensor_)) {
    work_rank_ = call_.emplace(graph, tensor, guards).factor_count();
    return;
  }
  linearity_.keeps_precision = linearity_.keeps_precision || sums.only_joins[tensor];
  if (tensor_->as<ir::LibraryCall>() != nullptr) {
    std::erase_if(linearity_.carriers,
                  [&](const std::vector<int>& set) { return sums.gaps[tensor_->operands[set.front()]]; });
  }
  for (int position = 0; position < std::ssize(tensor_->operands); ++position) {
    std::vector<Link>& links = links_.emplace_back(ir::dim_links(graph, tensor, position));
    if (tensor_->as<ir::Reshape>() != nullptr) pair_unit_dims(links, tensor_->shape);
    // Only sums can be finished across devices, so a device that replaces elements must see every index.
    if (const auto* scatter = tensor_->as<ir::Scatter>(); scatter != nullptr && !scatter->adds)
      std::erase_if(links, [](const Link& link) { return link.kind == Link::Kind::Indexed; });
    int next = tensor_->rank();
    for (Link& link : links) {
      if (link.kind == Link::Kind::Rowwise) link.kind = Link::Kind::Same;
      if (link.kind == Link::Kind::Reduced || link.kind == Link::Kind::Indexed) {
        link = {Link::Kind::Same, link.operand_dims, {next++}};
      }
    }
    work_rank_ = std::max<size_t>(work_rank_, next);
  }
}

OpPlacement OpRule::replicated_on(std::shared_ptr<const layout::Mesh> mesh) const {
  return {layout::Sharding::replicated(std::move(mesh), work_rank_)};
}

Axes OpRule::carriable(const layout::Sharding& sharding) const {
  if (linearity_.carriers.empty()) return {};
  if (linearity_.keeps_precision) return sharding.partial;
  return sharding.mesh == addends_.mesh ? common(sharding.partial, addends_.partial) : Axes{};
}

bool OpRule::map_forward(const Link& link, int position, const layout::Sharding& operand, Fallback fallback,
                         OpPlacement& placement) const {
  std::vector<Cuts> cuts = cuts_at(operand, link.operand_dims);
  if (link.kind == Link::Kind::Same) set_cuts_at(placement.work, link.result_dims, cuts);
  if ((link.kind != Link::Kind::Regrouped && link.kind != Link::Kind::Resized) || link.result_dims.empty())
    return false;
  const CutMapping mapping(link, (*graph_)[tensor_->operands[position]].shape, tensor_->shape,
                           operand.mesh.get(), *guards_);
  const auto forward = [&](const std::vector<Cuts>& some) { return mapping.forward(some); };
  const bool carries_over = forward(cuts).has_value();
  if (!carries_over && fallback == Fallback::ChunkOperand) cuts = as_outer_chunks(cuts, cuts.size());
  set_cuts_at(placement.work, link.result_dims,
              !carries_over && fallback == Fallback::ChunkResult
                  ? as_outer_chunks(cuts, link.result_dims.size())
                  : map_outermost(cuts, forward));
  return !carries_over;
}

std::vector<OpPlacement> OpRule::following_operand(int position, const Layout& layout) const {
  std::vector<OpPlacement> placements;
  if (call_) {
    for (layout::Sharding& work : call_->following_operand(position, layout.sharding))
      placements.push_back({std::move(work)});
    return placements;
  }
  for (const Fallback fallback : {Fallback::ChunkResult, Fallback::ChunkOperand, Fallback::Gather}) {
    OpPlacement& placement = placements.emplace_back(replicated_on(layout.sharding.mesh));
    bool fell_back = false;
    for (const Link& link : links_[position])
      fell_back |= map_forward(link, position, layout.sharding, fallback, placement);
    if (!fell_back) break;
  }
  const Axes carried = layout.pending == ir::ReduceKind::Sum ? carriable(layout.sharding) : Axes{};
  const size_t finishing = placements.size();
  for (int set = 0; set < std::ssize(linearity_.carriers) && !carried.empty(); ++set) {
    if (std::ranges::count(linearity_.carriers[set], position) == 0) continue;
    for (size_t i = 0; i < finishing; ++i) {
      OpPlacement carrying = placements[i];
      carrying.work.partial = carried;
      carrying.carriers = set;
      placements.push_back(std::move(carrying));
    }
  }
  return placements;
}

std::vector<OpPlacement> OpRule::over_batches(const OpPlacement& placement) const {
  if (tensor_->as<ir::Matmul>() == nullptr || (*graph_)[tensor_->operands[1]].rank() == 2) return {};
  const size_t batch_dims = tensor_->shape.size() - 2;
  const Axes moved = axes_of(std::span(placement.work.dims).subspan(batch_dims));
  std::vector<OpPlacement> placements;
  for (size_t d = 0; d < batch_dims && !moved.empty(); ++d) {
    OpPlacement other = placement;
    std::fill(other.work.dims.begin() + std::ssize(tensor_->shape) - 2, other.work.dims.end(), Cuts{});
    for (const int axis : moved) other.work.dims[d].emplace_back(axis);
    if (guards_->holds(layout::cuts_evenly(tensor_->shape[d], other.work.mesh.get(), other.work.dims[d])))
      placements.push_back(std::move(other));
  }
  return placements;
}

OpPlacement OpRule::yielding(const Layout& layout) const {
  if (call_) return {call_->yielding(layout.sharding)};
  if (tensor_->as<ir::SamePiece>() != nullptr) return {layout.sharding};
  OpPlacement placement{layout.sharding};
  if (has_fields(*tensor_)) placement.work.dims.back().clear();
  placement.work.dims.resize(work_rank_);
  placement.work.partial = carriable(layout.sharding);
  return placement;
}

Layout OpRule::result_of(const OpPlacement& placement) const {
  if (call_) return {call_->result_of(placement.work)};
  Layout layout{placement.work};
  const Axes combined = axes_of(std::span(placement.work.dims).subspan(tensor_->rank()));
  layout.sharding.dims.resize(tensor_->rank());
  // Every device gets all the candidates of a sort.
  if (tensor_->as<ir::Sort>() != nullptr) return layout;
  layout.sharding.partial = joined(placement.work.partial, combined);
  if (const auto* reduce = tensor_->as<ir::Reduce>(); reduce != nullptr && !combined.empty())
    layout.pending = reduce->kind;
  return layout;
}

Layout OpRule::need_of(const OpPlacement& placement, int position) const {
  if (call_) return {call_->need_of(placement.work, position)};
  if (const auto* op = tensor_->as<ir::SamePiece>()) return {layout::effective(op->from)};
  const layout::Sharding& work = placement.work;
  const layout::Shape& shape = (*graph_)[tensor_->operands[position]].shape;
  layout::Sharding need = layout::Sharding::replicated(work.mesh, shape.size());
  for (const Link& link : links_[position]) {
    if (link.kind == Link::Kind::Same) {
      need.dims[link.operand_dims.front()] = work.dims[link.result_dims.front()];
    } else if (link.kind == Link::Kind::Regrouped || link.kind == Link::Kind::Resized) {
      const CutMapping mapping(link, shape, tensor_->shape, work.mesh.get(), *guards_);
      const auto backward = [&](const std::vector<Cuts>& some) { return mapping.backward(some); };
      set_cuts_at(need, link.operand_dims, map_outermost(cuts_at(work, link.result_dims), backward));
    }
  }
  if (!work.partial.empty() && std::ranges::count(linearity_.carriers[placement.carriers], position) > 0) {
    need.partial = work.partial;
  }
  if (linearity_.starting_operand == position) need.partial = result_of(placement).sharding.partial;
  return {std::move(need)};
}

}  // namespace meshfuse::sharding
