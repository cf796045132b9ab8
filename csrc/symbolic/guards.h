#pragma once

#include <memory>
#include <unordered_set>
#include <vector>

#include "symbolic/expr.h"

namespace meshfuse {

/// The planners' only view of sizes, strides and addresses. Each answer is true of the call being
/// planned and is recorded as a condition; the plan serves every later call that meets them all.
/// In a call with n = 1000:
///
///   holds(lt(n, 512))   false   records n >= 512
///   alignment(n, 16)    8       records n % 16 == 8
///   magnitude(n)        1024    records n > 512 and n <= 1024
class Guards {
 public:
  explicit Guards(Bindings call) : call_(std::make_shared<const Bindings>(std::move(call))) {}
  /// Answers for the same call, for a question whose answer the plan will not depend on.
  Guards scratch() const { return Guards(call_); }

  bool holds(const Expr& condition);
  /// The exact value, which ties the plan to it.
  int64_t value(const Expr& e);
  /// The largest power of two, up to `limit`, that divides `e`.
  int64_t alignment(const Expr& e, int64_t limit);
  /// The smallest power of two that is at least `e`, kept within the powers of two [low, high].
  int64_t magnitude(const Expr& e, int64_t low = 1, int64_t high = int64_t{1} << 62);

  /// The value in this call, recording nothing: for messages, and for choices that stay right
  /// whatever the value is and that other ranks need not share.
  int64_t hint(const Expr& e) const { return evaluate(e, *call_); }
  const Bindings& call() const { return *call_; }
  const std::vector<Expr>& conditions() const { return conditions_; }

 private:
  explicit Guards(std::shared_ptr<const Bindings> call) : call_(std::move(call)) {}
  void record(const Expr& condition);

  std::shared_ptr<const Bindings> call_;
  std::vector<Expr> conditions_;
  std::unordered_set<Expr> recorded_;
};

}  // namespace meshfuse
