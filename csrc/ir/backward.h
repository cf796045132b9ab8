#pragma once

#include <concepts>
#include <optional>
#include <vector>

#include "ir/graph.h"

// What a derivative is written with. The *cotangent* of a tensor is the gradient of the loss with respect to
// it, and has its shape and dtype. A rule turns the cotangents of an op's results into those of its operands:
//
//   void of_product(Backward& op) {
//     if (op.wants(0)) op.give(0, op.cotangent() * op.operand(1));
//     if (op.wants(1)) op.give(1, op.cotangent() * op.operand(0));
//   }
namespace meshfuse::ir {

class Backward;

/// A tensor or a number in a rule. Nothing broadcasts by itself. Arithmetic on narrow floats gives f32, so a
/// rule rounds once, when it gives its answer.
struct Formula {
  Backward* backward;
  TensorId id;

  /// Good until the next op is added.
  const Tensor& tensor() const;
  DType dtype() const { return tensor().dtype; }
  layout::Shape shape() const { return tensor().shape; }
  int rank() const { return tensor().rank(); }
};

/// One op or composite, as reverse mode meets it.
class Backward {
 public:
  Backward(const Graph& graph, std::vector<TensorId> operands, std::vector<TensorId> results)
      : graph_(graph), operands_(std::move(operands)), results_(std::move(results)) {}
  Backward(const Backward&) = delete;
  Backward& operator=(const Backward&) = delete;
  virtual ~Backward() = default;

  const Graph& graph() const { return graph_; }
  /// A copy, since adding an op moves the tensors.
  template <typename T>
  T op() const {
    return *graph_[results_.front()].as<T>();
  }
  int operand_count() const { return static_cast<int>(operands_.size()); }
  Formula operand(int position) { return at(operands_.at(position)); }
  Formula result(int number = 0) { return at(results_.at(number)); }
  /// Any tensor of the graph, such as a part of a composite.
  Formula at(TensorId id) { return {this, id}; }

  /// Whether the loss depends on that result. It does on one at least.
  bool has_cotangent(int number) const { return cotangent_of(results_.at(number)).has_value(); }
  /// Zeros where it does not.
  Formula cotangent(int number = 0);
  /// Whether the operand's cotangent is needed. That of a number or an integer never is.
  bool wants(int position) const { return is_wanted(operands_.at(position)); }
  /// Adds to the operand's cotangent, if that is wanted. To give nothing is to give zeros.
  void give(int position, Formula cotangent);
  /// Says that the op has no derivative, and names it.
  [[noreturn]] void refuse() const;

  Formula add(Op op, std::vector<TensorId> operands, DType dtype, layout::Shape shape);
  /// All results of a factored call, each with its dtype and shape.
  std::vector<Formula> add_call(const LibraryCall& call, const std::vector<TensorId>& operands,
                                const std::vector<std::pair<DType, layout::Shape>>& results);
  /// Of the type that arithmetic on `dtype` is done in.
  Formula number(double value, DType dtype);
  Formula size(const Expr& value, DType dtype);
  Formula zeros(DType dtype, layout::Shape shape);

  /// Says that the rule reads the operand of `view` in place of the view itself. What it builds then does not
  /// depend on the view, and cannot be differentiated by it.
  virtual void bypass(TensorId view) = 0;

 protected:
  virtual TensorId add_tensor(Tensor tensor) = 0;
  virtual std::optional<TensorId> cotangent_of(TensorId id) const = 0;
  virtual bool is_wanted(TensorId id) const = 0;
  virtual void accumulate(TensorId id, TensorId cotangent) = 0;

 private:
  const Graph& graph_;
  std::vector<TensorId> operands_, results_;
};

inline const Tensor& Formula::tensor() const { return backward->graph()[id]; }

/// An operand of arithmetic: a formula, or a constant that takes the type of the others.
struct FormulaOrConstant {
  // NOLINTBEGIN(google-explicit-constructor)
  FormulaOrConstant(Formula given) : formula(given) {}
  FormulaOrConstant(double value) : constant(value) {}
  // NOLINTEND(google-explicit-constructor)
  std::optional<Formula> formula;
  double constant = 0;
};

/// A comparison gives bool. One of the operands at least is a formula, besides a Where's condition.
Formula compute(PointwiseKind kind, std::vector<FormulaOrConstant> operands);
Formula where(Formula condition, FormulaOrConstant a, FormulaOrConstant b);

template <typename A, typename B>
concept EitherIsFormula = std::same_as<A, Formula> || std::same_as<B, Formula>;

inline Formula operator-(Formula x) { return compute(PointwiseKind::Neg, {x}); }
template <typename A, typename B>
  requires EitherIsFormula<A, B>
Formula operator+(A a, B b) {
  return compute(PointwiseKind::Add, {a, b});
}
template <typename A, typename B>
  requires EitherIsFormula<A, B>
Formula operator-(A a, B b) {
  return compute(PointwiseKind::Sub, {a, b});
}
template <typename A, typename B>
  requires EitherIsFormula<A, B>
Formula operator*(A a, B b) {
  return compute(PointwiseKind::Mul, {a, b});
}
template <typename A, typename B>
  requires EitherIsFormula<A, B>
Formula operator/(A a, B b) {
  return compute(PointwiseKind::Div, {a, b});
}

// Each of these returns its operand where it would change nothing.

Formula cast(Formula x, DType dtype);
Formula reshape(Formula x, layout::Shape shape);
Formula permute(Formula x, std::vector<int> dims);
Formula slice(Formula x, int dim, const Expr& start, const Expr& extent);
Formula concat(std::vector<Formula> pieces, int dim);
/// In the type that arithmetic on `x` is done in. `dims` ascend.
Formula sum(Formula x, std::vector<int> dims);
/// Repeats `x` along `dims` of `shape`, which it lacks: what undoes the shape of a `sum`.
Formula spread(Formula x, const std::vector<int>& dims, layout::Shape shape);
Formula gather(Formula x, int dim, Formula index);
/// Zeros of `shape`, to which each element of `source` is added at its index: what undoes a `gather`.
Formula scatter_into_zeros(layout::Shape shape, int dim, Formula index, Formula source);

}  // namespace meshfuse::ir
