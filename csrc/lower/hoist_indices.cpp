#include <algorithm>
#include <unordered_set>

#include "lower/passes.h"

namespace meshfuse::kir {
namespace {

/// The variables that are defined, and the indices that are named, at some point.
using Scope = std::unordered_set<Expr>;

/// Adds the divisions in `e` that could be computed in `scope`, inner ones first. Returns whether `e` could.
bool collect_divisions(const Expr& e, Scope& scope, Block& names) {
  if (e.is_uniform() || scope.contains(e)) return true;
  if (e.kind() == Expr::Kind::Symbol) return false;
  bool ready = true;
  for (const Expr& operand : e.operands()) ready = collect_divisions(operand, scope, names) && ready;
  if (ready && (e.kind() == Expr::Kind::Div || e.kind() == Expr::Kind::Mod)) {
    scope.insert(e);
    names.push_back({NameIndex{e}});
  }
  return ready;
}

/// Looks into loops, but not into branches, which most threads may never take.
void collect_from(Statement& statement, Scope& scope, Block& names) {
  for (const Expr* index : statement.indices()) collect_divisions(*index, scope, names);
  if (auto* loop = statement.as<Loop>()) {
    for (Statement& inner : loop->body) collect_from(inner, scope, names);
  }
}

Block hoist_within(Block block, Scope scope) {
  Block out;
  for (Statement& statement : block) {
    collect_from(statement, scope, out);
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

}  // namespace meshfuse::kir
