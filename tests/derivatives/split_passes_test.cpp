#include <gmock/gmock.h>

#include "derivatives/gated_layers.h"
#include "harness/run_program.h"
#include "meshfuse/passes.h"
#include "meshfuse/program_text.h"

namespace meshfuse {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

template <typename Declarations>
std::vector<std::string> names_of(const Declarations& declarations) {
  std::vector<std::string> names;
  names.reserve(declarations.size());
  for (const auto& declaration : declarations) names.push_back(declaration.name);
  return names;
}

TEST(SplitPasses, GiveWhatTheWholeProgramGivesAtAnySize) {
  const Fusion whole = read_program(gated_layers(2));
  const ForwardAndBackward passes = split_passes(whole);
  EXPECT_THAT(harness::run_passes(whole, passes, {.sizes = {{"t", 37}}}), IsEmpty());
  const Planner forward(passes.forward), backward(passes.backward);
  ASSERT_FALSE(passes.saved.empty());
  for (const std::string& name : passes.saved)
    EXPECT_EQ(forward.output_piece(name, 1).indices, backward.input_piece(name, 1).indices) << name;
}

TEST(SplitPasses, SaveNoMoreThanTheBudget) {
  const Fusion whole = read_program(gated_layers(4));
  const SizeValues sizes{{"t", 32768}, {"d", 4096}};
  const std::int64_t most = split_passes(whole, {.sizes = sizes}).saved_bytes;
  const ForwardAndBackward passes = split_passes(whole, {.saved_bytes = most / 2, .sizes = sizes});
  std::int64_t bytes = 0;
  const Planner forward(passes.forward);
  for (const std::string& name : passes.saved) {
    std::int64_t piece = 4;
    for (const std::int64_t extent : forward.output_piece(name, 0, sizes).shape) piece *= extent;
    bytes += piece;
  }
  EXPECT_EQ(passes.saved_bytes, bytes);
  EXPECT_LE(bytes, most / 2);
  EXPECT_GT(bytes, most / 4);
  EXPECT_EQ(split_passes(whole, {.saved_bytes = 0, .sizes = sizes}).saved_bytes, 0);
}

TEST(SplitPasses, TakeOnlyTheInputsThatTheyNeedAndReuseAnOutput) {
  const Fusion whole = read_program(R"(
    x = input(f32, [6, 8])
    w = input(f32, [8, 8])
    dy = input(f32, [6, 8])
    y = tanh(linear(x, w))
    dx, = grad(y, [x], dy)
    output(y)
    output(dx))");
  const ForwardAndBackward passes = split_passes(whole);
  EXPECT_THAT(names_of(passes.forward.inputs()), ElementsAre("x", "w"));
  EXPECT_THAT(names_of(passes.forward.outputs()), ElementsAre("y"));
  EXPECT_THAT(names_of(passes.backward.inputs()), ElementsAre("w", "dy", "y"));
  EXPECT_EQ(passes.saved_bytes, 0);
  EXPECT_THAT(harness::run_passes(whole, passes), IsEmpty());
}

TEST(SplitPasses, SaveAnInputThatTheForwardPassOverwrites) {
  const Fusion whole = read_program(R"(
    x = input(f32, [6, 8])
    dy = input(f32, [6, 8])
    y = sin(x)
    dx, = grad(y, [x], dy)
    output(y, into=x)
    output(dx, into=dy))");
  const ForwardAndBackward passes = split_passes(whole);
  EXPECT_THAT(passes.saved, ElementsAre("saved_x"));
  EXPECT_THAT(harness::run_passes(whole, passes), IsEmpty());
}

TEST(SplitPasses, LeaveAGradientThatIsTheCotangentToTheBackwardPass) {
  const ForwardAndBackward passes = split_passes(read_program(R"(
    x = input(f32, [6])
    dy = input(f32, [6])
    y = x + 1
    dx, = grad(y, [x], dy)
    output(y)
    output(dx))"));
  EXPECT_THAT(names_of(passes.forward.inputs()), ElementsAre("x"));
  EXPECT_THAT(names_of(passes.backward.outputs()), ElementsAre("dx"));
}

TEST(SplitPasses, DropWhatOnlyAnAbsentCotangentReaches) {
  const ForwardAndBackward passes = split_passes(read_program(R"(
    x = input(f32, [6])
    w = input(f32, [6])
    dy = input(f32, [6])
    dz = input(f32, [6])
    y = 2 * x
    z = x * w
    dx, dw = grad(sum(y * dy) + sum(z * dz), [x, w])
    output(y)
    output(z)
    output(dx)
    output(dw))"));
  const Fusion of_y = restrict_backward(passes.backward, {"dy"}, {"dz"});
  EXPECT_THAT(names_of(of_y.inputs()), ElementsAre("dy"));
  EXPECT_THAT(names_of(of_y.outputs()), ElementsAre("dx"));
  EXPECT_THAT([&] { restrict_backward(of_y, {"dz"}, {}); },
              ThrowsMessage<Error>(HasSubstr("no input named 'dz'")));
}

TEST(SplitPasses, AnOutputThatTheGradientComputesTooStaysForward) {
  const Fusion whole = read_program(R"(
    x = input(f32, [6])
    dx, = grad(sum(sin(x)), [x])
    y = cos(x) + 1
    output(y)
    output(dx))");
  const ForwardAndBackward passes = split_passes(whole);
  EXPECT_THAT(names_of(passes.forward.outputs()), testing::Contains("y"));
  EXPECT_THAT(names_of(passes.backward.outputs()), ElementsAre("dx"));
  EXPECT_THAT(harness::run_passes(whole, passes), IsEmpty());
}

TEST(SplitPasses, SaveOnlyThePositionsOfAnArgmax) {
  const Fusion whole = read_program(R"(
    x = input(f32, [30, 4])
    dy = input(f32, [1, 4])
    y = gather(x, 0, argmax(x, 0, keepdim=True))
    dx, = grad(y, [x], dy)
    output(y)
    output(dx))");
  const ForwardAndBackward passes = split_passes(whole);
  EXPECT_EQ(passes.saved_bytes, 4 * sizeof(std::int64_t));
  EXPECT_THAT(harness::run_passes(whole, passes), IsEmpty());
  const ForwardAndBackward frugal = split_passes(whole, {.saved_bytes = 0});
  EXPECT_THAT(frugal.saved, IsEmpty());
  EXPECT_THAT(harness::run_passes(whole, frugal), IsEmpty());
}

TEST(SplitPasses, RefuseWithTheCause) {
  EXPECT_THAT([] { split_passes(read_program("x = input(f32, [2])\ny = -x\noutput(y)")); },
              ThrowsMessage<Error>(HasSubstr("no backward pass")));
  const ForwardAndBackward passes = split_passes(read_program(gated_layers(1)));
  EXPECT_THAT([&] { split_passes(passes.backward); },
              ThrowsMessage<Error>(HasSubstr("one pass of a program")));
  EXPECT_THAT([&] { write_program(passes.forward); }, ThrowsMessage<Error>(HasSubstr("no text of its own")));
}

}  // namespace
}  // namespace meshfuse
