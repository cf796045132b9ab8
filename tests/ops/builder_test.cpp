#include <gmock/gmock.h>

#include <algorithm>

#include "ir/op_info.h"
#include "meshfuse/ops.h"
#include "ops/fusion_access.h"

namespace meshfuse {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using enum DType;

std::string shape_text(const Tensor& x) {
  std::string text;
  for (const Size& extent : x.shape()) text += (text.empty() ? "" : ", ") + extent.to_string();
  return text;
}

template <typename Op>
int64_t count_of(const Fusion& fusion) {
  return std::ranges::count_if(graph_of(fusion).tensors,
                               [](const ir::Tensor& t) { return t.as<Op>() != nullptr; });
}

TEST(Promotion, FollowsPyTorch) {
  struct Case {
    DType a, b, with_dims, with_rank_0;
  };
  for (const Case& c : {Case{BF16, F16, F32, BF16},
                        {BF16, F64, F64, BF16},
                        {I64, F16, F16, F16},
                        {I8, U8, I16, I8},
                        {U8, I64, I64, U8},
                        {Bool, I16, I16, I16},
                        {I32, F64, F64, F64},
                        {F32, I64, F32, F32}}) {
    Fusion f;
    const Tensor a = f.input("a", c.a, {3});
    EXPECT_EQ((a + f.input("b", c.b, {3})).dtype(), c.with_dims) << name_of(c.a) << " " << name_of(c.b);
    EXPECT_EQ((a + f.input("c", c.b, {})).dtype(), c.with_rank_0) << name_of(c.a) << " " << name_of(c.b);
  }
}

TEST(Promotion, NumbersCountOnlyByTheirKind) {
  Fusion f;
  const Tensor small = f.input("small", I8, {3});
  const Tensor flags = f.input("flags", Bool, {3});
  const Tensor rate = f.scalar("rate", 0.5);
  EXPECT_EQ((small + 1).dtype(), I8);
  EXPECT_EQ((small * rate).dtype(), F32);
  EXPECT_EQ((small / 2).dtype(), F32);
  EXPECT_EQ((flags + 1).dtype(), I64);
  EXPECT_EQ((cast(small, F16) * rate).dtype(), F16);
  EXPECT_EQ(where(flags, rate, 0).dtype(), F32);
  EXPECT_EQ(sum(flags).dtype(), I64);
  EXPECT_EQ(sqrt(rate).dtype(), F64);
  EXPECT_TRUE(sqrt(rate).is_number());
  EXPECT_EQ(pow(f.number(2), 10).constant(), Number(int64_t{1024}));
}

// What the passes after the builders rely on.
TEST(Primitives, PointwiseOperandsAreNumbersOrHaveTheResultsShape) {
  Fusion f;
  const Size t = f.dim("t", 6);
  const Tensor x = f.input("x", BF16, {t, 1, 8});
  const Tensor k = f.input("k", I32, {f.dim("u", 5), 1});
  const Tensor w = f.input("w", F32, {f.dim("h", 8)});
  f.output("y", softmax(layer_norm(x * k + 0.1, w, w, 1e-5), 1) * t);
  const ir::Graph& graph = graph_of(f);
  for (const ir::Tensor& tensor : graph.tensors) {
    if (!tensor.as<ir::Pointwise>()) continue;
    for (const ir::TensorId operand : tensor.operands) {
      EXPECT_TRUE(graph[operand].is_number || graph[operand].shape == tensor.shape) << ir::op_name(tensor);
    }
  }
}

TEST(Primitives, OnlyNarrowResultsMayBeApproximate) {
  const auto last_op = [](DType dtype, Tensor (*op)(const Operand&)) {
    Fusion f;
    op(f.input("x", dtype, {4}));
    return std::get<ir::Pointwise>(graph_of(f).tensors.back().op);
  };
  EXPECT_TRUE(last_op(BF16, gelu).approximate);
  EXPECT_FALSE(last_op(F32, gelu).approximate);
  EXPECT_FALSE(last_op(BF16, sqrt).approximate);
}

TEST(Sizes, ExtentsThatMustAgreeBecomeOneExpression) {
  Fusion f;
  const Tensor x = f.input("x", F32, {f.dim("n", 8), f.dim("m", 4)});
  const Tensor earlier = -x;
  const Tensor y = earlier + f.input("z", F32, {8, f.dim("k", 4)});
  EXPECT_EQ(shape_text(y), "8, m");
  EXPECT_EQ(shape_text(earlier), "8, m");
  EXPECT_NO_THROW(bind_sizes(graph_of(f), {{"m", 7}, {"k", 7}}));
  EXPECT_THAT([&] { bind_sizes(graph_of(f), {{"m", 7}, {"k", 4}}); }, ThrowsMessage<Error>(HasSubstr("m=7")));
  EXPECT_EQ(y.shape()[1].evaluate({{"k", 7}}), 7);
  EXPECT_THAT([&] { bind_sizes(graph_of(f), {{"n", 9}}); }, ThrowsMessage<Error>(HasSubstr("add needs")));
}

TEST(Sizes, ADimWhoseDefaultIsOneBroadcastsAndMustStayOne) {
  Fusion f;
  const Tensor y = f.input("x", F32, {f.dim("n", 1)}) * f.input("z", F32, {5});
  EXPECT_EQ(shape_text(y), "5");
  EXPECT_EQ(count_of<ir::Broadcast>(f), 1);
  EXPECT_THROW(bind_sizes(graph_of(f), {{"n", 5}}), Error);
}

TEST(Sizes, ShapesStaySimple) {
  Fusion f;
  const Size t = f.dim("t", 64);
  const Tensor x = f.input("x", F32, {t, 512});
  EXPECT_EQ(shape_text(reshape(x, {t, -1, 64})), "t, 8, 64");
  EXPECT_EQ(shape_text(reshape(x, {-1, 512})), "t, 512");
  EXPECT_TRUE(graph_of(f).requirements.empty());
  EXPECT_EQ(shape_text(slice(x, 0, 0, 16)), "16, 512");
  EXPECT_EQ(shape_text(pad(slice(x, 0, 1, {}), 0, 0, 1)), "t, 512");
  EXPECT_THROW(bind_sizes(graph_of(f), {{"t", 15}}), Error);
}

TEST(Sizes, SlicesOfADimWithoutADefaultServeEverySize) {
  Fusion f;
  const Size extent = slice(f.input("x", F32, {f.dim("t")}), 0, 2, -1, 3).shape()[0];
  for (const auto& [t, expected] : {std::pair{0, 0}, {2, 0}, {4, 1}, {6, 1}, {7, 2}}) {
    EXPECT_EQ(extent.evaluate({{"t", t}}), expected) << t;
    EXPECT_NO_THROW(bind_sizes(graph_of(f), {{"t", t}}));
  }
}

TEST(Sizes, DivideAsPythonDoes) {
  EXPECT_EQ((Size(-7) / 2).constant(), -4);
  EXPECT_EQ((Size(7) / -2).constant(), -4);
  EXPECT_EQ((Size(7) % -2).constant(), -1);
  EXPECT_THROW(Size(1) / 0, Error);
  EXPECT_THROW(Size(int64_t{1} << 62) * 4, Error);
}

TEST(Outputs, ADemandedShardingIsAReshardThatKeepsTheName) {
  Fusion f;
  const Mesh first = f.mesh({{"a", 2}});
  const Mesh second = f.mesh({{"b", 3}}, {5, 3, 4});
  const Tensor y = -reshard(f.input("x", F32, {6}, {.shard = {first["a"]}}), {second["b"]});
  f.output("y", y, {.shard = {replicated}});
  y.split(0, 2);
  const ir::Graph& graph = graph_of(f);
  const ir::Tensor& output = graph[graph.outputs[0].tensor];
  ASSERT_TRUE(output.as<ir::Reshard>());
  EXPECT_EQ(output.sharding, layout::Sharding::replicated(graph.meshes[1], 1));
  EXPECT_EQ(output.name, "y");
  EXPECT_EQ(graph[output.operands[0]].hand_schedule.size(), 1);
  EXPECT_EQ(f.world_size(), 6);
}

TEST(Fusions, DoNotMix) {
  Fusion f;
  Fusion g;
  const Tensor x = f.input("x", F32, {4});
  const Mesh foreign = g.mesh({{"d", 2}});
  EXPECT_THAT([&] { x + g.input("x", F32, {4}); }, ThrowsMessage<Error>(HasSubstr("different fusions")));
  EXPECT_THAT([&] { reshape(x, {g.dim("n", 4)}); }, ThrowsMessage<Error>(HasSubstr("different fusions")));
  EXPECT_THAT([&] { reshard(x, {foreign["d"]}); }, ThrowsMessage<Error>(HasSubstr("another fusion")));
  EXPECT_THAT([&] { add(1, 2); }, ThrowsMessage<Error>(HasSubstr("Fusion::number")));
}

TEST(Fusions, ACopyIsASnapshot) {
  Fusion f;
  const Tensor x = f.input("x", F32, {4});
  const Fusion snapshot = f;
  f.output("y", -x);
  EXPECT_EQ(f.outputs().size(), 1);
  EXPECT_TRUE(snapshot.outputs().empty());
  EXPECT_EQ(snapshot.inputs().size(), 1);
}

}  // namespace
}  // namespace meshfuse
