#include "ir/backward.h"

#include <algorithm>

#include "ir/op_info.h"
#include "support/check.h"
#include "support/dtype.h"

namespace meshfuse::ir {
namespace {

bool gives_bool(PointwiseKind kind) {
  using enum PointwiseKind;
  return kind == Eq || kind == Ne || kind == Lt || kind == Le || kind == Gt || kind == Ge || kind == IsNan;
}

/// An op can round its own result, which spares the graph a cast.
Formula rounded_to(Formula x, DType dtype) {
  const Tensor& tensor = x.tensor();
  const auto* op = tensor.as<Pointwise>();
  const bool can_round = op != nullptr && op->kind != PointwiseKind::Cast && op->approximate &&
                         tensor.dtype != dtype && tensor.dtype == compute_type(dtype);
  return can_round ? x.backward->add(*op, tensor.operands, dtype, tensor.shape) : cast(x, dtype);
}

}  // namespace

Formula Backward::cotangent(int number) {
  const std::optional<TensorId> known = cotangent_of(results_.at(number));
  return known ? at(*known) : zeros(result(number).dtype(), result(number).shape());
}

void Backward::give(int position, Formula cotangent) {
  if (!wants(position)) return;
  const Formula target = operand(position);
  if (cotangent.rank() != target.rank()) internal_error("a derivative gives a cotangent of another rank");
  const bool is_own_work = cotangent.id > results_.back() && cotangent.id == graph_.size() - 1;
  accumulate(target.id,
             (is_own_work ? rounded_to(cotangent, target.dtype()) : cast(cotangent, target.dtype())).id);
}

void Backward::refuse() const {
  const Tensor& tensor = graph_[results_.front()];
  fail("grad: {} has no derivative{}; detach its result or its operands", op_name(tensor),
       tensor.origin.empty() ? "" : fmt::format(" (at {})", tensor.origin));
}

Formula Backward::add(Op op, std::vector<TensorId> operands, DType dtype, layout::Shape shape) {
  const bool is_number = std::holds_alternative<Pointwise>(op) &&
                         std::ranges::all_of(operands, [&](TensorId id) { return graph_[id].is_number; });
  return at(add_tensor({.op = std::move(op),
                        .operands = std::move(operands),
                        .dtype = dtype,
                        .shape = std::move(shape),
                        .is_number = is_number}));
}

std::vector<Formula> Backward::add_call(const LibraryCall& call, const std::vector<TensorId>& operands,
                                        const std::vector<std::pair<DType, layout::Shape>>& results) {
  std::vector<Formula> added;
  for (const auto& [dtype, shape] : results) {
    const auto result = static_cast<int>(added.size());
    added.push_back(
        at(add_tensor({.op = call, .operands = operands, .dtype = dtype, .shape = shape, .result = result})));
  }
  return added;
}

Formula Backward::number(double value, DType dtype) {
  const Number held = is_floating(dtype) ? Number(value) : Number(static_cast<int64_t>(value));
  const DType wide = is_floating(dtype) ? DType::F64 : DType::I64;
  return cast(at(add_tensor({.op = Constant{held}, .dtype = wide, .is_number = true})), compute_type(dtype));
}

Formula Backward::size(const Expr& value, DType dtype) {
  const Op op = value.constant() ? Op(Constant{value.value()}) : Op(SizeValue{value});
  return cast(at(add_tensor({.op = op, .dtype = DType::I64, .is_number = true})), compute_type(dtype));
}

Formula Backward::zeros(DType dtype, layout::Shape shape) {
  return add(Broadcast{}, {cast(number(0, dtype), dtype).id}, dtype, std::move(shape));
}

Formula compute(PointwiseKind kind, std::vector<FormulaOrConstant> operands) {
  const size_t first_value = kind == PointwiseKind::Where ? 1 : 0;
  Backward* backward = nullptr;
  std::optional<DType> work;
  layout::Shape shape;
  for (size_t i = 0; i < operands.size(); ++i) {
    const std::optional<Formula>& x = operands[i].formula;
    if (!x) continue;
    backward = x->backward;
    if (!x->tensor().is_number) shape = x->shape();
    if (i >= first_value && !work) work = compute_type(x->dtype());
  }
  if (!work) internal_error("a derivative computes on constants alone");
  std::vector<TensorId> ids;
  ids.reserve(operands.size());
  for (const FormulaOrConstant& x : operands)
    ids.push_back(x.formula ? x.formula->id : backward->number(x.constant, *work).id);
  const bool approximate = *work == DType::F32 && is_narrow_float(backward->result().dtype());
  return backward->add(Pointwise{kind, approximate && !gives_bool(kind)}, std::move(ids),
                       gives_bool(kind) ? DType::Bool : *work, std::move(shape));
}

Formula where(Formula condition, FormulaOrConstant a, FormulaOrConstant b) {
  return compute(PointwiseKind::Where, {condition, a, b});
}

Formula cast(Formula x, DType dtype) {
  return x.dtype() == dtype ? x : x.backward->add(Pointwise{PointwiseKind::Cast}, {x.id}, dtype, x.shape());
}

Formula reshape(Formula x, layout::Shape shape) {
  // Not through a reshape of the program's, which may be placed by hand, or a `detach`.
  if (x.tensor().as<Reshape>() != nullptr && x.tensor().pass == Pass::Backward && !x.tensor().sharding &&
      x.backward->at(x.tensor().operands[0]).shape() == shape) {
    x.backward->bypass(x.id);
    x.id = x.tensor().operands[0];
  }
  return x.shape() == shape ? x : x.backward->add(Reshape{}, {x.id}, x.dtype(), std::move(shape));
}

Formula permute(Formula x, std::vector<int> dims) {
  // A tensor that the program has placed by hand stays in use, so that its sharding holds.
  if (const auto* earlier = x.tensor().as<Permute>(); earlier != nullptr && !x.tensor().sharding) {
    for (int& dim : dims) dim = earlier->dims[dim];
    x.backward->bypass(x.id);
    x.id = x.tensor().operands[0];
  }
  if (std::ranges::is_sorted(dims)) return x;
  layout::Shape shape;
  for (const int dim : dims) shape.push_back(x.tensor().shape[dim]);
  return x.backward->add(Permute{std::move(dims)}, {x.id}, x.dtype(), std::move(shape));
}

Formula slice(Formula x, int dim, const Expr& start, const Expr& extent) {
  layout::Shape shape = x.shape();
  if (start == 0 && extent == shape[dim]) return x;
  shape[dim] = extent;
  return x.backward->add(Slice{dim, start}, {x.id}, x.dtype(), std::move(shape));
}

Formula concat(std::vector<Formula> pieces, int dim) {
  const Formula any = pieces.front();
  std::erase_if(pieces, [&](Formula piece) { return piece.tensor().shape[dim] == 0; });
  if (pieces.size() <= 1) return pieces.empty() ? any : pieces.front();
  layout::Shape shape = any.shape();
  shape[dim] = 0;
  std::vector<TensorId> ids;
  for (const Formula piece : pieces) {
    shape[dim] = shape[dim] + piece.tensor().shape[dim];
    ids.push_back(piece.id);
  }
  return any.backward->add(Concat{dim}, std::move(ids), any.dtype(), std::move(shape));
}

Formula sum(Formula x, std::vector<int> dims) {
  if (dims.empty()) return x;
  x = cast(x, compute_type(x.dtype()));
  layout::Shape kept;
  for (const int dim : other_dims(x.rank(), dims)) kept.push_back(x.tensor().shape[dim]);
  return x.backward->add(Reduce{.dims = std::move(dims)}, {x.id}, x.dtype(), std::move(kept));
}

Formula spread(Formula x, const std::vector<int>& dims, layout::Shape shape) {
  if (dims.empty()) return x;
  Broadcast op{other_dims(static_cast<int>(shape.size()), dims)};
  return x.backward->add(std::move(op), {x.id}, x.dtype(), std::move(shape));
}

Formula gather(Formula x, int dim, Formula index) {
  return x.backward->add(Gather{dim}, {x.id, index.id}, x.dtype(), index.shape());
}

// Spelled as `index_add` is, widened and narrowed again, which `compact_accumulators` looks for.
Formula scatter_into_zeros(layout::Shape shape, int dim, Formula index, Formula source) {
  Backward& op = *source.backward;
  const DType wide = compute_type(source.dtype());
  std::vector operands{cast(op.zeros(source.dtype(), shape), wide).id, index.id, cast(source, wide).id};
  return cast(op.add(Scatter{dim}, std::move(operands), wide, std::move(shape)), source.dtype());
}

}  // namespace meshfuse::ir
