// One `describe` for each op.
#include "ir/op_info.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "ir/attention.h"
#include "ir/derivatives.h"
#include "ir/external_function.h"
#include "layout/memory_order.h"
#include "support/dtype.h"

namespace meshfuse::ir {
namespace {

using LinkKind = DimLink::Kind;
using Carriers = std::vector<std::vector<int>>;

constexpr OpInfo::Counts kNoOperands{0, 0, 1}, kOneOperand{1, 1, 1};

const Tensor& operand_of(const Graph& graph, const Tensor& tensor, int position) {
  return graph[tensor.operands[position]];
}

Links element_by_element(const Graph& graph, const Tensor& tensor, int position) {
  return identity(operand_of(graph, tensor, position).rank());
}

Linearity not_linear(const Graph& /*graph*/, const Tensor& /*tensor*/) { return {}; }
Linearity moves_first(const Graph& /*graph*/, const Tensor& /*tensor*/) { return {.carriers = {{0}}}; }

Linearity arithmetic(const Graph& graph, const Tensor& tensor, Carriers carriers,
                     std::optional<int> start = {}) {
  Linearity linearity{
      .keeps_precision = !is_narrow_float(tensor.dtype), .exact = false, .starting_operand = start};
  for (const std::vector<int>& set : carriers) {
    for (const int position : set)
      linearity.keeps_precision &= operand_of(graph, tensor, position).dtype == tensor.dtype;
  }
  if (tensor.dtype != DType::Bool) linearity.carriers = std::move(carriers);
  return linearity;
}

std::string no_attributes(const Graph& /*graph*/, const Tensor& /*tensor*/) { return {}; }

template <typename Op>
std::string its_dim(const Graph& /*graph*/, const Tensor& tensor) {
  return fmt::format("dim={}", tensor.as<Op>()->dim);
}

OpInfo source(std::string_view name, Execution execution, OpInfo::AttributesOf attributes) {
  return {name, execution, kNoOperands, element_by_element, not_linear, no_derivative, attributes};
}

OpInfo describe(const Input& /*op*/) { return source("input", Execution::Given, no_attributes); }

OpInfo describe(const Constant& /*op*/) {
  return source("constant", Execution::Inline, [](const Graph&, const Tensor& tensor) {
    return std::visit([](auto value) { return fmt::format("{}", value); }, tensor.as<Constant>()->value);
  });
}

OpInfo describe(const ScalarParameter& /*op*/) {
  return source("scalar", Execution::Inline, [](const Graph& graph, const Tensor& tensor) {
    return graph.scalars[tensor.as<ScalarParameter>()->position].name;
  });
}

OpInfo describe(const SizeValue& /*op*/) {
  return source("size", Execution::Inline,
                [](const Graph&, const Tensor& tensor) { return to_string(tensor.as<SizeValue>()->size); });
}

OpInfo describe(const Iota& /*op*/) { return source("arange", Execution::Inline, no_attributes); }

OpInfo describe(const Random& /*op*/) {
  return {"rand", Execution::Inline, {2, 2, 1}, element_by_element, not_linear, no_derivative, no_attributes};
}

Linearity pointwise_linearity(const Graph& graph, const Tensor& tensor) {
  const DType last = graph[tensor.operands.back()].dtype;
  const bool converts = last != tensor.dtype;
  const auto computed = [&](Carriers carriers) {
    Linearity linearity = arithmetic(graph, tensor, std::move(carriers));
    linearity.keeps_precision &= !converts;
    return linearity;
  };
  switch (info_of(tensor.as<Pointwise>()->kind).linear) {
    case Linear::No: break;
    case Linear::Converts:
      if (converts && !(is_floating(tensor.dtype) && is_floating(last))) break;
      [[fallthrough]];
    case Linear::Moves: return {.carriers = {{0}}, .keeps_precision = !converts};
    case Linear::Selects:
      return {.carriers = {{1, 2}},
              .keeps_precision = !converts && operand_of(graph, tensor, 1).dtype == tensor.dtype};
    case Linear::InBoth: return computed({{0, 1}});
    case Linear::InEither: return computed({{0}, {1}});
    case Linear::InDividend: return is_floating(tensor.dtype) ? computed({{0}}) : Linearity{};
  }
  return {};
}

OpInfo describe(const Pointwise& op) {
  const PointwiseInfo& kind = info_of(op.kind);
  const auto attributes = [](const Graph&, const Tensor& tensor) {
    return std::string(tensor.as<Pointwise>()->approximate ? "approximate" : "");
  };
  return {kind.name,          Execution::Inline,   {kind.operands, kind.operands, 1},
          element_by_element, pointwise_linearity, pointwise_derivative,
          attributes};
}

OpInfo describe(const Broadcast& /*op*/) {
  const auto links = [](const Graph& graph, const Tensor& tensor, int) {
    const Tensor& operand = operand_of(graph, tensor, 0);
    Links all;
    for (int d = 0; d < operand.rank(); ++d) {
      const int to = tensor.as<Broadcast>()->result_dims.at(d);
      const bool stretched = operand.shape[d] == 1 && tensor.shape.at(to) != 1;
      all.push_back(stretched ? DimLink{LinkKind::Fixed, {d}, {}} : same(d, to));
    }
    return all;
  };
  const auto linearity = [](const Graph& graph, const Tensor& tensor) {
    return operand_of(graph, tensor, 0).is_number ? Linearity{} : moves_first(graph, tensor);
  };
  const auto attributes = [](const Graph&, const Tensor& tensor) {
    return fmt::format("to=[{}]", fmt::join(tensor.as<Broadcast>()->result_dims, ", "));
  };
  return {"expand", Execution::View, kOneOperand, links, linearity, broadcast_derivative, attributes};
}

OpInfo describe(const Reshape& /*op*/) {
  const auto links = [](const Graph& graph, const Tensor& tensor, int) {
    return reshape_links(operand_of(graph, tensor, 0).shape, tensor.shape);
  };
  return {"reshape", Execution::View, kOneOperand, links, moves_first, reshape_derivative, no_attributes};
}

OpInfo describe(const Permute& /*op*/) {
  const auto links = [](const Graph&, const Tensor& tensor, int) {
    const std::vector<int>& dims = tensor.as<Permute>()->dims;
    Links all(dims.size());
    for (int d = 0; d < std::ssize(dims); ++d) all.at(dims[d]) = same(dims[d], d);
    return all;
  };
  const auto attributes = [](const Graph&, const Tensor& tensor) {
    return fmt::format("dims=[{}]", fmt::join(tensor.as<Permute>()->dims, ", "));
  };
  return {"permute", Execution::View, kOneOperand, links, moves_first, permute_derivative, attributes};
}

OpInfo describe(const Slice& /*op*/) {
  const auto links = [](const Graph&, const Tensor& tensor, int) {
    const Slice& op = *tensor.as<Slice>();
    return identity_but(tensor.rank(), op.dim, LinkKind::Resized, op.start, op.step);
  };
  const auto attributes = [](const Graph&, const Tensor& tensor) {
    const Slice& op = *tensor.as<Slice>();
    return fmt::format("dim={}, start={}, step={}", op.dim, to_string(op.start), op.step);
  };
  return {"slice", Execution::View, kOneOperand, links, moves_first, slice_derivative, attributes};
}

OpInfo describe(const Concat& /*op*/) {
  const auto links = [](const Graph& graph, const Tensor& tensor, int position) {
    const int dim = tensor.as<Concat>()->dim;
    Expr offset = 0;
    for (int i = 0; i < position; ++i) offset = offset - operand_of(graph, tensor, i).shape[dim];
    return identity_but(tensor.rank(), dim, LinkKind::Resized, offset);
  };
  const auto linearity = [](const Graph&, const Tensor& tensor) {
    return Linearity{.carriers = {layout::row_major_order(tensor.operands.size())}};
  };
  return {"cat",          Execution::Inline, {1, std::numeric_limits<int>::max(), 1},
          links,          linearity,         concat_derivative,
          its_dim<Concat>};
}

OpInfo describe(const Gather& /*op*/) {
  const auto links = [](const Graph&, const Tensor& tensor, int position) {
    return position == 0 ? identity_but(tensor.rank(), tensor.as<Gather>()->dim, LinkKind::Indexed)
                         : identity(tensor.rank());
  };
  return {"gather", Execution::Inline, {2, 2, 1}, links, moves_first, gather_derivative, its_dim<Gather>};
}

OpInfo describe(const Scatter& op) {
  const auto links = [](const Graph& graph, const Tensor& tensor, int position) -> Links {
    const Scatter& scatter = *tensor.as<Scatter>();
    if (position == 0) return identity(tensor.rank());
    if (!scatter.reshaped_extent) return identity_but(tensor.rank(), scatter.dim, LinkKind::Indexed);
    return {{LinkKind::Indexed, layout::row_major_order(operand_of(graph, tensor, position).rank()),
             layout::row_major_order(tensor.rank())}};
  };
  const auto linearity = [](const Graph& graph, const Tensor& tensor) {
    return tensor.as<Scatter>()->adds ? arithmetic(graph, tensor, {{0, 2}}, 0) : Linearity{};
  };
  return {op.adds ? "index_add" : "index_copy",
          Execution::Scatter,
          {3, 3, 1},
          links,
          linearity,
          scatter_derivative,
          its_dim<Scatter>};
}

Links reduce_links(const Graph& graph, const Tensor& tensor, int /*position*/) {
  const Reduce& reduce = *tensor.as<Reduce>();
  const int rank = operand_of(graph, tensor, 0).rank();
  const bool has_fields = reduce.merges_states && field_count(reduce.kind) > 1;
  Links links;
  int kept = reduce.per_block ? 1 : 0;
  for (int d = 0; d < rank; ++d) {
    if (has_fields && d == rank - 1) {
      links.push_back({LinkKind::Fields, {d}, {tensor.rank() - 1}});
    } else if (std::ranges::count(reduce.dims, d) > 0) {
      links.push_back({LinkKind::Reduced, {d}, {}});
    } else {
      links.push_back(same(d, kept++));
    }
  }
  return links;
}

OpInfo describe(const Reduce& op) {
  const auto linearity = [](const Graph& graph, const Tensor& tensor) {
    return tensor.as<Reduce>()->kind == ReduceKind::Sum ? arithmetic(graph, tensor, {{0}}) : Linearity{};
  };
  const auto attributes = [](const Graph&, const Tensor& tensor) {
    const Reduce& reduce = *tensor.as<Reduce>();
    return fmt::format("dims=[{}]{}{}", fmt::join(reduce.dims, ", "),
                       reduce.merges_states ? ", merging states" : "", reduce.per_block ? ", per block" : "");
  };
  return {name_of(op.kind), Execution::Reduction, kOneOperand, reduce_links,
          linearity,        reduce_derivative,    attributes};
}

OpInfo describe(const Fields& op) {
  const auto links = [](const Graph&, const Tensor& tensor, int) {
    Links all = identity(tensor.rank());
    all.push_back({LinkKind::Fixed, {tensor.rank()}, {}, tensor.result});
    return all;
  };
  return {"fields",      Execution::View, {1, 1, field_count(op.kind)}, links, not_linear,
          no_derivative, no_attributes};
}

template <typename Op>
Links along_its_dim(const Graph& graph, const Tensor& tensor, int position) {
  if (operand_of(graph, tensor, position).is_number) return {};
  return identity_but(tensor.rank(), tensor.as<Op>()->dim, LinkKind::Rowwise);
}

OpInfo describe(const Scan& /*op*/) {
  const auto attributes = [](const Graph&, const Tensor& tensor) {
    const Scan& op = *tensor.as<Scan>();
    return fmt::format("dim={}{}{}", op.dim, op.reversed ? ", reversed" : "",
                       op.exclusive ? ", exclusive" : "");
  };
  return {"cumsum",   Execution::Ordering, kOneOperand, along_its_dim<Scan>,
          not_linear, scan_derivative,     attributes};
}

// The operand's dim is combined away, and the result's is a new one.
OpInfo describe(const Sort& /*op*/) {
  const auto links = [](const Graph&, const Tensor& tensor, int) {
    const int dim = tensor.as<Sort>()->dim;
    Links all = identity(tensor.rank());
    all[dim] = {LinkKind::Reduced, {dim}, {}};
    return all;
  };
  const auto attributes = [](const Graph&, const Tensor& tensor) {
    const Sort& op = *tensor.as<Sort>();
    return fmt::format("dim={}{}", op.dim, op.descending ? ", descending" : "");
  };
  return {"sort", Execution::Ordering, {1, 1, 2}, links, not_linear, sort_derivative, attributes};
}

OpInfo describe(const SortKeys& op) {
  return {op.is_bitonic ? "merge_keys" : "sort_keys",
          Execution::Ordering,
          {1, 2, 2},
          along_its_dim<SortKeys>,
          not_linear,
          no_derivative,
          its_dim<SortKeys>};
}

OpInfo describe(const ResizePiece& /*op*/) {
  return {"resize_piece", Execution::Inline, {1, 2, 1},           along_its_dim<ResizePiece>,
          not_linear,     no_derivative,     its_dim<ResizePiece>};
}

OpInfo describe(const Matmul& /*op*/) {
  const auto links = [](const Graph& graph, const Tensor& tensor, int position) -> Links {
    const int rank = operand_of(graph, tensor, position).rank();
    if (position == 2) return {same(0, tensor.rank() - 1)};
    Links all = identity(rank - 2);
    const DimLink contracted{LinkKind::Reduced, {rank - 1 - position}, {}};
    if (position == 0) all.insert(all.end(), {same(rank - 2, tensor.rank() - 2), contracted});
    if (position == 1) all.insert(all.end(), {contracted, same(rank - 1, tensor.rank() - 1)});
    return all;
  };
  const auto linearity = [](const Graph& graph, const Tensor& tensor) {
    return tensor.operands.size() == 3 ? arithmetic(graph, tensor, {{0, 2}, {1, 2}}, 2)
                                       : arithmetic(graph, tensor, {{0}, {1}});
  };
  return {"matmul", Execution::Library, {2, 3, 1}, links, linearity, matmul_derivative, no_attributes};
}

OpInfo describe(const ScaledMatmul& /*op*/) {
  const auto links = [](const Graph& graph, const Tensor& tensor, int position) -> Links {
    if (position == 0) return {same(0, 0), {LinkKind::Reduced, {1}, {}}};
    if (position == 1) return {{LinkKind::Reduced, {0}, {}}, same(1, 1)};
    return operand_of(graph, tensor, position).rank() == 0 ? Links() : Links{same(0, position - 2)};
  };
  return {"scaled_matmul", Execution::Library,       {2, 4, 1},    links,
          not_linear,      scaled_matmul_derivative, no_attributes};
}

std::string its_mask(const Graph& /*graph*/, const Tensor& tensor) {
  return is_causal(tensor) ? "causal" : "";
}

OpInfo describe(const Attention& /*op*/) {
  return {"attention", Execution::Library,   {4, 4, 2}, links_by_factors,
          not_linear,  attention_derivative, its_mask};
}

OpInfo describe(const AttentionGradients& /*op*/) {
  return {"attention_gradients",
          Execution::Library,
          {7, 7, 3},
          links_by_factors,
          not_linear,
          no_derivative,
          its_mask};
}

// Its derivative is the caller's to build, and so is kept with those of composites.
OpInfo describe(const External& op) {
  const FactoredCall& factors = op.function->factors;
  const auto operands = static_cast<int>(factors.operands.size()),
             results = static_cast<int>(factors.results.size());
  const auto attributes = [](const Graph&, const Tensor& tensor) {
    return tensor.as<External>()->function->rule;
  };
  return {op.function->name, Execution::Library, {operands, operands, results}, links_by_factors, not_linear,
          no_derivative,     attributes};
}

OpInfo describe(const LibraryCall& op) {
  return std::visit([](const auto& function) { return describe(function); }, op.function);
}

OpInfo describe(const Ring& op) {
  const auto links = [](const Graph& graph, const Tensor& tensor, int) {
    const int rank = operand_of(graph, tensor, 0).rank();
    Links all;
    for (int d = 0; d < rank; ++d) all.push_back(same(d, d + tensor.rank() - rank));
    return all;
  };
  return {op.kind == Ring::Kind::Gather ? "ring_gather" : "ring_scatter",
          Execution::Library,
          kOneOperand,
          links,
          not_linear,
          no_derivative,
          its_dim<Ring>};
}

// The cotangent is not pinned alike: where a weight is gathered, its gradient should be scattered.
OpInfo describe(const Reshard& /*op*/) {
  return {"reshard",  Execution::Inline, kOneOperand,  element_by_element,
          not_linear, same_cotangent,    no_attributes};
}

// It has no derivative: nothing says which local tensors are equal on all devices, and the gradients of those
// would have to be summed.
OpInfo describe(const SamePiece& /*op*/) {
  const auto links = [](const Graph& graph, const Tensor& tensor, int) {
    const SamePiece& op = *tensor.as<SamePiece>();
    const layout::LocalLayout from = layout::local_layout(operand_of(graph, tensor, 0).shape, op.from),
                              to = layout::local_layout(tensor.shape, op.to);
    Links all = identity(tensor.rank());
    for (int d = 0; d < tensor.rank(); ++d) {
      if (op.from.dims[d] != op.to.dims[d])
        all[d] = {LinkKind::Resized, {d}, {d}, from.dims[d].to_global(0) - to.dims[d].to_global(0)};
    }
    return all;
  };
  const auto attributes = [](const Graph&, const Tensor& tensor) {
    return "from " + to_string(tensor.as<SamePiece>()->from);
  };
  return {"same_piece", Execution::View, kOneOperand, links, not_linear, no_derivative, attributes};
}

OpInfo describe(const Communicate& op) {
  const auto attributes = [](const Graph&, const Tensor& tensor) -> std::string {
    const Communicate::Joins joins = tensor.as<Communicate>()->joins;
    return joins == Communicate::Joins::Nothing  ? ""
           : joins == Communicate::Joins::Launch ? "in the same launch"
                                                 : "in the same bucket";
  };
  return {name_of(op.kind), Execution::Collective, kOneOperand, element_by_element,
          not_linear,       no_derivative,         attributes};
}

OpInfo describe(const PeerReshard& /*op*/) {
  const auto attributes = [](const Graph&, const Tensor& tensor) {
    const PeerReshard& op = *tensor.as<PeerReshard>();
    return fmt::format("{}exchange={}{}{}", op.combines ? fmt::format("{}, ", name_of(*op.combines)) : "",
                       op.exchange, op.two_shots ? ", in two shots" : "", op.is_outgoing ? ", outgoing" : "");
  };
  return {"peer_reshard", Execution::Exchange, kOneOperand, element_by_element,
          not_linear,     no_derivative,       attributes};
}

}  // namespace

int field_count(const Tensor& tensor) {
  if (const auto* reduce = tensor.as<Reduce>()) return field_count(reduce->kind);
  const auto* reshard = tensor.as<PeerReshard>();
  return reshard != nullptr && reshard->combines ? field_count(*reshard->combines) : 1;
}

std::optional<int> ordered_dim(const Tensor& tensor) {
  if (const auto* scan = tensor.as<Scan>()) return scan->dim;
  if (const auto* sort = tensor.as<Sort>()) return sort->dim;
  if (const auto* sort = tensor.as<SortKeys>()) return sort->dim;
  return std::nullopt;
}

OpInfo info_of(const Tensor& tensor) {
  return std::visit([](const auto& op) { return describe(op); }, tensor.op);
}

}  // namespace meshfuse::ir
