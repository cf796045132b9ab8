// Attention and its gradients against the reference evaluator. These also run on a GPU and on its stand-ins.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "attention/programs.h"
#include "harness/run_program.h"
#include "harness/scoped_variable.h"
#include "stand_ins/settings.h"

namespace meshfuse::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

/// Fails unless the fused kernels have run it.
harness::ProgramRun run_fused(const std::string& program, const harness::RunSettings& settings = {}) {
  harness::ProgramRun run = harness::run_and_check(program, settings);
  EXPECT_THAT(run.ranks[0].notes, IsEmpty());
  EXPECT_GT(run.count("attention"), 0);
  return run;
}

int steps_but_attention(const harness::ProgramRun& run) {
  return static_cast<int>(run.ranks[0].steps.size()) - run.count("attention");
}

TEST(FusedAttention, IsTwoStepsWithItsGradients) {
  for (const char* dtype : {"f16", "bf16"}) {
    for (const char* arguments : {"causal=True", "causal=False, scale=0.2"}) {
      const auto run = run_fused(AttentionProgram{.dtype = dtype, .arguments = arguments}.text());
      EXPECT_EQ(run.count("attention"), 2);
      EXPECT_EQ(steps_but_attention(run), 0);
    }
  }
}

TEST(FusedAttention, TakesOtherLengthsAndWidths) {
  run_fused(AttentionProgram{.queries = "3", .keys = "9", .value_width = "16"}.text());
  run_fused(AttentionProgram{.key_heads = "1", .queries = "9", .keys = "3", .width = "24"}.text());
  run_fused(AttentionProgram{.batch = "1", .key_heads = "4", .queries = "1"}.text());
  run_fused(AttentionProgram{.queries = "1", .arguments = "causal=False"}.text());
  run_fused(AttentionProgram{.queries = "0"}.text());
}

TEST(FusedAttention, SpansSeveralTilesOfAKernel) {
  const AttentionProgram program{
      .dtype = "bf16", .batch = "1", .heads = "2", .key_heads = "1", .queries = "133", .keys = "133"};
  run_fused(program.text());
}

TEST(FusedAttention, TakesAnyScale) {
  for (const char* arguments : {"causal=True, scale=-0.3", "causal=True, scale=0"})
    run_fused(AttentionProgram{.arguments = arguments}.text());
}

TEST(FusedAttention, TakesMoreBatchesOrHeadsThanAGridHasBlocks) {
  for (const char* leading : {"65538, 1", "1, 65538"}) {
    const std::string program = fmt::format(
        "q = input(f16, [{0}, 1, 8])\nk = input(f16, [{0}, 2, 8])\ny = attention(q, k, k)\noutput(y)",
        leading);
    EXPECT_EQ(run_fused(program).count("attention"), 1);
  }
}

TEST(FusedAttention, ReadsSizesAndTheScaleAtEachCall) {
  const AttentionProgram program{
      .batch = "b",
      .heads = "2 * h",
      .key_heads = "h",
      .queries = "t",
      .keys = "t",
      .width = "w",
      .arguments = "causal=True, scale=s * 2",
      .declarations = "b = dim(2)\nh = dim(2)\nt = dim(5)\nw = dim(8)\ns = scalar(0.1)"};
  run_fused(program.text(), {.earlier_sizes = SizeValues{{"b", 3}, {"h", 3}, {"t", 7}, {"w", 16}}});
}

TEST(FusedAttention, TakesTheHeadsOfMatmulsWithoutACopy) {
  const std::string inputs = R"(
x = input(f16, [2, 5, 4])
wq = input(f16, [32, 4])
wk = input(f16, [16, 4])
wv = input(f16, [16, 4])
wo = input(f16, [4, 32])
dy = input(f16, [2, 5, 4]))";
  const auto run = run_fused(projected_attention(inputs, 2, 5, 4, 2, 8) + R"(
dq, dk, dv = grad(y, [wq, wk, wv], dy)
output(y)
output(dq)
output(dk)
output(dv))");
  EXPECT_EQ(run.count("kernel"), 0);
}

TEST(FusedAttention, CopiesOnlyWhatItsKernelsCannotRead) {
  const auto kernels_with = [](const std::string& q) {
    return run_fused(q + "\nk = input(f16, [2, 2, 4, 8])\ny = attention(q, k, k)\noutput(y)").count("kernel");
  };
  EXPECT_EQ(kernels_with("x = input(f16, [2, 2, 4, 24])\nq = slice(x, 3, 8, 16)"), 0);
  EXPECT_EQ(kernels_with("q = input(f16, [2, 2, 4, 8], order=[2, 0, 1, 3])"), 0);
  EXPECT_EQ(kernels_with("x = input(f16, [2, 2, 4, 24])\nq = slice(x, 3, 4, 12)"), 1);
  EXPECT_EQ(kernels_with("x = input(f16, [2, 2, 4, 12])\nq = slice(x, 3, 0, 8)"), 1);
  EXPECT_EQ(kernels_with("q = input(f16, [2, 2, 4, 8], order=[0, 1, 3, 2])"), 1);
}

TEST(FusedAttention, WritesTheLayoutThatAnOutputDemandsOrElseIsCopied) {
  const auto kernels_with = [](const std::string& how) {
    return run_fused("q = input(f16, [2, 2, 4, 8])\ny = attention(q, q, q)\n" + how).count("kernel");
  };
  EXPECT_EQ(kernels_with("output(y, order=[2, 1, 0, 3])"), 0);
  EXPECT_EQ(kernels_with("output(y, order=[3, 1, 0, 2])"), 1);
  EXPECT_EQ(kernels_with("output(y, into=q)"), 1);
}

TEST(FusedAttention, LeavesBatchesAndHeadsWhereTheyAre) {
  for (const AttentionProgram& program : std::vector<AttentionProgram>{
           {.mesh = "a=2, b=2", .by_query = "[a, b, None, None]"},
           {.mesh = "a=3", .by_query = "[a, None, None, None]"},
           {.mesh = "a=3", .heads = "10", .key_heads = "5", .by_query = "[None, a, None, None]"},
           {.mesh = "a=2", .heads = "5", .key_heads = "5", .by_query = "[None, cyclic(a, 2), None, None]"}}) {
    EXPECT_EQ(steps_but_attention(run_fused(program.text())), 0) << program.text();
  }
}

TEST(FusedAttention, SumsTheGradientsOfAKeyHeadThatDevicesShare) {
  for (const auto& [devices, heads, key_heads] : {std::array{4, 4, 2}, {2, 14, 7}, {3, 16, 4}, {5, 4, 1}}) {
    const AttentionProgram program{.mesh = fmt::format("a={}", devices),
                                   .heads = std::to_string(heads),
                                   .key_heads = std::to_string(key_heads),
                                   .queries = "5",
                                   .by_query = "[None, a, None, None]",
                                   .by_key = "[None, None, None, None]"};
    EXPECT_GT(run_fused(program.text()).bytes_received(0), 0);
  }
}

TEST(FusedAttention, MasksTheRowsOfASequenceThatIsCut) {
  for (const auto& [queries, keys] : {std::pair{"7", "7"}, {"3", "4"}, {"11", "5"}}) {
    const AttentionProgram program{.mesh = "a=4",
                                   .batch = "1",
                                   .heads = "7",
                                   .key_heads = "1",
                                   .queries = queries,
                                   .keys = keys,
                                   .by_query = "[None, None, a, None]",
                                   .by_key = "[None, None, None, None]"};
    const auto run = run_fused(program.text());
    EXPECT_EQ(run.count("all_gather") + run.count("all_to_all"), 0);
  }
}

TEST(FusedAttention, TakesAnyShardingOfItsOperands) {
  run_fused(AttentionProgram{.mesh = "a=2", .key_heads = "4", .by_query = "[None, None, a, None]"}.text());
  run_fused(AttentionProgram{.mesh = "a=2, b=2",
                             .by_query = "[None, cyclic(b, 1), cyclic(a, 2), None]",
                             .by_key = "[b, None, None, a]"}
                .text());
}

TEST(SpelledOutAttention, SaysWhyInThePlan) {
  const auto notes_of = [](const AttentionProgram& program) {
    const auto run = harness::run_and_check(program.text());
    EXPECT_EQ(run.count("attention"), 0);
    EXPECT_THAT(to_text(run.ranks[0]), HasSubstr("note: attention runs as matmuls and a softmax"));
    EXPECT_THAT(to_json(run.ranks), HasSubstr("\"notes\""));
    return run.ranks[0].notes;
  };
  EXPECT_THAT(notes_of({.dtype = "f32"}), ElementsAre(HasSubstr("and not f32")));
  EXPECT_THAT(notes_of({.width = "4", .arguments = "scale=1"}), ElementsAre(HasSubstr("a multiple of 8")));
  EXPECT_THAT(notes_of({.keys = "0"}), ElementsAre(HasSubstr("two keys")));
  const ScopedVariable off("MESHFUSE_DISABLE", "fused_attention");
  EXPECT_THAT(notes_of({.mesh = "a=4", .by_query = "[None, a, None, None]"}),
              ElementsAre(HasSubstr("MESHFUSE_DISABLE")));
}

TEST(OldCudnn, IsDoneWithout) {
  if (!stand_in::is_set("old_cudnn")) GTEST_SKIP() << "needs the stand-in for an old cuDNN";
  EXPECT_THAT(harness::run_and_check(AttentionProgram().text()).ranks[0].notes,
              ElementsAre(HasSubstr("is cuDNN 9.1.0, and 9.10.2 or later is needed")));
}

}  // namespace
}  // namespace meshfuse::testing
