// Names each quotient and remainder as soon as its variables are in scope, outside the loops that do not
// change it:
//
//   for lane: y[i / 5 * 8 + lane] = x[i / 5]   becomes   k0 = i / 5
//                                                        for lane: y[k0 * 8 + lane] = x[k0]
#include <algorithm>
#include <unordered_set>

#include "lower/passes.h"
#include "symbolic/memo.h"

namespace meshfuse::lower {
namespace {

/// The variables that are defined, and the indices that are named, at some point.
using Scope = std::unordered_set<Expr>;

/// Names the divisions of one statement that can be computed just before it.
class DivisionFinder {
 public:
  DivisionFinder(Scope& scope, Block& names) : scope_(scope), names_(names) {}

  /// Looks into loops, but not into branches, which most threads may never take.
  void search(Statement& statement) {
    for (const Expr& index : statement.computed_indices()) is_ready(index);
    if (auto* loop = statement.as<Loop>()) {
      for (Statement& inner : loop->body) search(inner);
    }
  }

 private:
  /// Whether `e` can be computed in the scope. Names its divisions that can, inner ones first.
  bool is_ready(const Expr& e) {
    if (e.is_uniform() || scope_.contains(e)) return true;
    if (e.kind() == Expr::Kind::Symbol) return false;
    return ready_.of(e, [&] {
      bool ready = true;
      for (const Expr& operand : e.operands()) ready = is_ready(operand) && ready;
      if (ready && (e.kind() == Expr::Kind::Div || e.kind() == Expr::Kind::Mod)) {
        scope_.insert(e);
        names_.push_back({NameIndex{e}});
      }
      return ready;
    });
  }

  Scope& scope_;
  Block& names_;
  Memo<bool> ready_;
};

Block hoist_within(Block block, Scope scope) {
  Block out;
  for (Statement& statement : block) {
    DivisionFinder(scope, out).search(statement);
    if (const auto* bind = statement.as<BindIndex>()) scope.insert(bind->variable);
    if (Block* body = statement.body()) {
      Scope inner = scope;
      if (const auto* loop = statement.as<Loop>()) inner.insert(loop->variable);
      *body = hoist_within(std::move(*body), std::move(inner));
    }
    out.push_back(std::move(statement));
  }
  return out;
}

}  // namespace

Kernel hoist_indices(Kernel kernel) {
  Scope scope;
  for (const LaunchDimension& dimension : kernel.launch) scope.insert(dimension.variable);
  kernel.body = hoist_within(std::move(kernel.body), std::move(scope));
  return kernel;
}

}  // namespace meshfuse::lower
