#include "fuse/segmenter.h"

#include <algorithm>
#include <numeric>

#include "fuse/long_rows.h"
#include "fuse/materialization.h"
#include "schedule/reduction_limits.h"
#include "sharding/reshard/wire_layout.h"
#include "support/check.h"

namespace meshfuse::fuse {
namespace {

using ir::TensorId;

/// Whether a tensor is spread back over a larger one, as a normalization's statistics are.
std::vector<bool> broadcast_later(const ir::Graph& graph) {
  std::vector<bool> later(graph.size());
  for (TensorId id = graph.size(); id-- > 0;) {
    if (!can_be_inlined(graph[id]) || (!later[id] && graph[id].as<ir::Broadcast>() == nullptr)) continue;
    for (const TensorId operand : graph[id].operands) later[operand] = true;
  }
  return later;
}

}  // namespace

Segmenter::Segmenter(ir::Graph graph, const dataflow::ExternalViews& views, int rank, const Target& target,
                     Guards& guards)
    : graph_(std::move(graph)),
      views_(views),
      rank_(rank),
      target_(target),
      guards_(guards),
      grouping_(graph_, guards),
      normalizes_(broadcast_later(graph_)),
      written_(graph_.outputs.size()) {}

void Segmenter::place_inputs() {
  for (int i = 0; i < std::ssize(graph_.inputs); ++i) {
    const ir::InputDeclaration& input = graph_.inputs[i];
    memory_.place_external(is_here(input.tensor)
                               ? dataflow::storage_of_view(graph_[input.tensor], views_.inputs[i], guards_)
                               : dataflow::Storage{},
                           {.role = dataflow::PlanBuffer::Role::Input,
                            .position = i,
                            .tensor = input.tensor,
                            .name = input.name});
  }
}

std::optional<dataflow::Storage> Segmenter::demanded_storage(int position) {
  const ir::OutputDeclaration& output = graph_.outputs[position];
  if (output.into) return memory_[graph_.inputs[*output.into].tensor];
  if (const auto& view = views_.outputs[position]; view && is_here(output.tensor))
    return storage_of_view(graph_[output.tensor], *view, guards_);
  return output.order.empty() ? std::nullopt
                              : std::optional(dataflow::Storage{.allocation = {.order = output.order}});
}

void Segmenter::write_output(int output, TensorId id, dataflow::Storage storage) {
  memory_.place_external(std::move(storage), {.role = dataflow::PlanBuffer::Role::Output,
                                              .position = output,
                                              .tensor = id,
                                              .name = graph_.outputs[output].name});
  graph_.outputs[output].tensor = id;
  written_[output] = true;
}

void Segmenter::place(TensorId id, layout::Allocation allocation) {
  if (memory_.contains(id)) return;
  const auto claim = claims_.find(id);
  if (claim != claims_.end() && !allocation.tiled_by) {
    write_output(claim->second, id, {.allocation = std::move(allocation)});
  } else {
    memory_.place(id, std::move(allocation));
  }
}

void Segmenter::visit(TensorId id) {
  if (graph_[id].as<ir::Communicate>() != nullptr) return add_communication(id);
  if (graph_[id].as<ir::Matmul>() != nullptr && is_here(id)) return add_matmul(id);
  if (const auto claim = claims_.find(id); claim != claims_.end()) {
    if (auto storage = demanded_storage(claim->second)) write_output(claim->second, id, std::move(*storage));
  }
  if (!is_here(id)) return place(id, {});
  if (graph_[id].as<ir::ScatterAdd>() == nullptr) return add_to_kernel(id, graph_[id].hand_schedule.empty());
  add_to_kernel(id, false);
  const Node adds = Node::of(graph_, memory_, guards_, id, true);
  grouping_.join(adds, grouping_.new_group(adds, false));
  memory_.require_buffer(graph_, id);
}

void Segmenter::add_to_kernel(TensorId id, bool may_fuse) {
  Node node = Node::of(graph_, memory_, guards_, id, false);
  node.avoids_row_kernels = known_.left_to_column_kernels.contains(id);
  const auto found = may_fuse ? grouping_.find_fit(node) : std::nullopt;
  if (!found) {
    notes_.push_back(fmt::format(
        "{} starts a kernel: {}", graph_.label(id),
        may_fuse ? grouping_.why_apart(node) : "it is scheduled by hand, scatters or overwrites an input"));
  }
  const Grouping::Fit fit = found ? *found : grouping_.new_group(node, may_fuse);
  if (fit.member.reduces()) {
    const Group& group = grouping_.groups()[fit.group];
    const auto* source = graph_[graph_[id].operands[0]].as<ir::Reduce>();
    const auto alone_needs_blocks = [&] {
      if (source != nullptr && source->per_block) return false;
      return known_.per_block_reductions.contains(id) ||
             schedule::wants_several_blocks(node.frame(fit.member.order), normalizes_[id], target_, guards_);
    };
    const bool per_block =
        fit.member.role == dataflow::Member::Role::CrossReduction ||
        (!fit.turns_frame && (group.reduces() ? group.row_blocks.has_value() : alone_needs_blocks()));
    if (per_block) return add_per_block(node, fit);
  }
  grouping_.join(node, fit);
  std::vector<int> order = dataflow::result_order(graph_, fit.member);
  if (std::ssize(order) < graph_[id].rank()) order.push_back(graph_[id].rank() - 1);
  place(id, {.order = std::move(order)});
}

/// Factors a reduction in two: a state for each block, then a merge of those.
void Segmenter::add_per_block(Node node, Grouping::Fit fit) {
  const TensorId id = node.tensor;
  Group& group = grouping_.groups()[fit.group];
  std::optional<Expr>& blocks =
      fit.member.role == dataflow::Member::Role::CrossReduction ? group.cross_blocks : group.row_blocks;
  if (!blocks) blocks = Expr::parameter("blocks", {.min = 1});
  std::vector<int> order = dataflow::result_order(graph_, fit.member);
  for (int& d : order) ++d;
  order.insert(order.begin(), 0);

  ir::Tensor states = graph_[id];
  auto& reduce = std::get<ir::Reduce>(states.op);
  reduce.per_block = true;
  states.name.clear();
  states.shape.insert(states.shape.begin(), *blocks);
  if (states.sharding) states.sharding->dims.emplace(states.sharding->dims.begin());
  if (ir::field_count(reduce.kind) > 1) order.insert(order.begin(), states.rank() - 1);
  graph_[id].op =
      ir::Reduce{.kind = reduce.kind, .dims = {0}, .merges_states = true, .approximate = reduce.approximate};
  node.tensor = fit.member.tensor = graph_.add(std::move(states));
  graph_[id].operands = {node.tensor};
  grouping_.join(node, fit);
  memory_.place(node.tensor, {.order = std::move(order)});
  add_to_kernel(id);
}

TensorId Segmenter::append_copy(TensorId id) {
  const ir::Tensor& source = graph_[id];
  return graph_.add({.op = ir::Pointwise{},
                     .operands = {id},
                     .dtype = source.dtype,
                     .shape = source.shape,
                     .sharding = source.sharding,
                     .name = source.name,
                     .origin = source.origin});
}

void Segmenter::copy_out(int output, TensorId source, bool may_fuse) {
  const TensorId copy = append_copy(source);
  claims_[copy] = output;
  if (auto storage = demanded_storage(output)) write_output(output, copy, std::move(*storage));
  return is_here(copy) ? add_to_kernel(copy, may_fuse) : place(copy, {});
}

Segmentation Segmenter::run(Hindsight& hindsight) {
  known_ = hindsight;
  const std::vector<bool> materialized = choose_materialized(graph_, guards_);
  place_inputs();
  for (int i = 0; i < std::ssize(graph_.outputs); ++i) {
    if (!hindsight.staged_outputs.contains(i)) claims_.emplace(graph_.outputs[i].tensor, i);
  }
  for (TensorId id = 0; id < std::ssize(materialized); ++id) {
    if (materialized[id] && graph_[id].as<ir::Input>() == nullptr) visit(id);
  }
  std::vector<std::pair<int, TensorId>> last_copies;
  for (int i = 0; i < std::ssize(graph_.outputs); ++i) {
    TensorId source = graph_.outputs[i].tensor;
    if (!hindsight.staged_outputs.contains(i)) {
      if (!written_[i]) copy_out(i, source, true);
      continue;
    }
    if (graph_[source].as<ir::Input>() != nullptr) add_to_kernel(source = append_copy(source));
    last_copies.emplace_back(i, source);
  }
  for (const auto& [output, source] : last_copies) copy_out(output, source, false);
  for (const TensorId id : grouping_.better_per_block()) {
    if (id < std::ssize(materialized)) hindsight.per_block_reductions.insert(id);
  }
  for (const TensorId id : better_in_column_kernels(graph_, grouping_.groups(), target_, guards_)) {
    if (id < std::ssize(materialized)) hindsight.left_to_column_kernels.insert(id);
  }
  return finish();
}

Segmentation Segmenter::finish() {
  std::vector<Group>& groups = grouping_.groups();
  std::vector<int> sequence(groups.size());
  std::iota(sequence.begin(), sequence.end(), 0);
  std::ranges::sort(sequence, {}, [&](int group) { return groups[group].time; });
  Substitution block_counts;
  Segmentation result{.notes = std::move(notes_)};
  for (const int index : sequence) {
    if (const auto call = library_calls_.find(index); call != library_calls_.end())
      result.segments.push_back(call->second);
    Group& group = groups[index];
    if (group.segment.members.empty()) continue;
    dataflow::Frame frame;
    for (const dataflow::Frame::Run& run : group.segment.frame.runs) {
      frame.append(run.extent.kind() == Expr::Kind::Symbol && block_counts.contains(run.extent)
                       ? block_counts[run.extent]
                       : run.extent,
                   run.reduced);
    }
    for (const auto& blocks : {group.row_blocks, group.cross_blocks}) {
      if (blocks)
        block_counts[*blocks] =
            schedule::blocks_per_reduction(frame, blocks == group.cross_blocks, target_, guards_);
    }
    for (const dataflow::Member& member : group.segment.members) {
      const auto* reduce = graph_[member.tensor].as<ir::Reduce>();
      if (reduce != nullptr && reduce->per_block)
        graph_[member.tensor].shape[0] = block_counts.at(graph_[member.tensor].shape[0]);
    }
    std::vector<TensorId> reads(group.reads.begin(), group.reads.end());
    std::ranges::sort(reads);
    for (const TensorId read : reads) memory_.require_buffer(graph_, read);
    result.segments.emplace_back(dataflow::KernelSegment{std::move(frame), std::move(group.segment.members)});
  }
  result.graph = std::move(graph_);
  result.memory = std::move(memory_);
  return result;
}

namespace {

StridedView whole_view(const ir::Graph& graph, ir::TensorId id, const layout::Allocation& allocation) {
  const layout::LocalLayout layout = graph[id].layout(allocation);
  return {.base = id, .extents = layout.extents(), .strides = layout.strides};
}

}  // namespace

StridedView Segmenter::copy_into(ir::TensorId id, const layout::Allocation& allocation, DType dtype) {
  const ir::TensorId copy = append_copy(id);
  graph_[copy].op =
      ir::Pointwise{dtype == graph_[id].dtype ? ir::PointwiseKind::Copy : ir::PointwiseKind::Cast};
  graph_[copy].dtype = dtype;
  memory_.place(copy, allocation);
  add_to_kernel(copy);
  return whole_view(graph_, copy, allocation);
}

void Segmenter::add_matmul(ir::TensorId id) {
  const ir::Tensor matmul = graph_[id];
  const bool stacks_rows = graph_[matmul.operands[1]].rank() == 2;
  const bool has_bias = matmul.operands.size() > 2;
  std::vector<ir::TensorId> reads;
  const auto matrix = [&](const StridedView& view, const MatrixStrides& strides) {
    return host::MatrixView{view.start(graph_, memory_), strides.row, strides.column, strides.batch};
  };
  const auto operand_matrix = [&](ir::TensorId operand) {
    auto view = strided_view(graph_, memory_, operand);
    if (!view || !as_matrices(*view, stacks_rows, guards_))
      view = copy_into(operand, {}, graph_[operand].dtype);
    reads.push_back(view->base);
    return matrix(*view, as_matrices(*view, stacks_rows, guards_).value());
  };
  host::MatmulStep step{
      .tensor = id, .a = operand_matrix(matmul.operands[0]), .b = operand_matrix(matmul.operands[1])};
  if (has_bias) {
    const ir::TensorId bias = matmul.operands[2];
    auto view = strided_view(graph_, memory_, bias);
    if (!view || graph_[bias].dtype != matmul.dtype || !is_laid_out_as(*view, graph_[bias], {}, guards_))
      view = copy_into(bias, {}, matmul.dtype);
    reads.push_back(view->base);
    step.bias = view->start(graph_, memory_);
  }

  if (const auto claim = claims_.find(id); claim != claims_.end()) {
    if (auto storage = demanded_storage(claim->second)) {
      const auto strides = as_matrices(whole_view(graph_, id, storage->allocation), stacks_rows, guards_);
      if (strides && (!has_bias || strides->column == 1))
        write_output(claim->second, id, std::move(*storage));
      claims_.erase(claim);
    }
  }
  place(id, {});
  const StridedView result = whole_view(graph_, id, memory_[id].allocation);
  step.result = matrix(result, as_matrices(result, stacks_rows, guards_).value());
  const std::span<const Expr> extents = result.extents;
  const Expr batches = product(extents.first(extents.size() - 2));
  step.batches = stacks_rows ? 1 : batches;
  step.m = extents[extents.size() - 2] * (stacks_rows ? batches : 1);
  step.n = extents.back();
  step.k = graph_[matmul.operands[0]].layout().dims.back().extent();
  library_calls_[grouping_.add_library_call(id, reads)] = std::move(step);
}

void Segmenter::add_communication(ir::TensorId id) {
  const ir::TensorId operand = graph_[id].operands[0];
  // Only what the program declares is the same on every rank.
  std::vector<int> preferred_order;
  if (const auto* input = graph_[operand].as<ir::Input>())
    preferred_order = graph_.inputs[input->position].order;
  for (const ir::OutputDeclaration& output : graph_.outputs) {
    if (output.tensor == id && !output.order.empty()) preferred_order = output.order;
  }
  const sharding::WireLayout wire = sharding::wire_layout(graph_, id, preferred_order);
  host::CommunicationStep step{
      .tensor = id, .source_allocation = wire.source, .target_allocation = wire.target};

  std::vector<ir::TensorId> reads;
  if (is_here(operand)) {
    auto view = strided_view(graph_, memory_, operand);
    if (memory_.contains(operand) && memory_[operand].allocation == wire.source) {
      view = whole_view(graph_, operand, wire.source);
    } else if (!view || !is_laid_out_as(*view, graph_[operand], wire.source, guards_)) {
      view = copy_into(operand, wire.source, graph_[operand].dtype);
    }
    reads.push_back(view->base);
    step.source = view->start(graph_, memory_);
  }
  if (const auto claim = claims_.find(id); claim != claims_.end()) {
    if (auto storage = demanded_storage(claim->second)) {
      if (is_laid_out_as(whole_view(graph_, id, storage->allocation), graph_[id], wire.target, guards_))
        write_output(claim->second, id, std::move(*storage));
      claims_.erase(claim);
    }
  }
  place(id, wire.target);
  if (is_here(id)) step.target = host::BufferPointer{memory_.require_buffer(graph_, id)};
  library_calls_[grouping_.add_library_call(id, reads)] = std::move(step);
}

}  // namespace meshfuse::fuse
