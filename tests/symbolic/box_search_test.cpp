#include "symbolic/box_search.h"

#include <gtest/gtest.h>

#include "harness/draws.h"

namespace meshfuse {
namespace {

int64_t constant_value(const Expr& e) { return evaluate(e, {}); }

TEST(BoxSearch, AgreesWithEnumeration) {
  int decided = 0, proved = 0;
  const int cases = harness::case_count(400);
  for (int seed = 0; seed < cases; ++seed) {
    harness::Draws draws(seed);
    const auto draw = [&](int64_t most) { return draws.between(1, most); };
    const int64_t rows = draw(12) + 1, columns = draw(40) + 1, width = draw(9), pitch = draw(12),
                  shift = draw(5), limit = draw(rows * columns);
    const Expr row = Expr::variable("row", rows), column = Expr::variable("column", columns),
               flat = row * columns + column;
    const Expr address = flat / width * pitch + flat % width - shift;
    const Expr condition = both(lt(flat, limit), lt(draw(4) - 2, column));

    std::vector<int64_t> seen;
    for (int64_t i = 0; i < rows * columns; ++i) {
      const Bindings point{{row, i / columns}, {column, i % columns}};
      if (evaluate(condition, point) != 0) seen.push_back(evaluate(address, point));
    }
    EXPECT_NEAR(share_where(condition, constant_value) * static_cast<double>(rows * columns),
                static_cast<double>(seen.size()), 1e-6)
        << seed;
    if (seen.empty()) continue;
    const auto [least, most] = std::ranges::minmax(seen);
    const Interval allowed{least + (draws.chance(25) ? 1 : 0), most - (draws.chance(25) ? 1 : 0)};
    const RangeVerdict verdict = check_range(address, condition, allowed, constant_value);
    const bool holds = allowed.min == least && allowed.max == most;
    EXPECT_FALSE(holds ? verdict.counterexample.has_value() : verdict.proved) << seed;
    decided += verdict.proved || verdict.counterexample ? 1 : 0;
    proved += verdict.proved ? 1 : 0;
  }
  EXPECT_GE(decided, cases * 9 / 10);
  EXPECT_GE(proved, cases / 3);
}

}  // namespace
}  // namespace meshfuse
