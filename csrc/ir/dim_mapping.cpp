#include "ir/dim_mapping.h"

#include <algorithm>

#include "ir/op_info.h"
#include "symbolic/linearize.h"

namespace meshfuse::ir {
namespace {

using Kind = DimLink::Kind;

}  // namespace

DimLink same(int operand_dim, int result_dim) { return {Kind::Same, {operand_dim}, {result_dim}}; }

Links identity(int rank) {
  Links links;
  for (int d = 0; d < rank; ++d) links.push_back(same(d, d));
  return links;
}

Links identity_but(int rank, int dim, Kind kind, const Expr& offset, int64_t step) {
  Links links = identity(rank);
  links[dim] = {kind, {dim}, {dim}, offset, step};
  return links;
}

Links reshape_links(const layout::Shape& from, const layout::Shape& to) {
  Links links;
  std::vector<int> operand_dims;
  std::vector<int> result_dims;
  for (int d = 0; d < std::ssize(from); ++d) {
    if (from[d] == 1) {
      links.push_back({Kind::Fixed, {d}, {}});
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

Links dim_links(const Graph& graph, TensorId result, int position) {
  return info_of(graph[result]).links(graph, graph[result], position);
}

std::vector<int> other_dims(int rank, std::span<const int> dims) {
  std::vector<int> others;
  for (int dim = 0; dim < rank; ++dim) {
    if (std::ranges::find(dims, dim) == dims.end()) others.push_back(dim);
  }
  return others;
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
  for (const DimLink& link : info_of(result).links(graph, result, position)) {
    if (link.kind == DimLink::Kind::Regrouped) {
      const Expr flat =
          linearize(entries_at(at, link.result_dims), entries_at(result.shape, link.result_dims));
      const std::vector<Expr> parts = delinearize(flat, entries_at(operand.shape, link.operand_dims));
      for (size_t i = 0; i < parts.size(); ++i) mapped[link.operand_dims[i]] = parts[i];
    } else if (link.kind == DimLink::Kind::Same || link.kind == DimLink::Kind::Resized) {
      mapped[link.operand_dims[0]] = at[link.result_dims[0]] * link.step + link.offset;
    } else if (link.kind == DimLink::Kind::Fixed) {
      mapped[link.operand_dims[0]] = link.offset;
    }
  }
  return mapped;
}

}  // namespace meshfuse::ir
