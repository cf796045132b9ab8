#include "meshfuse/ops.h"
#include "ops/call.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "support/dtype.h"

namespace meshfuse {
namespace {

using namespace ops;

void check_heads(Builder& b, TensorId q, TensorId k, TensorId v) {
  const DType dtype = b[q].dtype;
  if (b[k].dtype != dtype || b[v].dtype != dtype) {
    b.refuse("needs q, k and v of one dtype, and got {}, {} and {}", name_of(dtype), name_of(b[k].dtype),
             name_of(b[v].dtype));
  }
  if (!is_floating(dtype) || is_fp8(dtype)) b.refuse("does not take {} operands", name_of(dtype));
  const std::string shapes =
      fmt::format("{}, {} and {}", b.describe(b[q].shape), b.describe(b[k].shape), b.describe(b[v].shape));
  if (b[q].rank() != 4 || b[k].rank() != 4 || b[v].rank() != 4)
    b.refuse("needs q, k and v of shape [batch, heads, length, width], and got {}", shapes);
  const auto match = [&](TensorId x, TensorId y, int dim, std::string_view what) {
    if (!b.unify(Expr(b[x].shape[dim]), Expr(b[y].shape[dim])))
      b.refuse("{} differ; q, k and v have shapes {}", what, shapes);
  };
  match(q, k, 0, "the batches of q and k");
  match(q, v, 0, "the batches of q and v");
  match(k, v, 1, "the heads of k and v");
  match(k, v, 2, "the lengths of k and v");
  match(q, k, 3, "the widths of q and k");
  const Expr heads = b[q].shape[1], key_heads = b[k].shape[1];
  if (heads != key_heads && !b.assume(both(lt(0, key_heads), eq(heads % max(key_heads, 1), 0)),
                                      "attention needs the heads of k to divide those of q"))
    b.refuse("the heads of k do not divide those of q; q, k and v have shapes {}", shapes);
}

TensorId scale_of(Call& call, TensorId q, const std::optional<Operand>& scale) {
  Builder& b = call.builder();
  if (!scale) {
    const TensorId width = convert(b, size_number(b, max(b[q].shape[3], 1)), DType::F64);
    return pointwise(b, {ir::PointwiseKind::Rsqrt}, {width}, DType::F64);
  }
  const TensorId given = call.operand(*scale);
  if (!b[given].is_number) b.refuse("needs a number as its scale, and got a tensor");
  return convert(b, given, DType::F64);
}

}  // namespace

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, bool causal,
                 const std::optional<Operand>& scale) {
  Call call("attention", {q, k, v, keyword("causal", causal), keyword("scale", scale)});
  Builder& b = call.builder();
  std::vector operands{call.tensor(q), call.tensor(k), call.tensor(v)};
  check_heads(b, operands[0], operands[1], operands[2]);
  operands.push_back(scale_of(call, operands[0], scale));
  const Shape rows(b[operands[0]].shape.begin(), b[operands[0]].shape.end() - 1);
  Shape shape = rows;
  shape.push_back(b[operands[2]].shape[3]);
  const std::vector<TensorId> results = b.add_results(ir::LibraryCall{ir::Attention{causal}}, operands,
                                                      {{q.dtype(), shape}, {compute_type(q.dtype()), rows}});
  return call.finish(results.front());
}

}  // namespace meshfuse
