#include "dataflow/dataflow.h"

#include <algorithm>
#include <unordered_set>

#include "ir/dim_mapping.h"
#include "ir/op_info.h"
#include "support/check.h"
#include "support/overloaded.h"
#include "symbolic/linearize.h"

namespace meshfuse::dataflow {

size_t Dataflow::ValueHash::operator()(const Value& value) const {
  size_t hash =
      value.expr.hash() + static_cast<size_t>(value.tensor) * 131 + static_cast<size_t>(value.op.kind);
  for (const ValueId operand : value.operands) hash = hash * 1000003 + operand;
  for (const Expr& coordinate : value.coordinates) hash = hash * 1000003 + coordinate.hash();
  return hash;
}

ValueId Dataflow::add(Value value) {
  const auto [entry, is_new] = ids_.emplace(value, size());
  if (is_new) values_.push_back(std::move(value));
  return entry->second;
}

ValueId Dataflow::index(const Expr& e, DType dtype) {
  return add({.kind = Value::Kind::Index, .dtype = dtype, .expr = e});
}

ValueId Dataflow::choose(const Expr& condition, ValueId if_true, ValueId if_false) {
  if (condition.constant()) return condition == 0 ? if_false : if_true;
  return add({.kind = Value::Kind::Compute,
              .dtype = values_[if_true].dtype,
              .operands = {index(condition, DType::Bool), if_true, if_false},
              .op = {ir::PointwiseKind::Where}});
}

bool Dataflow::is_zero(ValueId id) const {
  const Value& value = values_[id];
  const auto* constant =
      value.kind == Value::Kind::Number ? (*graph_)[value.tensor].as<ir::Constant>() : nullptr;
  return value.kind == Value::Kind::Zero ||
         (constant != nullptr && (*constant == ir::Constant{0.0} || *constant == ir::Constant{int64_t{0}}));
}

ValueId Dataflow::field(ValueId reduction, int64_t number) {
  return add({.kind = Value::Kind::Field,
              .dtype = values_[reduction].dtype,
              .operands = {reduction},
              .expr = number});
}

ValueId Dataflow::converted(ValueId value, DType dtype) {
  if (values_[value].dtype == dtype) return value;
  return add(
      {.kind = Value::Kind::Compute, .dtype = dtype, .operands = {value}, .op = {ir::PointwiseKind::Cast}});
}

ValueId Dataflow::read_operand(ir::TensorId id, int position, const Coordinates& at, const Expr& mask) {
  return read((*graph_)[id].operands[position], ir::operand_coordinates(*graph_, id, position, at), mask);
}

ValueId Dataflow::read(ir::TensorId id, Coordinates at, const Expr& mask) {
  const ir::Tensor& tensor = (*graph_)[id];
  if (tensor.is_number) return add({.kind = Value::Kind::Number, .dtype = tensor.dtype, .tensor = id});
  if (mask == 0 || std::ranges::count(tensor.shape, 0) > 0) return zero(tensor.dtype);
  if (const auto found = defined_.find(id); found != defined_.end()) {
    if (values_[found->second].kind != Value::Kind::Reduction) return found->second;
    return converted(field(found->second, ir::field_count(tensor) > 1 ? at.back().value() : 0), tensor.dtype);
  }
  if (ruled_out_.contains(id)) return zero(tensor.dtype);
  for (size_t d = 0; d < at.size(); ++d) {
    if (tensor.shape[d] == 1 && (!tensor.sharding || tensor.sharding->dims[d].empty())) at[d] = 0;
  }
  Value load{.kind = Value::Kind::Load,
             .dtype = tensor.dtype,
             .expr = mask,
             .tensor = id,
             .coordinates = std::move(at)};
  if (in_memory_(id)) return add(std::move(load));
  if (const auto found = reads_.find(load); found != reads_.end()) return found->second;
  const ValueId value = compute(id, load.coordinates, mask);
  reads_.emplace(std::move(load), value);
  return value;
}

ValueId Dataflow::compute(ir::TensorId id, const Coordinates& at, const Expr& mask) {
  const ir::Tensor& tensor = (*graph_)[id];
  evaluated_.push_back(id);
  const auto first_operand = [&] { return converted(read_operand(id, 0, at, mask), tensor.dtype); };
  const auto not_inlined = [&]() -> ValueId {
    internal_error("a kernel cannot compute {} element by element", ir::op_name(tensor));
  };
  return std::visit(
      Overloaded{
          [&](const ir::Pointwise& op) {
            std::vector<ValueId> operands(tensor.operands.size());
            for (int i = 0; i < std::ssize(operands); ++i) operands[i] = read_operand(id, i, at, mask);
            const bool copies = op.kind == ir::PointwiseKind::Copy || op.kind == ir::PointwiseKind::Cast;
            if (copies && values_[operands[0]].dtype == tensor.dtype) return operands[0];
            return add({.kind = Value::Kind::Compute,
                        .dtype = tensor.dtype,
                        .operands = std::move(operands),
                        .op = op});
          },
          [&](const ir::Iota&) { return index(at[0], DType::I64); },
          [&](const ir::Random&) {
            const Expr position = linearize(at, tensor.shape);
            return add({.kind = Value::Kind::Random,
                        .dtype = DType::F32,
                        .operands = {read(tensor.operands[0], {}), read(tensor.operands[1], {}),
                                     index(position / 4, DType::I64), index(position % 4, DType::I64)}});
          },
          [&](const ir::Concat& op) { return concatenate(id, op.dim, at, mask); },
          [&](const ir::Gather& op) { return gather(id, op.dim, at, mask); },
          [&](const ir::ResizePiece& op) { return resize_piece(id, op.dim, at, mask); },
          [&](const ir::Reshard&) { return reshard(id, at, mask); },
          [&](const ir::SamePiece&) { return first_operand(); },
          [&](const ir::Broadcast&) { return first_operand(); },
          [&](const ir::Reshape&) { return first_operand(); },
          [&](const ir::Permute&) { return first_operand(); },
          [&](const ir::Slice& op) {
            has_flips_ |= op.step < 0;
            return first_operand();
          },
          [&](const ir::Fields&) { return first_operand(); },
          [&](const ir::Scatter&) { return first_operand(); },  // which is what it starts as
          [&](const ir::Input&) { return not_inlined(); },
          [&](const ir::Constant&) { return not_inlined(); },
          [&](const ir::ScalarParameter&) { return not_inlined(); },
          [&](const ir::SizeValue&) { return not_inlined(); },
          [&](const ir::Reduce&) { return not_inlined(); },
          [&](const ir::Scan&) { return not_inlined(); },
          [&](const ir::Sort&) { return not_inlined(); },
          [&](const ir::SortKeys&) { return not_inlined(); },
          [&](const ir::LibraryCall&) { return not_inlined(); },
          [&](const ir::Ring&) { return not_inlined(); },
          [&](const ir::Communicate&) { return not_inlined(); },
          [&](const ir::PeerReshard&) { return not_inlined(); },
      },
      tensor.op);
}

ValueId Dataflow::concatenate(ir::TensorId id, int dim, const Coordinates& at, const Expr& mask) {
  const ir::Tensor& tensor = (*graph_)[id];
  const int last = static_cast<int>(tensor.operands.size()) - 1;
  Seams seams{at[dim]};
  // Each operand that may be selected, with the condition that the coordinate is not past its end.
  std::vector<std::pair<Expr, ValueId>> candidates;
  std::optional<ValueId> masked_load;
  int not_zero = 0;
  Coordinates inner = at;
  for (int position = 0; position <= last; ++position) {
    const ir::TensorId operand = tensor.operands[position];
    const Expr& extent = (*graph_)[operand].shape[dim];
    // The outermost bounds follow from the result's own, but only within its mask.
    const Expr reached = position == 0 ? 1 : le(0, inner[dim]);
    const Expr not_past = position == last ? 1 : lt(inner[dim], extent);
    const bool is_chosen = !candidates.empty() && candidates.back().first == 1;
    if (!is_chosen && not_past != 0) {
      const Expr within = both(mask, both(reached, not_past));
      const ValueId piece = read(operand, inner, within);
      candidates.emplace_back(not_past, piece);
      if (values_[piece].kind == Value::Kind::Load && values_[piece].expr == within) masked_load = piece;
      if (!is_zero(piece)) ++not_zero;
    }
    seams.ends.push_back(position == 0 ? extent : seams.ends.back() + extent);
    inner[dim] = inner[dim] - extent;
  }
  if (candidates.size() > 1) seams_.push_back(std::move(seams));
  if (masked_load && not_zero == 1) return *masked_load;  // which gives the zeros around it too
  ValueId result = candidates.back().second;
  for (size_t i = candidates.size() - 1; i-- > 0;)
    result = choose(candidates[i].first, candidates[i].second, result);
  return result;
}

Expr Dataflow::bounded_index(ir::TensorId index, const Coordinates& at, const Expr& extent,
                             const Expr& mask) {
  const ValueId element = read(index, at, mask);
  for (const auto& [variable, id] : bounded_) {
    if (values_[id].operands[0] == element && values_[id].expr == mask && variable.extent() == extent + 1)
      return variable;
  }
  const Expr variable = Expr::variable(fmt::format("index{}", bounded_.size()), extent + 1);
  bounded_[variable] = add({.kind = Value::Kind::Bounded,
                            .dtype = DType::I64,
                            .operands = {element},
                            .expr = mask,
                            .coordinates = {variable}});
  return variable;
}

ValueId Dataflow::gather(ir::TensorId id, int dim, const Coordinates& at, const Expr& mask) {
  const ir::Tensor& tensor = (*graph_)[id];
  const ir::Tensor& table = (*graph_)[tensor.operands[0]];
  Coordinates inner = ir::operand_coordinates(*graph_, id, 0, at);
  inner[dim] = bounded_index(tensor.operands[1], at, table.shape[dim], mask);
  const Expr held = table.layout().dims[dim].holds(inner[dim]);
  const Expr found = both(lt(inner[dim], table.shape[dim]), held);
  const ValueId checked = bounded_.at(inner[dim]);
  const ValueId element = read(tensor.operands[0], std::move(inner), both(mask, found));
  const bool masked_load_suffices = held == 1 || !is_floating(tensor.dtype);  // it gives +0
  if (masked_load_suffices && values_[element].kind == Value::Kind::Load && !found.constant()) return element;
  // Naming the checked index keeps its check even where no index can be in range.
  const ValueId condition =
      add({.kind = Value::Kind::Index, .dtype = DType::Bool, .operands = {checked}, .expr = found});
  return add(
      {.kind = Value::Kind::Compute,
       .dtype = tensor.dtype,
       .operands = {condition, element, masked_load_suffices ? zero(tensor.dtype) : absent(tensor.dtype)},
       .op = {ir::PointwiseKind::Where}});
}

Dataflow::Addend Dataflow::scatter(ir::TensorId id, const Coordinates& at) {
  const ir::Tensor& tensor = (*graph_)[id];
  const ir::Scatter& op = *tensor.as<ir::Scatter>();
  evaluated_.push_back(id);
  Addend addend{.at = at, .value = read(tensor.operands[2], at)};
  layout::Shape indexed = (*graph_)[tensor.operands[2]].shape;
  indexed[op.dim] = op.reshaped_extent ? *op.reshaped_extent : tensor.shape[op.dim];
  addend.at[op.dim] = bounded_index(tensor.operands[1], at, indexed[op.dim]);
  addend.mask = lt(addend.at[op.dim], indexed[op.dim]);
  if (op.reshaped_extent) addend.at = delinearize(linearize(addend.at, indexed), tensor.shape);
  const layout::LocalLayout piece = tensor.layout();
  for (int d = 0; d < tensor.rank(); ++d) {
    if (d == op.dim || op.reshaped_extent) addend.mask = both(addend.mask, piece.dims[d].holds(addend.at[d]));
  }
  return addend;
}

ValueId Dataflow::resize_piece(ir::TensorId id, int dim, const Coordinates& at, const Expr& mask) {
  const ir::Tensor& tensor = (*graph_)[id];
  const layout::LocalDim from = (*graph_)[tensor.operands[0]].layout().dims[dim];
  const Expr local = tensor.layout().dims[dim].to_local(at[dim]);
  Coordinates inner = at;
  inner[dim] = from.to_global(local);
  if (tensor.operands.size() == 1) return read(tensor.operands[0], std::move(inner), mask);
  const Expr is_held = lt(local, from.extent());
  const ValueId element = read(tensor.operands[0], std::move(inner), both(mask, is_held));
  return choose(is_held, element, read(tensor.operands[1], {}));
}

ValueId Dataflow::reshard(ir::TensorId id, const Coordinates& at, const Expr& mask) {
  const ir::Tensor& tensor = (*graph_)[id];
  const std::optional<layout::Sharding>& before = (*graph_)[tensor.operands[0]].sharding;
  const layout::Sharding after = tensor.layout().sharding;
  Expr holds_value = 1;
  for (const int axis : after.partial) {
    if (!before || std::ranges::count(before->partial, axis) == 0)
      holds_value = both(holds_value, eq(after.mesh->axes[axis].coordinate, 0));
  }
  return choose(holds_value, read_operand(id, 0, at, both(mask, holds_value)), absent(tensor.dtype));
}

std::vector<ValueId> Dataflow::addends(ir::TensorId id, const Coordinates& at, const Expr& mask) {
  const ir::Tensor& tensor = (*graph_)[id];
  const auto& op = std::get<ir::Reduce>(tensor.op);
  const ir::TensorId operand = tensor.operands[0];
  evaluated_.push_back(id);
  std::vector<ValueId> operands;
  if (op.merges_states && ir::field_count(op.kind) > 1) {
    Coordinates with_field = at;
    with_field.emplace_back();
    for (int number = 0; number < ir::field_count(op.kind); ++number) {
      with_field.back() = number;
      operands.push_back(read(operand, with_field, mask));
    }
  } else {
    operands.push_back(read(operand, at, mask));
    if (op.kind == ir::ReduceKind::ArgMax) {
      operands.push_back(
          index(linearize(ir::entries_at(at, op.dims), ir::entries_at((*graph_)[operand].shape, op.dims)),
                DType::I64));
    }
  }
  return operands;
}

std::vector<ValueId> Dataflow::ordered_operands(ir::TensorId id, const Coordinates& at, const Expr& mask) {
  evaluated_.push_back(id);
  std::vector<ValueId> operands;
  for (const ir::TensorId operand : (*graph_)[id].operands) operands.push_back(read(operand, at, mask));
  return operands;
}

ValueId Dataflow::state_of(ir::TensorId id, std::vector<ValueId> operands, int64_t elements,
                           layout::RootSet reduced, const Expr& mask) {
  return add({.kind = Value::Kind::Reduction,
              .dtype = (*graph_)[id].dtype,
              .operands = std::move(operands),
              .expr = negation(mask),
              .tensor = id,
              .reduced = reduced,
              .elements = elements});
}

std::vector<ValueId> Dataflow::bounded_in(const Expr& e) const {
  std::vector<ValueId> found;
  for (const auto& [variable, id] : bounded_) {
    if (depends_on(e, variable)) found.push_back(id);
  }
  std::ranges::sort(found);
  return found;
}

std::vector<ValueId> Dataflow::inputs_of(ValueId id) const {
  const Value& value = values_[id];
  std::vector<ValueId> inputs = value.operands;
  std::ranges::copy(bounded_in(value.expr), std::back_inserter(inputs));
  if (value.kind == Value::Kind::Load) {
    for (const Expr& coordinate : value.coordinates)
      std::ranges::copy(bounded_in(coordinate), std::back_inserter(inputs));
  }
  return inputs;
}

std::vector<ValueId> Dataflow::needed_by(std::span<const ValueId> targets,
                                         const std::function<bool(ValueId)>& stop) const {
  std::unordered_set<ValueId> seen;
  std::vector<ValueId> pending(targets.begin(), targets.end());
  while (!pending.empty()) {
    const ValueId id = pending.back();
    pending.pop_back();
    if (seen.insert(id).second && !stop(id)) std::ranges::copy(inputs_of(id), std::back_inserter(pending));
  }
  std::vector<ValueId> needed(seen.begin(), seen.end());
  std::ranges::sort(needed);
  return needed;
}

}  // namespace meshfuse::dataflow
