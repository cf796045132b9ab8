#include "meshfuse/ops.h"
#include "ops/call.h"
#include "ops/primitives.h"
#include "ops/promotion.h"

namespace meshfuse {
namespace {

using namespace ops;

TensorId index_tensor(Builder& b, TensorId index) {
  if (!is_integer(b[index].dtype)) b.refuse("needs an integer index, and got {}", name_of(b[index].dtype));
  return convert(b, at_least_rank_1(b, index), DType::I64);
}

/// A list of indices for `dim`, repeated along the other dims of `x`.
TensorId repeated_index(Builder& b, TensorId x, int dim, TensorId index) {
  if (b[index].rank() > 1)
    b.refuse("needs an index with one dim, and got shape {}", b.describe(b[index].shape));
  index = index_tensor(b, index);
  Shape shape = b[x].shape;
  shape[dim] = b[index].shape[0];
  return broadcast_along(b, index, {dim}, shape);
}

/// The leading part of `x` that has the shape of `index`, but for `free_dim` if there is one. Nothing if `x`
/// is smaller.
std::optional<TensorId> leading_part(Builder& b, TensorId x, TensorId index, std::optional<int> free_dim) {
  if (b[x].rank() != b[index].rank()) return std::nullopt;
  for (int d = 0; d < b[x].rank(); ++d) {
    const Expr wanted = b[index].shape[d];
    if (d == free_dim || b.unify(b[x].shape[d], wanted)) continue;
    if (!b.assume(le(wanted, b[x].shape[d]), "an index that is no larger than the tensor"))
      return std::nullopt;
    x = sliced(b, x, d, 0, wanted);
  }
  return x;
}

/// The part of `x` that the elements of `index` can name along `dim`.
TensorId part_beside_index(Builder& b, TensorId x, TensorId index, int dim) {
  const std::optional<TensorId> part = leading_part(b, x, index, dim);
  if (!part) {
    b.refuse("an index of shape {} does not fit within shape {} outside dim {}", b.describe(b[index].shape),
             b.describe(b[x].shape), dim);
  }
  return *part;
}

/// `x` with `part` in place of its leading part.
TensorId with_leading_part(Builder& b, TensorId x, TensorId part) {
  for (int d = 0; d < b[x].rank(); ++d) {
    const Expr taken = b[part].shape[d], extent = b[x].shape[d];
    if (taken == extent) continue;
    const TensorId head = with_leading_part(b, sliced(b, x, d, 0, taken), part);
    const TensorId tail = sliced(b, x, d, taken, extent - taken);
    return taken == 0 ? tail : b.add(ir::Concat{d}, {head, tail}, b[x].dtype, b[x].shape);
  }
  return part;
}

enum class Write : std::uint8_t { Replace, Add };

/// `source` has the shape of `positions`.
TensorId scattered(Builder& b, Write write, TensorId target, int dim, TensorId positions, TensorId source) {
  const DType dtype = b[target].dtype;
  if (b[source].dtype != dtype)
    b.refuse("needs a source of dtype {}, and got {}", name_of(dtype), name_of(b[source].dtype));
  const DType work = write == Write::Add ? accumulator_type(dtype) : dtype;
  std::vector operands{convert(b, target, work), positions, convert(b, source, work)};
  return convert(b, b.add(ir::Scatter{dim, write == Write::Add}, std::move(operands), work, b[target].shape),
                 dtype);
}

/// Each index says where a whole slice of the source goes.
Tensor write_slices(std::string_view name, Write write, const Tensor& x, int dim, const Tensor& index,
                    const Tensor& source) {
  Call call(name, {x, dim, index, source});
  Builder& b = call.builder();
  dim = wrap_dim(b, dim, x.rank());
  const TensorId target = at_least_rank_1(b, call.tensor(x));
  const TensorId slices = at_least_rank_1(b, call.tensor(source));
  const TensorId positions = repeated_index(b, target, dim, call.tensor(index));
  if (!b.unify_shapes(positions, slices))
    b.refuse("needs a source of shape {}, and got {}", b.describe(b[positions].shape),
             b.describe(b[slices].shape));
  const TensorId result = scattered(b, write, target, dim, positions, slices);
  return call.finish(x.rank() == 0 ? without_dim(b, result, 0) : result);
}

/// Each index says where one element of the source goes.
Tensor write_elements(std::string_view name, Write write, const Tensor& x, int dim, const Tensor& index,
                      const Operand& source) {
  Call call(name, {x, dim, index, source});
  Builder& b = call.builder();
  dim = wrap_dim(b, dim, x.rank());
  const TensorId whole = at_least_rank_1(b, call.tensor(x));
  const TensorId positions = index_tensor(b, call.tensor(index));
  const TensorId target = part_beside_index(b, whole, positions, dim);
  const TensorId given = call.operand(source);
  const std::optional<TensorId> elements =
      b[given].is_number ? filled(b, x.dtype(), Shape(b[positions].shape), given)
                         : leading_part(b, at_least_rank_1(b, given), positions, std::nullopt);
  if (!elements) {
    b.refuse("an index of shape {} does not fit within a source of shape {}", b.describe(b[positions].shape),
             b.describe(b[given].shape));
  }
  const TensorId result = with_leading_part(b, whole, scattered(b, write, target, dim, positions, *elements));
  return call.finish(x.rank() == 0 ? without_dim(b, result, 0) : result);
}

}  // namespace

Tensor index_select(const Tensor& x, int dim, const Tensor& index) {
  Call call("index_select", {x, dim, index});
  Builder& b = call.builder();
  dim = wrap_dim(b, dim, x.rank());
  const TensorId table = at_least_rank_1(b, call.tensor(x));
  const TensorId positions = repeated_index(b, table, dim, call.tensor(index));
  const TensorId result = b.add(ir::Gather{dim}, {table, positions}, x.dtype(), b[positions].shape);
  if (x.rank() > 0) return call.finish(result);
  if (!b.unify(b[result].shape[0], 1)) b.refuse("a tensor of rank 0 takes exactly one index");
  return call.finish(without_dim(b, result, 0));
}

Tensor gather(const Tensor& x, int dim, const Tensor& index) {
  Call call("gather", {x, dim, index});
  Builder& b = call.builder();
  dim = wrap_dim(b, dim, x.rank());
  const TensorId source = at_least_rank_1(b, call.tensor(x));
  const TensorId positions = index_tensor(b, call.tensor(index));
  const TensorId table = part_beside_index(b, source, positions, dim);
  const TensorId result = b.add(ir::Gather{dim}, {table, positions}, x.dtype(), b[positions].shape);
  return call.finish(index.rank() == 0 ? without_dim(b, result, 0) : result);
}

Tensor index_add(const Tensor& x, int dim, const Tensor& index, const Tensor& source) {
  return write_slices("index_add", Write::Add, x, dim, index, source);
}

Tensor index_copy(const Tensor& x, int dim, const Tensor& index, const Tensor& source) {
  return write_slices("index_copy", Write::Replace, x, dim, index, source);
}

Tensor scatter(const Tensor& x, int dim, const Tensor& index, const Operand& source) {
  return write_elements("scatter", Write::Replace, x, dim, index, source);
}

Tensor scatter_add(const Tensor& x, int dim, const Tensor& index, const Operand& source) {
  return write_elements("scatter_add", Write::Add, x, dim, index, source);
}

}  // namespace meshfuse
