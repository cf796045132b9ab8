#include <gmock/gmock.h>

#include "harness/run_program.h"
#include "meshfuse/ops.h"
#include "meshfuse/program_text.h"

namespace meshfuse {
namespace {

using harness::refusal_of;
using harness::run_and_check;
using testing::ElementsAre;
using testing::HasSubstr;

/// Of sum(expression), at x = [-2, -1, 0, 1, 2].
std::vector<double> gradient_at_integers(const std::string& expression) {
  const HostTensor dx =
      evaluate_reference(
          read_program("x = arange(f64, 5) - 2\ndx, = grad(sum(" + expression + "), [x])\noutput(dx)"), {})
          .at("dx");
  std::vector<double> values(dx.element_count());
  for (int64_t at = 0; at < dx.element_count(); ++at) values[at] = std::get<double>(dx.get(at));
  return values;
}

TEST(Grad, TakesPyTorchsSideOfEachCorner) {
  EXPECT_THAT(gradient_at_integers("relu(x)"), ElementsAre(0, 0, 0, 1, 1));
  EXPECT_THAT(gradient_at_integers("abs(x)"), ElementsAre(-1, -1, 0, 1, 1));
  EXPECT_THAT(gradient_at_integers("maximum(x, detach(x * 0))"), ElementsAre(0, 0, 0.5, 1, 1));
  EXPECT_THAT(gradient_at_integers("clamp(x, -1, 1)"), ElementsAre(0, 0, 1, 0, 0));
  EXPECT_THAT(gradient_at_integers("amax(x * x)"), ElementsAre(-2, 0, 0, 0, 2));
  EXPECT_THAT(gradient_at_integers("pow(x, 0)"), ElementsAre(0, 0, 0, 0, 0));
}

TEST(Grad, StopsAtDetachAndAtIntegers) {
  EXPECT_THAT(gradient_at_integers("x * detach(x)"), ElementsAre(-2, -1, 0, 1, 2));
  EXPECT_THAT(gradient_at_integers("x * cast(x, i32)"), ElementsAre(-2, -1, 0, 1, 2));
  EXPECT_THAT(gradient_at_integers("detach(x)"), ElementsAre(0, 0, 0, 0, 0));
}

TEST(Grad, RefusesASecondDerivativeByAViewThatTheFirstBypassed) {
  const auto by_p = [](const std::string& p) {
    return "x = full(f64, [2, 3], 1)\nw = full(f64, [4, 3], 5)\np = " + p + R"(
      dx, = grad(sum(matmul(x, p)), [x])
      dp, = grad(sum(dx), [p])
      output(dp))";
  };
  EXPECT_THAT([&] { read_program(by_p("transpose(w, 0, 1)")); },
              testing::ThrowsMessage<Error>(HasSubstr("by p, a permute")));
  EXPECT_EQ(evaluate_reference(read_program(by_p("clone(transpose(w, 0, 1))")), {}).at("dp").get(0),
            Number(2.0));
}

TEST(Grad, GivesEachResultItsOwnDtypeAndName) {
  const harness::ProgramRun run = run_and_check(R"(
    x = input(bf16, [4, 8])
    z = input(f32, [4, 8])
    dy = input(f32, [4, 8])
    dx, dz, again = grad(x + z, [x, z, z], dy)
    output(dx)
    output(dz)
    output(again))");
  EXPECT_EQ(run.outputs.at("dx").dtype, DType::BF16);
  EXPECT_EQ(run.outputs.at("dz").bytes, run.outputs.at("again").bytes);
}

TEST(Grad, RefusesWithTheCause) {
  const std::string inputs = "x = input(f32, [4])\nn = input(i32, [4])\n";
  EXPECT_THAT(refusal_of(inputs + "d, = grad(x, [x])"), HasSubstr("needs a cotangent for a y of shape [4]"));
  EXPECT_THAT(refusal_of(inputs + "d, = grad(sum(x), [n])"), HasSubstr("n is i32"));
  EXPECT_THAT(refusal_of(inputs + "d, = grad(x, [x], sum(x))"), HasSubstr("y's shape [4], and got []"));
  EXPECT_THAT(refusal_of(inputs + "d, = grad(sum(x), [])"), HasSubstr("at least one tensor"));
  EXPECT_THAT(refusal_of(inputs + "d, e = grad(sum(x), [x])"),
              HasSubstr("names number 2, and the results 1"));
  EXPECT_THAT(refusal_of(inputs + "d, e = x"), HasSubstr("this is a tensor"));
}

TEST(Grad, IsWrittenBackAsOneStatement) {
  Fusion fusion;
  const Tensor x = fusion.input("x", DType::F32, {3}), w = fusion.input("w", DType::F32, {3});
  const std::vector<Tensor> gradients = grad(sum(x * w), {x, w});
  fusion.output("dx", gradients[0]);
  fusion.output("layers.0/dw", gradients[1]);
  fusion.output("twice", grad(sum(gradients[0] * w), {w})[0]);
  const std::string text = write_program(fusion);
  const HostTensors inputs = random_inputs(fusion);
  const HostTensors expected = evaluate_reference(fusion, inputs);
  const HostTensors read_back = evaluate_reference(read_program(text), inputs);
  for (const auto& [name, tensor] : expected) EXPECT_EQ(read_back.at(name).bytes, tensor.bytes) << text;
  EXPECT_THAT(text, HasSubstr("twice, = grad("));
}

std::int64_t bytes_moved(const PlanDescription& plan) {
  std::int64_t bytes = 0;
  for (const StepDescription& step : plan.steps) bytes += step.bytes_moved;
  return bytes;
}

TEST(Grad, OfALayerNormReadsItsRowsOnce) {
  const PlanDescription plan = Planner(read_program(R"(
    x = input(bf16, [16384, 4096])
    w = input(bf16, [4096])
    b = input(bf16, [4096])
    dy = input(bf16, [16384, 4096])
    dx, dw, db = grad(layer_norm(x, w, b, 1e-5), [x, w, b], dy)
    output(dx)
    output(dw)
    output(db))"))
                                   .describe();
  EXPECT_LE(plan.steps.size(), 2);
  EXPECT_LE(bytes_moved(plan), 3LL * 16384 * 4096 * 2 * 11 / 10);
}

TEST(Grad, OfACrossEntropyStoresNothingAsLargeAsTheLogits) {
  const PlanDescription plan = Planner(read_program(R"(
    logits = input(bf16, [4096, 128256])
    labels = input(i64, [4096])
    loss = mean(cross_entropy(cast(logits, f32), labels))
    d, = grad(loss, [logits])
    output(loss)
    output(d))"))
                                   .describe();
  EXPECT_LE(plan.steps.size(), 2);
  EXPECT_LE(plan.workspace_bytes, 1 << 20);
  EXPECT_LE(bytes_moved(plan), 3LL * 4096 * 128256 * 2 * 101 / 100);
}

TEST(Grad, ScattersTheGradientOfAGatheredWeight) {
  const PlanDescription plan = Planner(read_program(R"(
    m = mesh(dp=4)
    x = input(bf16, [32768, 1024], shard=[dp, None])
    w = input(bf16, [1024, 1024], shard=[dp, None])
    dy = input(bf16, [32768, 1024], shard=[dp, None])
    dx, dw = grad(linear(x, reshard(w, [None, None])), [x, w], dy)
    output(dx, shard=[dp, None])
    output(dw, shard=[dp, None]))"))
                                   .describe();
  std::vector<std::string> kinds;
  for (const StepDescription& step : plan.steps) kinds.push_back(step.kind);
  EXPECT_THAT(kinds, testing::UnorderedElementsAre("all_gather", "matmul", "matmul", "reduce_scatter"));
}

TEST(Grad, GoesBackThroughTheStagesOfAPipeline) {
  const harness::ProgramRun run = run_and_check(R"(
    first = mesh(a=1, devices=[0])
    second = mesh(b=1, devices=[1])
    x = input(f32, [8, 64], mesh=first)
    w0 = input(f32, [64, 64], mesh=first)
    w1 = input(f32, [64, 64], mesh=second)
    h = reshard(tanh(linear(x, w0)), [None, None], mesh=second)
    d0, d1 = grad(sum(tanh(linear(h, w1))), [w0, w1])
    output(d0)
    output(d1))");
  EXPECT_EQ(run.count("matmul", 0), 2);
  EXPECT_EQ(run.count("matmul", 1), 3);
  EXPECT_EQ(run.bytes_received(0), 8 * 64 * 4);
  EXPECT_EQ(run.bytes_received(1), 8 * 64 * 4);
}

}  // namespace
}  // namespace meshfuse
