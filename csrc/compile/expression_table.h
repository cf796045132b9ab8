#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "symbolic/tape.h"

namespace meshfuse::compile {

/// A fixed set of expressions, evaluated together for each new call.
class ExpressionTable {
 public:
  class Values {
   public:
    /// `e` is a constant or one of the table's expressions.
    int64_t operator()(const Expr& e) const;
    std::vector<int64_t> operator()(std::span<const Expr> expressions) const;

   private:
    friend class ExpressionTable;
    const ExpressionTable* table_ = nullptr;
    std::vector<int64_t> slots_;
  };

  /// Each symbol of `expressions` is among `parameters` or has its value in `fixed`.
  ExpressionTable(std::span<const Expr> parameters, const Bindings& fixed, std::span<const Expr> expressions);

  /// `arguments` starts with the parameters' values. Throws Error if a value overflows.
  Values evaluate(std::span<const int64_t> arguments) const;
  /// For a table of conditions.
  bool all_hold(std::span<const int64_t> arguments) const;

 private:
  size_t parameter_count_;
  Tape tape_;
  std::vector<int64_t> initial_;
  std::unordered_map<Expr, int> slot_of_;
};

}  // namespace meshfuse::compile
