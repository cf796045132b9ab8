#include "compile/expression_table.h"

#include <algorithm>

namespace meshfuse::compile {
namespace {

std::vector<Expr> all_symbols(std::span<const Expr> parameters, const Bindings& fixed) {
  std::vector<Expr> symbols(parameters.begin(), parameters.end());
  for (const auto& [symbol, value] : fixed) symbols.push_back(symbol);
  return symbols;
}

}  // namespace

ExpressionTable::ExpressionTable(std::span<const Expr> parameters, const Bindings& fixed,
                                 std::span<const Expr> expressions)
    : parameter_count_(parameters.size()), tape_(all_symbols(parameters, fixed)) {
  for (const Expr& e : expressions) slot_of_.emplace(e, tape_.add(e));
  initial_ = tape_.initial_slots();
  size_t slot = parameter_count_;
  for (const auto& [symbol, value] : fixed) initial_[slot++] = value;
}

ExpressionTable::Values ExpressionTable::evaluate(std::span<const int64_t> arguments) const {
  Values values;
  values.table_ = this;
  values.slots_ = initial_;
  std::ranges::copy(arguments.first(parameter_count_), values.slots_.begin());
  tape_.run(values.slots_);
  return values;
}

bool ExpressionTable::all_hold(std::span<const int64_t> arguments) const {
  const Values values = evaluate(arguments);
  return std::ranges::all_of(slot_of_, [&](const auto& entry) { return values.slots_[entry.second] != 0; });
}

int64_t ExpressionTable::Values::operator()(const Expr& e) const {
  if (const auto value = e.constant()) return *value;
  return slots_[table_->slot_of_.at(e)];
}

std::vector<int64_t> ExpressionTable::Values::operator()(std::span<const Expr> expressions) const {
  std::vector<int64_t> values;
  values.reserve(expressions.size());
  for (const Expr& e : expressions) values.push_back((*this)(e));
  return values;
}

}  // namespace meshfuse::compile
