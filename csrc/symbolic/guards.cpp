#include "symbolic/guards.h"

#include "support/check.h"

namespace meshfuse {

void Guards::record(const Expr& condition) {
  MESHFUSE_ASSERT(condition != 0);
  if (!condition.constant() && recorded_.insert(condition).second) conditions_.push_back(condition);
}

bool Guards::holds(const Expr& condition) {
  const bool answer = hint(condition) != 0;
  record(answer ? condition : negation(condition));
  return answer;
}

int64_t Guards::value(const Expr& e) {
  const int64_t answer = hint(e);
  record(eq(e, answer));
  return answer;
}

int64_t Guards::alignment(const Expr& e, int64_t limit) {
  const int64_t now = hint(e);
  int64_t answer = 1;
  while (answer < limit && now % (2 * answer) == 0) answer *= 2;
  record(answer == limit ? eq(e % limit, 0) : eq(e % (2 * answer), answer));
  return answer;
}

int64_t Guards::magnitude(const Expr& e, int64_t low, int64_t high) {
  const int64_t now = hint(e);
  int64_t answer = low;
  while (answer < high && answer < now) answer *= 2;
  if (answer > low) record(lt(answer / 2, e));
  if (answer < high) record(le(e, answer));
  return answer;
}

}  // namespace meshfuse
