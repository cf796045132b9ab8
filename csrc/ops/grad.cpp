// Reverse mode. The backward pass is built into the graph when `grad` is called, from the same primitives as
// the rest, so sharding propagation derives its collectives and `grad` can differentiate it again.
#include <algorithm>

#include "ir/op_info.h"
#include "meshfuse/ops.h"
#include "ops/call.h"
#include "ops/primitives.h"
#include "support/dtype.h"

namespace meshfuse {
namespace {

using namespace ops;

/// The cotangents of a graph's tensors, as far as reverse mode has come.
struct Cotangents {
  std::vector<bool> is_wanted;  ///< whether it depends on a tensor whose gradient is asked for
  std::vector<std::optional<TensorId>> sums;
};

class BackwardInBuilder final : public ir::Backward {
 public:
  BackwardInBuilder(Builder& b, Cotangents& cotangents, std::vector<TensorId> operands,
                    std::vector<TensorId> results)
      : Backward(b.graph, std::move(operands), std::move(results)), b_(b), cotangents_(cotangents) {}

 private:
  TensorId add_tensor(ir::Tensor tensor) override {
    if (!tensor.is_number) {
      const TensorId id =
          b_.add(std::move(tensor.op), std::move(tensor.operands), tensor.dtype, std::move(tensor.shape));
      b_.graph[id].result = tensor.result;
      return id;
    }
    if (const auto* op = tensor.as<ir::Pointwise>())  // which folds constants
      return pointwise(b_, *op, std::move(tensor.operands), tensor.dtype);
    return b_.add_number(std::move(tensor.op), {}, tensor.dtype);
  }

  std::optional<TensorId> cotangent_of(TensorId id) const override { return cotangents_.sums[id]; }
  bool is_wanted(TensorId id) const override { return cotangents_.is_wanted[id]; }

  void bypass(TensorId view) override { b_.bypassed_views.insert(view); }

  void accumulate(TensorId id, TensorId cotangent) override {
    std::optional<TensorId>& sum = cotangents_.sums[id];
    sum = sum ? b_.add(ir::Pointwise{ir::PointwiseKind::Add}, {*sum, cotangent}, b_[id].dtype, b_[id].shape)
              : cotangent;
  }

  Builder& b_;
  Cotangents& cotangents_;
};

const CompositeDerivative* composite_of(const Builder& b, TensorId id) {
  const auto found = b.composites.find(id);
  return found != b.composites.end() ? found->second.get() : nullptr;
}

std::vector<bool> dependents_of(const Builder& b, std::span<const TensorId> variables) {
  std::vector<bool> depends(b.graph.size());
  for (const TensorId id : variables) depends[id] = true;
  for (TensorId id = 0; id < b.graph.size(); ++id) {
    if (depends[id] || !is_floating(b[id].dtype)) continue;
    const CompositeDerivative* composite = composite_of(b, id);
    depends[id] = std::ranges::any_of(composite != nullptr ? composite->operands : b[id].operands,
                                      [&](TensorId operand) { return depends[operand]; });
  }
  return depends;
}

/// A builder adds all results of an op side by side.
std::vector<TensorId> results_with(const Builder& b, TensorId id) {
  std::vector<TensorId> results(ir::info_of(b[id]).counts.results);
  for (int number = 0; number < std::ssize(results); ++number) results[number] = id - b[id].result + number;
  return results;
}

/// Goes back from `y`. All users of a tensor come after it, so its cotangent is complete when it is reached.
void propagate_back(Builder& b, TensorId y, Cotangents& cotangents) {
  std::vector<bool> is_done(cotangents.sums.size());
  for (TensorId id = y; id >= 0; --id) {
    if (!cotangents.sums[id] || is_done[id]) continue;
    const CompositeDerivative* composite = composite_of(b, id);
    const std::vector<TensorId> operands = composite != nullptr ? composite->operands : b[id].operands;
    const std::vector<TensorId> results = composite != nullptr ? composite->results : results_with(b, id);
    for (const TensorId result : results) is_done[result] = true;
    if (std::ranges::none_of(operands, [&](TensorId x) { return cotangents.is_wanted[x]; })) continue;
    const TensorId first_new = b.graph.size();
    BackwardInBuilder op(b, cotangents, operands, results);
    composite != nullptr ? composite->rule(op, b) : ir::info_of(b[id]).derivative(op);
    // A fault in the backward pass is best looked for at the op that it comes from.
    for (TensorId made = first_new; made < b.graph.size(); ++made) {
      if (!b[id].origin.empty()) b.graph[made].origin = b[id].origin;
      b.graph[made].pass = ir::Pass::Backward;
    }
  }
}

/// The last tensor of an earlier backward pass that `y` depends on, or -1.
TensorId last_gradient_behind(const Builder& b, TensorId y) {
  std::vector<bool> is_behind(y + 1);
  is_behind[y] = true;
  for (TensorId id = y; id >= 0; --id) {
    if (!is_behind[id]) continue;
    if (b[id].pass == ir::Pass::Backward) return id;
    const CompositeDerivative* composite = composite_of(b, id);
    for (const TensorId operand : composite != nullptr ? composite->operands : b[id].operands)
      is_behind[operand] = true;
  }
  return -1;
}

/// With `p = transpose(w)`, the backward pass of `matmul(x, p)` multiplies by `w`, and not by a transpose of
/// `p`. A second derivative by `p` would miss that product.
void refuse_bypassed_views(const Builder& b, TensorId y, std::span<const TensorId> variables) {
  for (const TensorId x : variables) {
    if (!b.bypassed_views.contains(x) || last_gradient_behind(b, y) <= x) continue;
    b.refuse(
        "cannot differentiate a gradient by {}, a {} whose operand the earlier grad has read in its place; "
        "make it with clone(...), or differentiate by that operand",
        b.graph.label(x), ir::op_name(b[x]));
  }
}

TensorId floating_tensor(const Call& call, const Tensor& x, std::string_view what) {
  const TensorId id = call.tensor(x);
  if (!is_floating(x.dtype())) {
    const std::string& name = call.builder()[id].name;
    call.builder().refuse("needs {} to be floating, and {} is {}", what, name.empty() ? "it" : name,
                          name_of(x.dtype()));
  }
  return id;
}

TensorId first_cotangent(const Call& call, TensorId y, const std::optional<Tensor>& given) {
  Builder& b = call.builder();
  if (!given) {
    if (b[y].rank() > 0)
      b.refuse("needs a cotangent for a y of shape {}, or else a y of rank 0", b.describe(b[y].shape));
    return filled(b, b[y].dtype, {}, number(b, 1.0));
  }
  const TensorId cotangent = given->is_number() ? filled(b, b[y].dtype, {}, Access::id(*given))
                                                : floating_tensor(call, *given, "the cotangent");
  if (!b.unify_shapes(y, cotangent)) {
    b.refuse("needs a cotangent of y's shape {}, and got {}", b.describe(b[y].shape),
             b.describe(b[cotangent].shape));
  }
  return convert(b, cotangent, b[y].dtype);
}

}  // namespace

std::vector<Tensor> grad(const Tensor& y, const std::vector<Tensor>& xs,
                         const std::optional<Tensor>& cotangent) {
  Call call("grad", {y, xs, cotangent});
  Builder& b = call.builder();
  const TensorId result = floating_tensor(call, y, "y");
  if (xs.empty()) b.refuse("needs at least one tensor to differentiate by");
  std::vector<TensorId> variables;
  variables.reserve(xs.size());
  for (const Tensor& x : xs) variables.push_back(floating_tensor(call, x, "each x"));
  refuse_bypassed_views(b, result, variables);

  const TensorId first_new = b.graph.size();
  Cotangents cotangents{dependents_of(b, variables), std::vector<std::optional<TensorId>>(first_new)};
  const TensorId seed = first_cotangent(call, result, cotangent);
  if (cotangents.is_wanted[result]) cotangents.sums[result] = seed;
  propagate_back(b, result, cotangents);

  std::vector<TensorId> gradients;
  for (const TensorId x : variables) {
    std::optional<TensorId> sum = cotangents.sums[x];
    // The gradient of x + 1 is the cotangent itself. A view of it can be marked as the backward pass's.
    if (sum && *sum < first_new) sum = b.add(ir::Reshape{}, {*sum}, b[x].dtype, b[x].shape);
    gradients.push_back(sum ? *sum : filled(b, b[x].dtype, Shape(b[x].shape), number(b, 0.0)));
  }
  std::vector<Tensor> results = call.finish_all(std::move(gradients));
  for (TensorId id = first_new; id < b.graph.size(); ++id) b.graph[id].pass = ir::Pass::Backward;
  return results;
}

Tensor detach(const Tensor& x) {
  Call call("detach", {x});
  Builder& b = call.builder();
  const TensorId value = call.tensor(x);
  const TensorId view = b.add(ir::Reshape{}, {value}, x.dtype(), b[value].shape);
  b.define_derivative({}, {view}, [](ir::Backward& /*op*/) {});
  return call.finish(view);
}

}  // namespace meshfuse
