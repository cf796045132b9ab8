#include <gmock/gmock.h>

#include <cmath>

#include "codegen/identifiers.h"
#include "codegen/prelude.h"
#include "harness/run_program.h"
#include "meshfuse/ops.h"
#include "meshfuse/planner.h"
#include "meshfuse/program_text.h"

namespace meshfuse {
namespace {

using testing::AllOf;
using testing::AnyOf;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

TEST(Identifiers, AreDistinctAndPlain) {
  codegen::Identifiers names;
  EXPECT_EQ(names.fresh("layer.0/weight", "_g"), "layer_0_weight_g");
  EXPECT_EQ(names.fresh("layer 0 weight", "_g"), "layer_0_weight_g2");
  EXPECT_EQ(names.fresh("9*/\n#", "_g"), "t_g");
}

TEST(CudaText, AUsersNamesStayInert) {
  Fusion f;
  const Size n = f.dim("*/ #error dim", 40);
  const Tensor x = f.input("\n#error input", DType::F32, {n});
  f.output("for", x * f.scalar("threadIdx\\", 2.0) + f.input("int", DType::F32, {n}));
  EXPECT_THAT(Planner(f).emit_source(), Not(HasSubstr("#error")));
  EXPECT_THAT(harness::run_fusion(f).mismatches, IsEmpty());
}

TEST(CudaText, OneKernelServesManySizesAndEveryRank) {
  const Planner planner(
      read_program("m = mesh(d=4)\nt = dim(64)\nx = input(bf16, [t, 512], shard=[d, None])\nb = input(bf16, "
                   "[512])\ny = x + b\noutput(y)"));
  const std::string first = planner.emit_source();
  EXPECT_EQ(planner.emit_source({.rank = 3, .sizes = {{"t", 1001}}}), first);
  EXPECT_THAT(first, Not(HasSubstr("const i64 block_x")));
}

TEST(CudaText, IndicesAreWideOnlyWhenTheyMustBe) {
  const Planner planner(read_program("n = dim(1024)\nx = input(i8, [n, 1024])\ny = -x\noutput(y)"));
  EXPECT_THAT(planner.emit_source({.sizes = {{"n", 1 << 20}}}), HasSubstr("const i32 block_x"));
  EXPECT_THAT(planner.emit_source({.sizes = {{"n", (1 << 21) + 1}}}), HasSubstr("const i64 block_x"));
}

TEST(Prelude, HoldsWhatAKernelNeedsAndNoMore) {
  const std::string prelude = codegen::prelude_for("op::floor_divide(a, b);  // op::gelu");
  EXPECT_THAT(prelude, AllOf(HasSubstr(" floor_divide("), HasSubstr("T fmod("), HasSubstr("f64 fmod("),
                             HasSubstr("struct Either<false")));
  EXPECT_THAT(prelude, Not(AnyOf(HasSubstr("gelu"), HasSubstr("namespace fast"), HasSubstr(" load("))));
  EXPECT_EQ(codegen::prelude_for("a + b"), "");
}

/// The reference has conversions of its own, and casts leave it no tolerance.
TEST(Prelude, RoundsLikeTheReferenceAroundEveryNarrowValue) {
  HostTensor x = HostTensor::zeros(DType::F32, {int64_t{65536} * 8});
  for (std::uint32_t i = 0; i < 65536 * 8; ++i) {
    static constexpr std::array<std::uint32_t, 8> kLowBits{0,      1,      0xfff,  0x1000,
                                                           0x3000, 0x8000, 0x8001, 0xffff};
    x.set(i, double{std::bit_cast<float>(i / 8 << 16 | kLowBits.at(i % 8))});
  }
  std::string program = "x = input(f32, [524288])\n";
  for (const std::string format : {"bf16", "f16", "f8e4m3", "f8e5m2"}) {
    for (const char* piece :
         {"to_# = cast(x, #)\n", "back_# = cast(to_#, f32)\n", "output(to_#)\noutput(back_#)\n"}) {
      for (const char c : std::string_view(piece)) program += c == '#' ? format : std::string(1, c);
    }
  }
  EXPECT_THAT(harness::run_and_check(program, {.inputs = {{"x", x}}}).mismatches, IsEmpty());
}

TEST(Prelude, FastFunctionsAreWithinOneUlpOfF16) {
  HostTensor x = HostTensor::zeros(DType::F16, {4001});
  for (int i = 0; i <= 4000; ++i) x.set(i, std::pow((i - 2000) / 1000.0, 3));
  const std::string program =
      "x = input(f16, [4001])\ny = cat([gelu(x), silu(x), sigmoid(x), tanh(x), exp(x)], 0)\noutput(y)";
  const HostTensors inputs{{"x", x}};
  const HostTensor got = harness::run_and_check(program, {.inputs = inputs}).outputs.at("y");
  const HostTensor want = evaluate_reference(read_program(program), inputs).at("y");
  for (int64_t i = 0; i < want.element_count(); ++i) {
    const double exact = std::get<double>(want.get(i));
    ASSERT_NEAR(std::get<double>(got.get(i)), exact, std::abs(exact) / 1024 + 5e-7) << "element " << i;
  }
}

}  // namespace
}  // namespace meshfuse
