// Indices share their parts, and each of these would take longer than any time limit if some pass walked them
// as trees. benchmarks/ has the times.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include "harness/run_program.h"
#include "meshfuse/planner.h"
#include "meshfuse/program_text.h"

namespace meshfuse::harness {
namespace {

/// Binds v0 to v<count>, each a shuffle of the one before, with as many groups as `shape` has middle dims.
std::string shuffles(int count, std::string_view shape, std::string_view order) {
  std::string text = "v0 = input(f32, [2, 120, 4])\n";
  for (int i = 0; i < count; ++i)
    text +=
        fmt::format("v{} = reshape(permute(reshape(v{}, {}), {}), [2, 120, 4])\n", i + 1, i, shape, order);
  return text;
}

TEST(LongChains, OfShufflesAreRight) {
  run_and_check(shuffles(50, "[2, 3, 40, 4]", "[0, 2, 1, 3]") + "output(v50)");
  run_and_check(shuffles(50, "[6, 5, 8, 4]", "[3, 1, 0, 2]") + "output(v50)");
}

TEST(LongChains, OfShufflesUnderAGatherOrAReductionGiveShortKernels) {
  for (const char* last : {"index_select(v50, 1, i)", "softmax(v50, 1)"}) {
    const std::string text = shuffles(50, "[2, 3, 40, 4]", "[0, 2, 1, 3]") +
                             fmt::format("i = input(i64, [7])\ny = {}\noutput(y)", last);
    EXPECT_LT(Planner(read_program(text)).emit_source().size(), 100000) << last;
    run_and_check(text);
  }
}

TEST(LongChains, OfHandScheduleStepsAreRight) {
  std::string program = "x = input(f32, [120])\ny = -x\n";
  for (int i = 0; i < 85; ++i) program += "y.split(0, 3)\ny.reorder([1, 0])\ny.merge(0)\n";
  run_and_check(program + "y.parallelize(0, TIDx)\noutput(y)");
}

}  // namespace
}  // namespace meshfuse::harness
