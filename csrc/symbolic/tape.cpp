#include "symbolic/tape.h"

#include "symbolic/integer.h"

namespace meshfuse {

Tape::Tape(std::span<const Expr> parameters) : initial_(parameters.size()) {
  for (size_t i = 0; i < parameters.size(); ++i) slots_.emplace(parameters[i], static_cast<int>(i));
}

int Tape::emit(Expr::Kind kind, int left, int right) {
  const int result = static_cast<int>(initial_.size());
  initial_.push_back(0);
  instructions_.push_back({kind, result, left, right});
  return result;
}

int Tape::add(const Expr& e) {
  if (const auto found = slots_.find(e); found != slots_.end()) return found->second;
  if (e.kind() == Expr::Kind::Symbol) internal_error("the symbol {} is no parameter of the call", e.name());
  int slot = 0;
  if (e.constant()) {
    slot = static_cast<int>(initial_.size());
    initial_.push_back(e.offset());
  } else if (e.kind() == Expr::Kind::Sum) {
    slot = add(e.offset());
    for (const Term& term : e.terms()) {
      int part = add(term.monomial);
      if (term.coefficient != 1) part = emit(Expr::Kind::Product, part, add(term.coefficient));
      slot = emit(Expr::Kind::Sum, slot, part);
    }
  } else {
    slot = add(e.operands().front());
    if (e.operands().size() == 1) slot = emit(e.kind(), slot, slot);
    for (const Expr& operand : e.operands().subspan(1)) slot = emit(e.kind(), slot, add(operand));
  }
  return slots_[e] = slot;
}

void Tape::run(std::span<int64_t> slots) const {
  for (const Instruction& step : instructions_)
    slots[step.result] = apply(step.kind, slots[step.left], slots[step.right]);
}

}  // namespace meshfuse
