// Sorts and scans on one device: their values, what they fuse with, and long rows.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "harness/run_program.h"
#include "meshfuse/planner.h"
#include "meshfuse/program_text.h"

namespace meshfuse::harness {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr double kInf = std::numeric_limits<double>::infinity(),
                 kNan = std::numeric_limits<double>::quiet_NaN();

HostTensor row_of(DType dtype, const std::vector<Number>& values) {
  HostTensor row = HostTensor::zeros(dtype, {std::ssize(values)});
  for (int i = 0; i < std::ssize(values); ++i) row.set(i, values[i]);
  return row;
}

template <typename T>
std::vector<T> elements_of(const HostTensor& tensor) {
  std::vector<T> all;
  for (std::int64_t i = 0; i < tensor.element_count(); ++i) all.push_back(std::get<T>(tensor.get(i)));
  return all;
}

std::vector<StepDescription> planned_steps(const std::string& program) {
  return Planner(read_program(program)).describe().steps;
}

TEST(Sort, IsPlannedBesideATwinWhoseValuesLieDifferently) {
  EXPECT_FALSE(planned_steps(R"(
x = input(f32, [4, 8])
a, i = sort(x)
b, j = sort(x)
b.reorder([1, 0]).set_allocation()
output(a)
output(b))")
                   .empty());
}

TEST(Sort, PutsNanLastAndKeepsTiesAndZerosInOrder) {
  for (const DType dtype : {DType::F64, DType::F32, DType::BF16, DType::F8E5M2}) {
    const ProgramRun run = run_and_check(
        fmt::format(R"(
x = input({}, [9])
rising, from_lowest = sort(x)
falling, from_highest = sort(x, descending=True)
output(rising)
output(from_lowest)
output(falling)
output(from_highest))",
                    name_of(dtype)),
        {.inputs = {{"x", row_of(dtype, {0.0, -kNan, 2.0, -0.0, kInf, -kInf, kNan, 2.0, -1.5})}}});
    EXPECT_THAT(elements_of<std::int64_t>(run.outputs.at("from_lowest")),
                ElementsAre(5, 8, 0, 3, 2, 7, 4, 1, 6));
    EXPECT_THAT(elements_of<std::int64_t>(run.outputs.at("from_highest")),
                ElementsAre(1, 6, 4, 2, 7, 0, 3, 8, 5));
    const std::vector<double> rising = elements_of<double>(run.outputs.at("rising"));
    EXPECT_THAT(rising, ElementsAre(-kInf, -1.5, 0, 0, 2, 2, kInf, testing::IsNan(), testing::IsNan()));
    EXPECT_FALSE(std::signbit(rising[2]));
    EXPECT_TRUE(std::signbit(rising[3]));
  }
}

TEST(Sort, TellsTheExtremeIntegersFromPadding) {
  const auto check = [](DType dtype, std::int64_t lowest, std::int64_t highest) {
    const ProgramRun run =
        run_and_check(fmt::format("x = input({}, [5])\nv, up = sort(x)\nw, down = topk(x, 5)\n"
                                  "output(v)\noutput(up)\noutput(w)\noutput(down)",
                                  name_of(dtype)),
                      {.inputs = {{"x", row_of(dtype, {highest, lowest, highest, lowest, highest})}}});
    EXPECT_THAT(elements_of<std::int64_t>(run.outputs.at("up")), ElementsAre(1, 3, 0, 2, 4));
    EXPECT_THAT(elements_of<std::int64_t>(run.outputs.at("down")), ElementsAre(0, 2, 4, 1, 3));
  };
  check(DType::I64, std::numeric_limits<std::int64_t>::min(), std::numeric_limits<std::int64_t>::max());
  check(DType::I32, std::numeric_limits<std::int32_t>::min(), std::numeric_limits<std::int32_t>::max());
  check(DType::U8, 0, 255);
  check(DType::Bool, 0, 1);
}

TEST(Sort, SpansThreadsAndWarpsAlongAndAcrossMemory) {
  for (const auto& [input, dim] : {std::pair{"bf16, [3, 700]", 1},
                                   {"f64, [2, 300]", 1},
                                   {"i8, [2, 70, 37]", 1},
                                   {"f32, [600, 3]", 0},
                                   {"f32, [40, 5], order=[1, 0]", 0}}) {
    const ProgramRun run =
        run_and_check(fmt::format("x = input({})\nv, i = sort(x, {})\noutput(v)\noutput(i)", input, dim));
    EXPECT_EQ(run.kernels_before_batching(), 1) << input;
  }
}

TEST(Sort, MergesTheRunsOfALongRow) {
  run_and_check("n = dim(8200)\nx = input(bf16, [n])\nv, i = sort(x, descending=True)\noutput(v)\noutput(i)");
  run_and_check("x = input(i64, [2100])\nv, i = topk(x, 2000)\noutput(v)\noutput(i)");
  // Each doubling of the length adds two passes.
  EXPECT_EQ(planned_steps("x = input(f32, [8, 131072])\nv, i = sort(x)\noutput(v)\noutput(i)").size(), 11);
}

TEST(Topk, StoresOnlyTheCandidatesOfALongRow) {
  const std::string program =
      "n = dim({})\nx = input(bf16, [2, n])\nv, i = topk(x, 20)\noutput(v)\noutput(i)";
  run_and_check(fmt::format(fmt::runtime(program), 4500));
  const PlanDescription plan = Planner(read_program(fmt::format(fmt::runtime(program), 128256))).describe();
  EXPECT_LE(plan.steps.size(), 3);
  EXPECT_LT(plan.workspace_bytes, 2 * 128256);
}

TEST(Topk, FusesWithTheRowCodeAroundIt) {
  for (const char* routing : {
           "top, at = topk(x, 8)\ny = softmax(top, 1)",
           "top, at = topk(softmax(x, 1), 6)\ny = top / sum(top, 1, keepdim=True)",
           "top, at = topk(x, 1)\ny = sigmoid(top)",
           "top, at = topk(x, 20)\ny = cumsum(softmax(top, 1), 1)",
           "top, at = topk(x + bias, 3, largest=False)\ny = var(gather(x, 1, at), 1)",
       }) {
    const ProgramRun run = run_and_check(fmt::format(
        "t = dim(11)\nx = input(f32, [t, 96])\nbias = input(f32, [96])\n{}\noutput(y)\noutput(at)", routing));
    EXPECT_EQ(run.kernels_before_batching(), 1) << routing;
    EXPECT_EQ(run.ranks[0].workspace_bytes, 0) << routing;
  }
}

TEST(Cumsum, WidensIntegersAndKeepsInfinitiesAhead) {
  const ProgramRun run = run_and_check(
      "x = input(f32, [5])\nb = input(u8, [3])\ny = cumsum(x, 0)\nc = cumsum(b, -1)\noutput(y)\noutput(c)",
      {.inputs = {{"x", row_of(DType::F32, {1.0, 2.0, kInf, -kInf, 3.0})},
                  {"b", row_of(DType::U8, {200.0, 100.0, 7.0})}}});
  EXPECT_THAT(elements_of<double>(run.outputs.at("y")),
              ElementsAre(1, 3, kInf, testing::IsNan(), testing::IsNan()));
  EXPECT_THAT(elements_of<std::int64_t>(run.outputs.at("c")), ElementsAre(200, 300, 307));
}

TEST(Cumsum, FusesBetweenPointwiseOpsAndReductions) {
  const ProgramRun run = run_and_check(R"(
x = input(bf16, [5, 1000])
mass = cumsum(softmax(cast(x, f32) * 2, 1), 1)
y = cast(mass - mean(mass, 1, keepdim=True), bf16)
output(y, into=x))");
  EXPECT_EQ(run.kernels_before_batching(), 1);
  EXPECT_EQ(run.counted_bytes("x"), 5 * 1000 * 2);
  EXPECT_EQ(run.width("x"), 8);
}

TEST(Cumsum, ReadsALongRowTwiceAndWritesItOnce) {
  const ProgramRun run = run_and_check("n = dim(9000)\nx = input(i64, [2, n])\ny = cumsum(x, 1)\noutput(y)");
  EXPECT_EQ(run.counted_bytes("x"), 2 * 2 * 9000 * 8);
  EXPECT_LT(run.ranks[0].workspace_bytes, 1024);
  const std::vector<StepDescription> steps =
      planned_steps("x = input(f32, [50000000])\ny = cumsum(x, 0)\noutput(y)");
  EXPECT_LE(steps.size(), 5);
  EXPECT_GT(steps.back().grid[0], 10000);
}

TEST(Cumsum, GoesDownColumnsWithWholeSectors) {
  const ProgramRun run = run_and_check("x = input(f32, [600, 64])\ny = cumsum(x, 0)\noutput(y)");
  EXPECT_GT(run.counted_steps().back().coalescing.value(), 0.9);
}

TEST(Order, TakesEmptyAndUnitExtentsWithOneExecutor) {
  const std::string program = R"(
r = dim(3)
n = dim(20)
k = dim(4)
x = input(f32, [r, n])
v, i = topk(x, k)
s = cumsum(x, 1)
output(v)
output(i)
output(s))";
  for (const SizeValues& sizes :
       {SizeValues{{"r", 0}}, {{"n", 0}, {"k", 0}}, {{"k", 0}}, {{"n", 1}, {"k", 1}}, {{"n", 18}, {"k", 18}}})
    run_and_check(program, {.sizes = sizes, .earlier_sizes = SizeValues{}});
  const ProgramRun scalar =
      run_and_check("x = input(f32, [])\nv, i = sort(x)\ns = cumsum(x, 0)\noutput(v)\noutput(i)\noutput(s)");
  EXPECT_TRUE(scalar.outputs.at("i").shape.empty());
  EXPECT_THAT(refusal_of(program, {.sizes = {{"k", 21}}}), HasSubstr("a k from 0 to the length of the dim"));
}

TEST(Order, RefusesABadKOrDim) {
  const auto refusal = [](std::string_view call) {
    return refusal_of(fmt::format("x = input(f32, [3, 5])\n{}\noutput(v)", call));
  };
  EXPECT_THAT(refusal("v, i = topk(x, 6)"),
              HasSubstr("topk: needs a k from 0 to 5, the length of dim 1, and got 6"));
  EXPECT_THAT(refusal("v, i = topk(x, -1, 0)"), HasSubstr("needs a k from 0 to 3"));
  EXPECT_THAT(refusal("v, i = sort(x, 2)"), HasSubstr("sort: dim 2"));
  EXPECT_THAT(refusal("v = cumsum(x, -3)"), HasSubstr("cumsum: dim -3"));
}

}  // namespace
}  // namespace meshfuse::harness
