#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ir/dim_mapping.h"

namespace meshfuse::ir {

class Backward;

enum class Execution : std::uint8_t {
  Given,       ///< by the caller
  View,        ///< each element is one of the first operand's, found through the links
  Inline,      ///< a kernel can compute any one element by itself
  Reduction,   ///< a kernel goes over the operand
  Ordering,    ///< the threads that share a row work out its elements together
  Scatter,     ///< a kernel goes over the source, and adds or stores into the result
  Library,     ///< a step of its own
  Collective,  ///< a step of its own, on every rank
  Exchange,    ///< a kernel sends the operand to its peers, and receives the result
};

/// How pending sums pass through an op.
struct Linearity {
  /// Sets of operand positions. Where all of one set are partial along an axis and the other
  /// operands are whole, each device's result is an addend of the true result. An add has {{0, 1}},
  /// and a mul has {{0}, {1}}: it can carry the pending sum of either operand, but not of both.
  std::vector<std::vector<int>> carriers;
  /// Whether that changes no more than the order of a sum. It does not where it would round each
  /// addend to a narrow type, or convert it.
  bool keeps_precision = true;
  /// Whether the op only moves or negates values.
  bool exact = true;
  /// The operand that the op's own sum starts from, which must count once however many devices share that
  /// sum.
  std::optional<int> starting_operand;
};

/// All that the compiler knows of an op, apart from how to compute its values. No field has a default, so an
/// op that leaves one out does not compile.
struct OpInfo {
  struct Counts {
    int least_operands, most_operands, results;
  };
  using LinksOf = Links (*)(const Graph& graph, const Tensor& tensor, int position);
  using LinearityOf = Linearity (*)(const Graph& graph, const Tensor& tensor);
  using AttributesOf = std::string (*)(const Graph& graph, const Tensor& tensor);
  using DerivativeOf = void (*)(Backward& op);

  OpInfo(std::string_view op_name, Execution how, Counts how_many, LinksOf links_of, LinearityOf linearity_of,
         DerivativeOf derivative_of, AttributesOf attributes_of)
      : name(op_name),
        execution(how),
        counts(how_many),
        links(links_of),
        linearity(linearity_of),
        derivative(derivative_of),
        attributes(attributes_of) {}

  std::string_view name;  ///< in snake case, as in program files and reports
  Execution execution;
  Counts counts;
  LinksOf links;  ///< see `dim_links`
  LinearityOf linearity;
  DerivativeOf derivative;  ///< see ir/backward.h
  AttributesOf attributes;  ///< for dumps
};

OpInfo info_of(const Tensor& tensor);

inline std::string_view op_name(const Tensor& tensor) { return info_of(tensor).name; }
inline Execution execution_of(const Tensor& tensor) { return info_of(tensor).execution; }
/// Of the states that a reduction yields, or that cross devices inside a kernel; 1 for any other tensor.
int field_count(const Tensor& tensor);
inline bool can_be_inlined(const Tensor& tensor) {
  return execution_of(tensor) == Execution::View || execution_of(tensor) == Execution::Inline;
}
/// The dim that a scan or a sort goes along; nothing for any other op.
std::optional<int> ordered_dim(const Tensor& tensor);
inline bool is_pointwise(const Tensor& tensor, PointwiseKind kind) {
  const auto* op = tensor.as<Pointwise>();
  return op != nullptr && op->kind == kind;
}

/// Whether it is a cast to a larger type, which its users can do for themselves at no cost in memory.
inline bool widens(const Graph& graph, const Tensor& tensor) {
  return is_pointwise(tensor, PointwiseKind::Cast) &&
         size_of(tensor.dtype) > size_of(graph[tensor.operands[0]].dtype);
}
inline Linearity linearity_of(const Graph& graph, TensorId id) {
  return info_of(graph[id]).linearity(graph, graph[id]);
}

}  // namespace meshfuse::ir
