#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "ir/attention.h"

#include "support/dtype.h"
#include "transforms/simplify.h"

namespace meshfuse::transforms {
namespace {

using ir::PointwiseKind;
using ir::TensorId;
using namespace ir::attention_operand;

/// What the fused kernels take, forward and backward, on every GPU that has them.
constexpr int64_t kWidestHead = 128, kHeadWidthStep = 8;

/// Empty if they take this call.
std::string why_unfit(const ir::Graph& graph, const ir::Tensor& call, Guards& guards) {
  const ir::Tensor &q = graph[call.operands[kQueries]], &v = graph[call.operands[kValues]];
  if (q.dtype != DType::F16 && q.dtype != DType::BF16)
    return fmt::format("the fused kernels take f16 and bf16, and not {}", name_of(q.dtype));
  for (const Expr& width : {q.shape[3], v.shape[3]}) {
    if (!guards.holds(both(eq(width % kHeadWidthStep, 0), both(lt(0, width), le(width, kWidestHead)))))
      return fmt::format("the fused kernels take heads whose width is a multiple of {}, up to {}",
                         kHeadWidthStep, kWidestHead);
  }
  return guards.holds(both(lt(0, v.shape[1]), lt(1, v.shape[2])))
             ? ""
             : "the fused kernels need two keys at least";
}

/// Spells one call out. Like the fused kernels it keeps the scores wide, and rounds their weights to the
/// operands' type for the next product.
class AttentionSpeller {
 public:
  AttentionSpeller(ir::Graph& graph, ir::Tensor call)
      : graph_(graph), call_(std::move(call)), dtype_(call_.dtype), wide_(compute_type(dtype_)) {}

  /// By result.
  std::vector<TensorId> results() {
    const TensorId scale = number(ir::Pointwise{PointwiseKind::Cast}, wide_, {call_.operands[kScale]});
    const TensorId q = call_.operands[kQueries], k = for_each_head(call_.operands[kKeys]),
                   v = for_each_head(call_.operands[kValues]);
    const TensorId scores = masked(apply(PointwiseKind::Mul, {product_of(q, transposed(k), wide_), scale}));
    return call_.as<ir::Attention>() != nullptr ? forward(scores, v) : backward(scores, scale, q, k, v);
  }

 private:
  std::vector<TensorId> forward(TensorId scores, TensorId v) {
    using enum PointwiseKind;
    const TensorId largest = reduced(ir::ReduceKind::Max, scores, 3);
    const TensorId exponentials = apply(Exp, {apply(Sub, {scores, along_rows(largest, scores)})});
    const TensorId total = reduced(ir::ReduceKind::Sum, exponentials, 3);
    const TensorId weights = apply(Mul, {exponentials, along_rows(apply(Reciprocal, {total}), scores)});
    return {product_of(converted(weights, dtype_), v, dtype_), apply(Add, {largest, apply(Log, {total})})};
  }

  std::vector<TensorId> backward(TensorId scores, TensorId scale, TensorId q, TensorId k, TensorId v) {
    using enum PointwiseKind;
    const TensorId dy = call_.operands[kOutputGradient];
    const TensorId weights =
        apply(Exp, {apply(Sub, {scores, along_rows(call_.operands[kStatistics], scores)})});
    const TensorId mean = reduced(ir::ReduceKind::Sum, apply(Mul, {dy, call_.operands[kOutput]}), 3);
    const TensorId centered = apply(Sub, {product_of(dy, transposed(v), wide_), along_rows(mean, scores)});
    const TensorId of_scores = converted(apply(Mul, {apply(Mul, {weights, centered}), scale}), dtype_);
    return {product_of(of_scores, k, dtype_), summed_over_groups(of_scores, q),
            summed_over_groups(converted(weights, dtype_), dy)};
  }

  TensorId add(ir::Op op, std::vector<TensorId> operands, DType dtype, layout::Shape shape) {
    return graph_.add({.op = std::move(op),
                       .operands = std::move(operands),
                       .dtype = dtype,
                       .shape = std::move(shape),
                       .origin = call_.origin,
                       .pass = call_.pass});
  }
  TensorId number(ir::Op op, DType dtype, std::vector<TensorId> operands = {}) {
    const TensorId id = add(std::move(op), std::move(operands), dtype, {});
    graph_[id].is_number = true;
    return id;
  }
  TensorId apply(PointwiseKind kind, const std::vector<TensorId>& operands) {
    return add(ir::Pointwise{kind, is_narrow_float(dtype_)}, operands, wide_, graph_[operands[0]].shape);
  }
  TensorId converted(TensorId x, DType dtype) {
    return graph_[x].dtype == dtype ? x
                                    : add(ir::Pointwise{PointwiseKind::Cast}, {x}, dtype, graph_[x].shape);
  }
  TensorId reduced(ir::ReduceKind kind, TensorId x, int dim) {
    layout::Shape shape = graph_[x].shape;
    shape.erase(shape.begin() + dim);
    return add(ir::Reduce{kind, {dim}}, {x}, wide_, std::move(shape));
  }
  TensorId along_rows(TensorId per_row, TensorId like) {
    return add(ir::Broadcast{{0, 1, 2}}, {per_row}, wide_, graph_[like].shape);
  }
  TensorId transposed(TensorId x) {
    layout::Shape shape = graph_[x].shape;
    std::swap(shape[2], shape[3]);
    return add(ir::Permute{{0, 1, 3, 2}}, {x}, graph_[x].dtype, std::move(shape));
  }
  TensorId product_of(TensorId a, TensorId b, DType dtype) {
    layout::Shape shape = graph_[a].shape;
    shape[3] = graph_[b].shape[3];
    return add(ir::LibraryCall{ir::Matmul{}}, {a, b}, dtype, std::move(shape));
  }

  Expr heads() const { return graph_[call_.operands[kQueries]].shape[1]; }
  Expr key_heads() const { return graph_[call_.operands[kKeys]].shape[1]; }
  /// [batch, key heads, group, keys, width]
  layout::Shape in_groups(layout::Shape shape) const {
    shape[1] = key_heads();
    shape.insert(shape.begin() + 2, heads() / max(key_heads(), 1));
    return shape;
  }

  TensorId for_each_head(TensorId by_key_head) {
    if (heads() == key_heads()) return by_key_head;
    layout::Shape shape = graph_[by_key_head].shape;
    const TensorId repeated = add(ir::Broadcast{{0, 1, 3, 4}}, {by_key_head}, dtype_, in_groups(shape));
    shape[1] = heads();
    return add(ir::Reshape{}, {repeated}, dtype_, std::move(shape));
  }

  /// a' b, added up for each key head.
  TensorId summed_over_groups(TensorId a, TensorId b) {
    if (heads() == key_heads()) return product_of(transposed(a), b, dtype_);
    const TensorId by_head = product_of(transposed(a), b, wide_);
    const TensorId grouped = add(ir::Reshape{}, {by_head}, wide_, in_groups(graph_[by_head].shape));
    return converted(reduced(ir::ReduceKind::Sum, grouped, 2), dtype_);
  }

  TensorId masked(TensorId scores) {
    if (!ir::is_causal(call_)) return scores;
    const layout::Shape shape = graph_[scores].shape;
    const auto index_along = [&](int dim) {
      return add(ir::Broadcast{{dim}}, {add(ir::Iota{}, {}, DType::I64, {shape[dim]})}, DType::I64, shape);
    };
    const TensorId is_seen =
        add(ir::Pointwise{PointwiseKind::Le}, {index_along(3), index_along(2)}, DType::Bool, shape);
    const TensorId nothing = number(ir::Constant{-std::numeric_limits<double>::infinity()}, wide_);
    return add(ir::Pointwise{PointwiseKind::Where}, {is_seen, scores, nothing}, wide_, shape);
  }

  ir::Graph& graph_;
  ir::Tensor call_;  ///< its first result
  DType dtype_, wide_;
};

}  // namespace

ir::Graph decompose_attention(ir::Graph graph, const std::string& why_no_kernels, Guards& guards) {
  std::vector<TensorId> spelled;  // the results of the latest call, unless that stays
  graph.rewrite([&](ir::Tensor tensor) {
    if (ir::is_attention(tensor) && tensor.result == 0) {
      const std::string why = why_no_kernels.empty() ? why_unfit(graph, tensor, guards) : why_no_kernels;
      spelled = why.empty() ? std::vector<TensorId>() : AttentionSpeller(graph, tensor).results();
      const std::string note = "attention runs as matmuls and a softmax, which store its scores: " + why;
      if (!why.empty() && std::ranges::count(graph.notes, note) == 0) graph.notes.push_back(note);
    }
    if (!ir::is_attention(tensor) || spelled.empty()) return graph.add(std::move(tensor));
    // The last op of each result takes over its name, and whatever the program has asked of it.
    const TensorId id = spelled[tensor.result];
    ir::Tensor& last = graph[id];
    tensor.op = last.op;
    tensor.operands = last.operands;
    tensor.result = 0;
    last = std::move(tensor);
    return id;
  });
  return graph;
}

}  // namespace meshfuse::transforms
