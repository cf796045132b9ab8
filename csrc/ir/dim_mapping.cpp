#include "ir/dim_mapping.h"

#include <algorithm>

#include "support/overloaded.h"
#include "symbolic/linearize.h"

namespace meshfuse::ir {
namespace {

using Kind = DimLink::Kind;
using Links = std::vector<DimLink>;

DimLink same(int operand_dim, int result_dim) { return {Kind::Same, {operand_dim}, {result_dim}}; }

Links identity(int rank) {
  Links links;
  for (int d = 0; d < rank; ++d) links.push_back(same(d, d));
  return links;
}

Links identity_but(int rank, int dim, Kind kind, const Expr& offset = 0, int64_t step = 1) {
  Links links = identity(rank);
  links[dim] = {kind, {dim}, {dim}, offset, step};
  return links;
}

/// Cuts both shapes wherever their leading products agree: [b, s, 512] to [b, s, 8, 64] gives
/// b to b, s to s, and 512 to (8, 64).
Links reshape_links(const layout::Shape& from, const layout::Shape& to) {
  Links links;
  std::vector<int> operand_dims;
  std::vector<int> result_dims;
  for (int d = 0; d < std::ssize(from); ++d) {
    if (from[d] == 1) {
      links.push_back({Kind::Stretched, {d}, {}});
    } else {
      operand_dims.push_back(d);
    }
  }
  for (int d = 0; d < std::ssize(to); ++d) {
    if (to[d] != 1) result_dims.push_back(d);
  }
  auto operand_start = operand_dims.begin();
  auto result_start = result_dims.begin();
  const auto close_group = [&](auto operand_end, auto result_end) {
    const bool one_to_one = operand_end - operand_start == 1 && result_end - result_start == 1;
    links.push_back({one_to_one ? Kind::Same : Kind::Regrouped,
                     {operand_start, operand_end},
                     {result_start, result_end}});
    operand_start = operand_end;
    result_start = result_end;
  };
  Expr operand_product = 1;
  for (auto operand = operand_dims.begin(); operand_dims.end() - operand > 1; ++operand) {
    operand_product = operand_product * from[*operand];
    Expr result_product = 1;
    for (auto result = result_start; operand_product != 0 && result_dims.end() - result > 1; ++result) {
      result_product = result_product * to[*result];
      if (result_product != operand_product) continue;
      close_group(operand + 1, result + 1);
      operand_product = 1;
      break;
    }
  }
  if (operand_start != operand_dims.end()) close_group(operand_dims.end(), result_dims.end());
  return links;
}

Links reduce_links(const Reduce& reduce, const Tensor& operand, const Tensor& result) {
  const bool has_fields = reduce.merges_states && field_count(reduce.kind) > 1;
  Links links;
  int kept = reduce.per_block ? 1 : 0;
  for (int d = 0; d < operand.rank(); ++d) {
    if (has_fields && d == operand.rank() - 1) {
      links.push_back({Kind::Fields, {d}, {result.rank() - 1}});
    } else if (std::ranges::count(reduce.dims, d) > 0) {
      links.push_back({Kind::Reduced, {d}, {}});
    } else {
      links.push_back(same(d, kept++));
    }
  }
  return links;
}

Links matmul_links(int position, int operand_rank, int result_rank) {
  if (position == 2) return {same(0, result_rank - 1)};
  Links links = identity(operand_rank - 2);
  const DimLink contracted{Kind::Reduced, {operand_rank - 1 - position}, {}};
  if (position == 0) links.insert(links.end(), {same(operand_rank - 2, result_rank - 2), contracted});
  if (position == 1) links.insert(links.end(), {contracted, same(operand_rank - 1, result_rank - 1)});
  return links;
}

}  // namespace

std::vector<DimLink> dim_links(const Graph& graph, TensorId result, int position) {
  const Tensor& tensor = graph[result];
  const Tensor& operand = graph[tensor.operands[position]];
  const int rank = operand.rank();
  return std::visit(
      Overloaded{
          [&](const Broadcast& broadcast) {
            Links links;
            for (int d = 0; d < rank; ++d) {
              const int to = broadcast.result_dims[d];
              const bool stretched = operand.shape[d] == 1 && tensor.shape[to] != 1;
              links.push_back(stretched ? DimLink{Kind::Stretched, {d}, {}} : same(d, to));
            }
            return links;
          },
          [&](const Reshape&) { return reshape_links(operand.shape, tensor.shape); },
          [&](const Permute& permute) {
            Links links(rank);
            for (int d = 0; d < rank; ++d) links[permute.dims[d]] = same(permute.dims[d], d);
            return links;
          },
          [&](const Slice& slice) {
            return identity_but(rank, slice.dim, Kind::Resized, slice.start, slice.step);
          },
          [&](const Concat& concat) {
            Expr offset = 0;
            for (int i = 0; i < position; ++i) offset = offset - graph[tensor.operands[i]].shape[concat.dim];
            return identity_but(rank, concat.dim, Kind::Resized, offset);
          },
          [&](const Gather& gather) {
            return position == 0 ? identity_but(rank, gather.dim, Kind::Indexed) : identity(rank);
          },
          [&](const ScatterAdd& scatter) {
            return position == 0 ? identity(rank) : identity_but(rank, scatter.dim, Kind::Indexed);
          },
          [&](const Reduce& reduce) { return reduce_links(reduce, operand, tensor); },
          [&](const Matmul&) { return matmul_links(position, rank, tensor.rank()); },
          [&](const auto&) { return identity(rank); },
      },
      tensor.op);
}

std::vector<Expr> entries_at(std::span<const Expr> all, std::span<const int> positions) {
  std::vector<Expr> entries;
  for (const int position : positions) entries.push_back(all[position]);
  return entries;
}

std::vector<Expr> operand_coordinates(const Graph& graph, TensorId id, int position,
                                      std::span<const Expr> at) {
  const Tensor& result = graph[id];
  const Tensor& operand = graph[result.operands[position]];
  std::vector<Expr> mapped(operand.shape.size());
  for (const DimLink& link : dim_links(graph, id, position)) {
    if (link.kind == DimLink::Kind::Regrouped) {
      const Expr flat =
          linearize(entries_at(at, link.result_dims), entries_at(result.shape, link.result_dims));
      const std::vector<Expr> parts = delinearize(flat, entries_at(operand.shape, link.operand_dims));
      for (size_t i = 0; i < parts.size(); ++i) mapped[link.operand_dims[i]] = parts[i];
    } else if (link.kind == DimLink::Kind::Same || link.kind == DimLink::Kind::Resized) {
      mapped[link.operand_dims[0]] = at[link.result_dims[0]] * link.step + link.offset;
    }
  }
  return mapped;
}

}  // namespace meshfuse::ir
