// Scalar values: the half of TileLowering that follows the dataflow.
#include <algorithm>

#include "lower/stage_lowering.h"
#include "support/check.h"

namespace meshfuse::kir {

TileLowering::TileLowering(KernelState& state, const Stage& stage, const LoopNest& nest)
    : state_(state), builder_(state.builder), problem_(state.context.problem), stage_(stage), nest_(nest) {
  const Dataflow& flow = problem_.flow;
  for (const int staging : stage.uses) used_stagings_[state.schedule.stagings[staging].value] = staging;
  std::vector<ValueId> targets = stage.reductions;
  for (const int staging : stage.fills) targets.push_back(state.schedule.stagings[staging].value);
  for (const int store : stage.stores) {
    targets.push_back(problem_.stores[store].value);
    for (const Expr& e : problem_.stores[store].at)
      std::ranges::copy(flow.bounded_in(e), std::back_inserter(targets));
  }
  needed_ = flow.needed_by(targets, [&](ValueId id) {
    return flow[id].kind == Value::Kind::Field || used_stagings_.contains(id);
  });
  for (const ValueId id : needed_) {
    const auto inherits = [&](ValueId input) { return varies_everywhere_.contains(input); };
    if (used_stagings_.contains(id) || std::ranges::any_of(flow.inputs_of(id), inherits))
      varies_everywhere_.insert(id);
  }
}

void TileLowering::close_to(size_t depth) {
  builder_.close_to(depth);
  std::erase_if(computed_, [&](const auto& entry) { return entry.second.depth > depth; });
}

ValueRef TileLowering::value(ValueId id) {
  if (const auto found = computed_.find(id); found != computed_.end()) return found->second.value;
  const ValueRef result = held_.contains(id) ? read_held(id) : compute(id);
  computed_[id] = {result, builder_.depth()};
  return result;
}

ValueRef TileLowering::read_held(ValueId id) {
  Held held = held_.at(id);
  // A staging has a copy for each lane, but an index that they share is wanted outside the loop over lanes.
  if ((problem_.roots_of(id) & nest_.moves.at(nest_.lane)) == 0) held.at.back() = 0;
  return builder_.read(held.buffer, std::move(held.at));
}

ValueRef TileLowering::compute(ValueId id) {
  const Value& v = problem_.flow[id];
  if (v.kind == Value::Kind::Field)
    return state_.reductions.at(v.operands[0]).field(builder_, v.expr.offset());
  for (const ValueId index : problem_.flow.bounded_in(v.expr)) value(index);
  std::vector<ValueRef> operands(v.operands.size());
  std::ranges::transform(v.operands, operands.begin(), [&](ValueId operand) { return value(operand); });
  switch (v.kind) {
    case Value::Kind::Number: {
      const auto* constant = problem_.graph[v.tensor].as<ir::Constant>();
      return constant != nullptr ? builder_.let(v.dtype, Literal{constant->value})
                                 : builder_.let(v.dtype, NumberArgument{v.tensor});
    }
    case Value::Kind::Zero: return builder_.let(v.dtype, Literal{int64_t{0}});
    case Value::Kind::Absent: return builder_.let(v.dtype, Literal{-0.0});
    case Value::Kind::Index: return builder_.let(v.dtype, IndexValue{nest_.indexing.resolve(v.expr)});
    case Value::Kind::Compute: return builder_.let(v.dtype, v.op, std::move(operands));
    case Value::Kind::Random: return builder_.let(v.dtype, Call{"random_uniform"}, std::move(operands));
    case Value::Kind::Bounded: {
      const Expr checked = both(has_work_for(id), nest_.indexing.resolve(v.expr));
      builder_.emit({BindIndex{v.coordinates[0], v.coordinates[0].extent() - 1, checked, operands[0]}});
      return operands[0];
    }
    default: internal_error("a load or reduction is used before it is lowered");
  }
}

/// A thread past the end of any loop has skipped reductions and staged values, so what it holds for an index
/// may be anything. An index that several elements of the tile share is judged at the first of them.
Expr TileLowering::has_work_for(ValueId index) const {
  Substitution first;
  for (const Expr& variable : nest_.whole_tile()) {
    const bool is_open = variable != nest_.lane && varies_everywhere_.contains(index);
    if (!is_open && (nest_.moves.at(variable) & problem_.roots_of(index)) == 0) first[variable] = 0;
  }
  return substitute(nest_.indexing.in_range(), first);
}

void TileLowering::bind_indices(const Access& access) {
  for (const Expr& e : {access.offset, access.mask}) {
    for (const ValueId index : problem_.flow.bounded_in(e)) value(index);
  }
}

void TileLowering::hoist_from(std::span<const Expr> variables) {
  ir::RootSet moving = 0;
  for (const Expr& variable : variables) moving |= nest_.moves.at(variable);
  for (const ValueId id : needed_) {
    const Value::Kind kind = problem_.flow[id].kind;
    if (kind == Value::Kind::Compute && (problem_.roots_of(id) & moving) == 0 &&
        !varies_everywhere_.contains(id))
      value(id);
  }
}

}  // namespace meshfuse::kir
