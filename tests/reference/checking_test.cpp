#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "meshfuse/program_text.h"
#include "ops/fusion_access.h"
#include "reference/evaluator.h"
#include "reference/host_ops.h"

namespace meshfuse::reference {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Philox, MatchesThePublishedVectors) {
  constexpr auto kOnes = ~std::uint64_t{0};
  EXPECT_THAT(philox(0, 0, 0), ElementsAre(0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8));
  EXPECT_THAT(philox(kOnes, kOnes, kOnes), ElementsAre(0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd));
}

HostTensor reduced_states(const ir::Reduce& op, const HostTensor& x, std::vector<int64_t> shape) {
  Leeway none;
  if (ir::field_count(op.kind) > 1) shape.push_back(ir::field_count(op.kind));
  HostTensor result = HostTensor::zeros(op.kind == ir::ReduceKind::ArgMax ? DType::I64 : x.dtype, shape);
  reduce(op, x, none, result);
  return result;
}

TEST(States, MergeToWhatOneReductionGives) {
  using enum ir::ReduceKind;
  HostTensor x = HostTensor::zeros(DType::F64, {2, 3});
  int64_t position = 0;
  for (const double value : {1.0, 7.0, -2.0, 0.5, 3.0, 4.0}) x.set(position++, value);
  for (const ir::ReduceKind kind : {Sum, Max, Min, ArgMax, Moments, LogSumExp}) {
    const HostTensor whole = reduced_states({kind, {0, 1}}, x, {});
    const HostTensor by_row = reduced_states({kind, {1}}, x, {2});
    const HostTensor by_block = reduced_states({.kind = kind, .dims = {0, 1}, .per_block = true}, x, {3});
    for (const HostTensor& states : {by_row, by_block}) {
      const HostTensor merged =
          reduced_states({.kind = kind, .dims = {0}, .merges_states = true}, states, {});
      for (int i = 0; i < ir::field_count(kind); ++i)
        EXPECT_DOUBLE_EQ(real_at(merged, i), real_at(whole, i)) << name_of(kind);
    }
  }
  const HostTensor state = reduced_states({LogSumExp, {0}}, x, {3});
  EXPECT_EQ(real_at(state, 0), 1);
  EXPECT_DOUBLE_EQ(real_at(state, 1), 1 + std::exp(-0.5));
}

TEST(Evaluator, RefusesAnIndexOutOfRangeOnlyWhereItIsNeeded) {
  const std::string text = "x = arange(f32, 4)\ny = index_select(x, 0, arange(i64, 5))\n";
  EXPECT_THAT([&] { evaluate_reference(read_program(text + "output(y)"), {}); },
              ThrowsMessage<Error>(HasSubstr("2:5: error: index 4 is out of range")));
  EXPECT_NO_THROW(evaluate_reference(read_program(text + "output(x)"), {}));
}

TEST(Inputs, AreRepeatableInRangeAndAgreeWhereTheyOverlap) {
  const Fusion fusion = read_program(R"(
x = input(f32, [3, 4], strides=[0, 1])
ids = input(i32, [2, 100])
y = index_select(x, 0, reshape(ids, [-1]))
output(y))");
  const HostTensors inputs = random_inputs(fusion, 1);
  const HostTensor& x = inputs.at("x");
  EXPECT_EQ(x.bytes, random_inputs(fusion, 1).at("x").bytes);
  EXPECT_NE(x.bytes, random_inputs(fusion, 2).at("x").bytes);
  EXPECT_EQ(x.get(1), x.get(9));
  EXPECT_NE(x.get(1), x.get(2));
  EXPECT_NO_THROW(evaluate_reference(fusion, inputs));
}

TEST(Inputs, ThatDoNotMatchAreNamed) {
  const Fusion fusion = read_program("t = dim(3)\nx = input(f32, [t, 4])\noutput(x)");
  EXPECT_THAT(
      [&] { check_inputs(fusion, {}); },
      ThrowsMessage<Error>("input 'x' is missing; expected f32 [3, 4], which is [t, 4] at the sizes set"));
  const HostTensors other{{"x", HostTensor::zeros(DType::F32, {5, 4})}};
  EXPECT_THAT(
      [&] { check_inputs(fusion, other); },
      ThrowsMessage<Error>("input 'x' is f32 [5, 4]; expected f32 [3, 4], which is [t, 4] at the sizes set"));
  EXPECT_NO_THROW(check_inputs(fusion, other, {.sizes = {{"t", 5}}}));
}

/// The comparison of `y` after its element 9 has been multiplied by `factor` and moved by `shift`.
Comparison compare_altered(const std::string& expression, double factor, double shift = 0) {
  const Fusion fusion = read_program("x = input(f32, [4, 4, 256])\ny = " + expression + "\noutput(y)");
  const HostTensors inputs = random_inputs(fusion);
  HostTensors outputs = evaluate_reference(fusion, inputs);
  outputs.at("y").set(9, (real_at(outputs.at("y"), 9) * factor) + shift);
  return compare_with_reference(fusion, inputs, outputs).at(0);
}

TEST(Comparison, AllowsRoundingOnlyWhereTheProgramDoes) {
  constexpr double kTwoUlps = 1 + 0x1p-22;
  EXPECT_EQ(compare_altered("x * x + 1", 1).mismatches, 0);
  EXPECT_EQ(compare_altered("x * x + 1", kTwoUlps).mismatches, 1);
  EXPECT_EQ(compare_altered("sum(x, 2)", kTwoUlps).mismatches, 0);
  EXPECT_EQ(compare_altered("exp(x)", kTwoUlps).mismatches, 0);
  EXPECT_EQ(compare_altered("exp(x)", 1.001).mismatches, 1);
  EXPECT_EQ(compare_altered("softmax(cast(x, bf16), 2)", 1.2).mismatches, 1);
  EXPECT_EQ(compare_altered("exp(x)", std::numeric_limits<double>::quiet_NaN()).mismatches, 1);
  EXPECT_EQ(compare_altered("argmax(exp(x), 2)", 1, 1).mismatches, 1);
  EXPECT_THAT(compare_altered("sum(x, 2)", 1, 0.01).first_mismatch, testing::StartsWith("[2, 1] is "));
}

TEST(Comparison, AllowsForCancellation) {
  const std::string nearly_zero = "sum(x - mean(x, 2, keepdim=True), 2)";
  EXPECT_EQ(compare_altered(nearly_zero, 1, 2e-5).mismatches, 0);
  EXPECT_EQ(compare_altered(nearly_zero, 1, 2e-3).mismatches, 1);
}

}  // namespace
}  // namespace meshfuse::reference
