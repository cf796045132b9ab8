#include <algorithm>

#include "lower/passes.h"

namespace meshfuse::lower {
namespace {

/// Goes backwards, so that a value's users have all been seen before it is.
void sweep(Block& block, std::vector<bool>& used) {
  Block kept;
  for (size_t i = block.size(); i-- > 0;) {
    Statement& statement = block[i];
    if (Block* body = statement.body()) {
      sweep(*body, used);
      if (body->empty()) continue;
    }
    if (const auto* let = statement.as<Let>(); let != nullptr && !used[let->value]) continue;
    for (const ValueRef* value : statement.used_values()) used[*value] = true;
    kept.push_back(std::move(statement));
  }
  std::ranges::reverse(kept);
  block = std::move(kept);
}

}  // namespace

Kernel remove_dead_code(Kernel kernel) {
  std::vector<bool> used(kernel.value_types.size());
  sweep(kernel.body, used);
  return kernel;
}

}  // namespace meshfuse::lower
