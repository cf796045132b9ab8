#pragma once

#include <map>
#include <unordered_map>

#include "symbolic/expr.h"

namespace meshfuse {

/// Remembers a recursive analysis's answer for each part of an expression, and for each value of one more
/// argument if it has one.
template <typename Answer>
class Memo {
 public:
  template <typename Compute>
  Answer of(const Expr& e, const Compute& compute) {
    return of(e, 0, compute);
  }

  template <typename Compute>
  Answer of(const Expr& e, int64_t argument, const Compute& compute) {
    if (e.operands().empty()) return compute();
    auto& known = answers_[argument];
    if (const auto found = known.find(e); found != known.end()) return found->second;
    return known.emplace(e, compute()).first->second;
  }

 private:
  std::map<int64_t, std::unordered_map<Expr, Answer>> answers_;
};

}  // namespace meshfuse
