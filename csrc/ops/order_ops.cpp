#include "meshfuse/ops.h"
#include "ops/call.h"
#include "ops/primitives.h"
#include "ops/promotion.h"

namespace meshfuse {
namespace {

using namespace ops;

/// The values and indices of the first `count` elements in order; of all, without a count.
std::vector<Tensor> first_in_order(Call& call, const Tensor& x, int dim, bool descending,
                                   const std::optional<Expr>& count) {
  Builder& b = call.builder();
  dim = wrap_dim(b, dim, x.rank());
  const TensorId rows = at_least_rank_1(b, call.tensor(x));
  Shape shape = b[rows].shape;
  if (count) {
    if (!b.assume(both(le(0, *count), le(*count, shape[dim])), "a k from 0 to the length of the dim"))
      b.refuse("needs a k from 0 to {}, the length of dim {}, and got {}", b.describe(shape[dim]), dim,
               b.describe(*count));
    shape[dim] = *count;
  }
  std::vector<TensorId> results =
      b.add_results(ir::Sort{dim, descending}, {rows}, {{x.dtype(), shape}, {DType::I64, shape}});
  if (x.rank() == 0 && shape[dim] == 1) {
    for (TensorId& result : results) result = without_dim(b, result, 0);
  }
  return call.finish_all(results);
}

}  // namespace

Tensor cumsum(const Tensor& x, int dim) {
  Call call("cumsum", {x, dim});
  Builder& b = call.builder();
  dim = wrap_dim(b, dim, x.rank());
  const DType dtype = is_floating(x.dtype()) ? x.dtype() : DType::I64;
  const TensorId addends = convert(b, at_least_rank_1(b, call.tensor(x)), accumulator_type(dtype));
  const TensorId sums = b.add(ir::Scan{dim}, {addends}, b[addends].dtype, b[addends].shape);
  return call.finish(convert(b, x.rank() == 0 ? without_dim(b, sums, 0) : sums, dtype));
}

std::vector<Tensor> sort(const Tensor& x, int dim, bool descending) {
  Call call("sort", {x, dim, keyword("descending", descending)});
  return first_in_order(call, x, dim, descending, std::nullopt);
}

std::vector<Tensor> topk(const Tensor& x, const Size& k, int dim, bool largest) {
  Call call("topk", {x, k, dim, keyword("largest", largest)});
  return first_in_order(call, x, dim, largest, call.size(k));
}

}  // namespace meshfuse
