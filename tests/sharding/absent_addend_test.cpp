// What a device lacks of a pending sum must not show in the result, to the bit.
#include <gmock/gmock.h>

#include <cmath>

#include "harness/run_program.h"
#include "meshfuse/planner.h"
#include "meshfuse/program_text.h"

namespace meshfuse::sharding_tests {
namespace {

struct Lacking {
  const char* name;
  const char* body;  ///< binds y
  double expected;
};

constexpr double kInf = std::numeric_limits<double>::infinity();

/// `ones` and `negative_zeros` leave the last device an empty shard. `zeros` and `infinities` are whole.
constexpr std::string_view kInputs = R"(m = mesh(a=4)
n = dim(3)
ones = input(f32, [n, 4], shard=[a, None])
negative_zeros = input(f32, [n, 4], shard=[a, None])
zeros = input(f32, [4])
infinities = input(f32, [4, 4])
i = input(i64, [4])
)";

HostTensors constant_inputs(const Fusion& fusion) {
  const std::map<std::string, double> values{
      {"ones", 1}, {"negative_zeros", -0.0}, {"zeros", 0}, {"infinities", kInf}};
  HostTensors inputs = random_inputs(fusion, 0);
  for (auto& [name, tensor] : inputs) {
    for (int64_t at = 0; at < tensor.element_count(); ++at)
      tensor.set(at, name == "i" ? Number(at % 3) : Number(values.at(name)));
  }
  return inputs;
}

class AbsentAddends : public testing::TestWithParam<Lacking> {};

TEST_P(AbsentAddends, ChangeNothingWhetherTheSumIsFinishedOrLeftPending) {
  for (const char* output : {"output(y)", "output(y, partial=[a])"}) {
    const Fusion fusion = read_program(std::string(kInputs) + GetParam().body + "\n" + output);
    const harness::ProgramRun run = harness::run_fusion(fusion, {.inputs = constant_inputs(fusion)});
    const HostTensor& y = run.outputs.at("y");
    ASSERT_GT(y.element_count(), 0);
    for (int64_t at = 0; at < y.element_count(); ++at) {
      const double got = std::get<double>(y.get(at));
      EXPECT_THAT(got, testing::NanSensitiveDoubleEq(GetParam().expected)) << output;
      EXPECT_TRUE(std::isnan(got) || std::signbit(got) == std::signbit(GetParam().expected)) << output;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    Programs, AbsentAddends,
    testing::ValuesIn(std::vector<Lacking>{
        {"EmptyShardOverZero", "y = sum(sum(ones, 0) / zeros)", kInf},
        {"EmptyShardTimesInfinity", "y = sum(sum(ones, 0) * infinities)", kInf},
        {"EmptyProductOverZero", "y = sum(matmul(transpose(ones, 0, 1), ones) / zeros)", kInf},
        {"EmptyShardIntoAMatmul", "y = sum(matmul(sum(ones, 0, keepdim=True), infinities))", kInf},
        {"NoTermsAnywhereIsStillNaN", "y = sum(sum(slice(ones, 0, 0, 0), 0) / zeros)", std::nan("")},
        {"LookupOfNegativeZero", "y = index_select(negative_zeros, 0, i)", -0.0},
        {"NarrowLookupOfNegativeZero", "y = index_select(cast(negative_zeros, f8e4m3), 0, i)", -0.0},
        {"NegatedLookupOfZero", "y = -index_select(ones * 0, 0, i)", -0.0},
        {"SubtractedLookupOfZero",
         "y = index_select(negative_zeros, 0, i) - index_select(ones * 0, 0, 2 - i)", -0.0},
        {"LookupOverZero", "y = sum(index_select(ones, 0, i) / zeros)", kInf},
        {"SummedLookupOverZero", "y = sum(sum(index_select(ones, 0, i), 1) / zeros)", kInf},
        {"LookupIntoAMatmul", "y = sum(matmul(gather(ones, 0, unsqueeze(i, 0)), infinities))", kInf},
        {"PaddedSumOverZero", "y = sum(pad(sum(ones, 0), 0, 1, 0, 1) / sum(zeros))", kInf},
        {"ScatterOverZero", "y = sum(index_add(full(f32, [4, 4], 1), 0, arange(i64, n), ones) / zeros)",
         kInf},
        {"WholeValueMadePartial", "y = reshard(zeros + 1, [None], partial=[a]) / zeros", kInf}}),
    [](const auto& info) { return info.param.name; });

TEST(AbsentAddend, MaskingSendsNothingMore) {
  const Fusion fusion = read_program(
      std::string(kInputs) + "y = (sum(ones, 0) - index_select(ones, 0, i)) / zeros\noutput(y, partial=[a])");
  for (const StepDescription& step : Planner(fusion).describe().steps) EXPECT_EQ(step.kind, "kernel");
}

}  // namespace
}  // namespace meshfuse::sharding_tests
