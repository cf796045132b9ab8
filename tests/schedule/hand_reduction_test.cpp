// A hand schedule on a reduction runs as written, in one kernel, or is refused.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include "harness/run_program.h"

namespace meshfuse::harness {
namespace {

TEST(HandScheduledReduction, RunsInTheLoopsThatWereWritten) {
  for (const char* reduction : {"sum(x, 1)", "amax(x, 0)", "mean(x, 1)", "var(x, 1)", "argmax(x, 1)",
                                "sum(exp(x), 1, keepdim=True)"}) {
    const ProgramRun run =
        run_and_check(fmt::format("x = input(f32, [70, 70])\ny = {}\ny.split(0, 24)\ny.parallelize(0, "
                                  "BIDy)\ny.parallelize(1, TIDz)\noutput(y)",
                                  reduction));
    ASSERT_EQ(run.count("kernel"), 1) << reduction;
    const StepDescription& step = run.ranks[0].steps[0];
    EXPECT_EQ(step.grid, (std::array<int64_t, 3>{1, 3, 1})) << reduction;
    EXPECT_EQ(step.block, (std::array{1, 1, 24})) << reduction;
  }
}

TEST(HandScheduledReduction, AnUnsafeVectorIsRefused) {
  EXPECT_THAT(
      refusal_of(
          "x = input(f32, [7, 40])\ny = sum(x, 1)\ny.split(0, 4)\ny.parallelize(1, vectorize)\noutput(y)"),
      testing::HasSubstr("cannot vectorize y"));
}

}  // namespace
}  // namespace meshfuse::harness
