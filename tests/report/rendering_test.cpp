// Streams, waits and parts in text, JSON, graphs and traces.
#include <nlohmann/json.hpp>
#include <set>

#include "cost/predict.h"
#include "meshfuse/ops.h"
#include "meshfuse/planner.h"
#include "runtime/fixtures.h"

namespace meshfuse {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::HasSubstr;

/// The first matmul hides the gather.
constexpr std::string_view kOverlapping = R"(
m = mesh(d=2)
x = input(bf16, [8192, 4096], shard=[d, None])
u = input(bf16, [4096, 4096])
w = input(bf16, [4096, 4096], shard=[d, None])
whole = reshard(w, [None, None])
h = matmul(x, u)
y = matmul(h, whole)
output(y, shard=[d, None])
)";

std::vector<json> events_of(const std::string& trace, std::string_view phase) {
  std::vector<json> found;
  const json parsed = json::parse(trace);
  for (const json& event : parsed.at("traceEvents")) {
    if (event.at("ph") == phase) found.push_back(event);
  }
  return found;
}

TEST(Rendering, APlanListsEachTensorOfItsStepsOnce) {
  const PlanDescription plan = Planner(read_program(R"(
m = mesh(tp=2)
x = input(f32, [8, 16], shard=[tp, None])
up = input(f32, [64, 16], shard=[tp, None])
down = input(f32, [16, 64], shard=[None, tp])
a = gelu(linear(x, up))
y = linear(a, down)
output(y, shard=[tp, None]))"))
                                   .describe();
  const std::string text = to_text(plan);
  for (const StepDescription& step : plan.steps) {
    for (const TensorUse& use : step.tensors) EXPECT_THAT(text, HasSubstr("\n  " + use.name + "  "));
  }
  EXPECT_EQ(text.find("\n  a  "), text.rfind("\n  a  "));
}

TEST(Rendering, APlanShowsItsStreamsWaitsAndExposedTime) {
  const std::vector plans{Planner(read_program(kOverlapping)).describe()};
  const PlanDescription& plan = plans[0];
  ASSERT_EQ(plan.steps.size(), 3);
  EXPECT_EQ(plan.exposed_seconds, 0);
  EXPECT_GT(plan.slowdown_seconds, 0);
  EXPECT_DOUBLE_EQ(plan.estimated_seconds, 2 * plan.steps[1].estimated_seconds + plan.slowdown_seconds);
  EXPECT_THAT(to_text(plan), AllOf(HasSubstr("on stream 1, predicted from 0.0 us"),
                                   HasSubstr("on stream 0 after step 0"), HasSubstr("(0.0%) is exposed")));
  EXPECT_THAT(to_dot(plan), HasSubstr("on stream 0 after step 0"));

  const ScopedVariable disabled("MESHFUSE_DISABLE", "overlap");
  const std::vector in_turn{Planner(read_program(kOverlapping)).describe()};
  const json rank = json::parse(to_json(in_turn))["ranks"][0];
  const json gather =
      *std::ranges::find_if(rank["steps"], [](const json& step) { return step["kind"] == "all_gather"; });
  EXPECT_EQ(gather["exposed_seconds"], gather["estimated_seconds"]);
  EXPECT_THAT(gather["exposed_reason"].get<std::string>(), HasSubstr("switched overlap off"));
  EXPECT_EQ(gather["parts"][0]["bytes_received"], 4096 * 4096);
  EXPECT_EQ(rank["exposed_share"],
            gather["estimated_seconds"].get<double>() / rank["estimated_seconds"].get<double>());
  EXPECT_EQ(rank["steps"].back()["predicted_end"], rank["estimated_seconds"]);
}

TEST(Rendering, EveryPartOfALaunchIsShown) {
  const ScopedVariable dump("MESHFUSE_DUMP", "communication,host_ir");
  testing::internal::CaptureStderr();
  const std::vector plans{Planner(read_program(R"(
m = mesh(d=2)
x = input(f32, [64], shard=[d])
z = input(f32, [128], shard=[d])
a = reshard(x, [None])
b = reshard(z, [None])
output(a, shard=[None])
output(b, shard=[None]))"))
                              .describe()};
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              AllOf(HasSubstr(", part 1 (all_gather of "), HasSubstr(" on stream 0")));
  ASSERT_EQ(plans[0].steps.size(), 1);
  EXPECT_THAT(to_text(plans[0]), AllOf(HasSubstr("2 parts in one launch, receives 384 B"),
                                       HasSubstr("all_gather of a: [d] to [None], receives 128 B"),
                                       HasSubstr("all_gather of b: [d] to [None], receives 256 B")));
  const json step = json::parse(to_json(plans))["ranks"][0]["steps"][0];
  EXPECT_EQ(step["parts"].size(), 2);
  EXPECT_EQ(step["estimated_seconds"],
            cost::communication_seconds({}, {ir::CommunicationKind::AllGather, 2, 384}));
}

TEST(Rendering, APredictedTraceHasAProcessARankAndATrackAStream) {
  const Planner planner(read_program(kOverlapping));
  const std::vector plans{planner.describe(), planner.describe({.rank = 1})};
  const std::string trace = to_predicted_trace(plans);
  EXPECT_THAT(trace, AllOf(HasSubstr("rank 1 (predicted)"), HasSubstr("stream 1 (communication)")));
  const std::vector<json> slices = events_of(trace, "X");
  ASSERT_EQ(slices.size(), 6);
  std::set<json> processes, threads, arrows;
  for (size_t i = 0; i < slices.size(); ++i) {
    const StepDescription& step = plans[i / 3].steps[i % 3];
    EXPECT_NEAR(slices[i]["ts"], step.predicted_start * 1e6, 1e-3);
    EXPECT_NEAR(slices[i]["dur"], (step.predicted_end - step.predicted_start) * 1e6, 1e-3);
    processes.insert(slices[i]["pid"]);
    threads.insert(slices[i]["tid"]);
  }
  for (const json& start : events_of(trace, "s")) arrows.insert(start["id"]);
  EXPECT_EQ(processes.size(), 2);
  EXPECT_EQ(threads.size(), 4);
  EXPECT_EQ(arrows.size(), 2);
  EXPECT_EQ(merge_traces(std::vector{to_predicted_trace({&plans[0], 1}), to_predicted_trace({&plans[1], 1})}),
            trace);
  EXPECT_THAT(error_of([] { merge_traces(std::vector<std::string>{"{}"}); }),
              HasSubstr("cannot merge a trace"));
}

TEST(Rendering, AMeasuredTraceKeepsATracksSlicesApart) {
  std::vector plans{Planner(read_program(kOverlapping)).describe()};
  EXPECT_THAT(error_of([&] { to_measured_trace(plans); }), HasSubstr("needs the result of `profile`"));
  // A GPU's clock is coarse, so a step may seem to start before the last has ended.
  for (StepDescription& step : plans[0].steps) {
    step.measured_start = step.id * 1e-6;
    step.measured_seconds = 1.25e-6;
  }
  const std::vector<json> slices = events_of(to_measured_trace(plans), "X");
  EXPECT_EQ(slices.at(1)["ts"], 1.0);
  EXPECT_EQ(slices.at(2)["ts"], 2.25);
  EXPECT_THAT(to_measured_trace(plans), HasSubstr("rank 0 (measured)"));
}

TEST(Rendering, NamesInATraceStayText) {
  const std::string name = "\"}],\\\n<script>\xc3\xa9";
  Fusion fusion;
  fusion.output(name + "\xff", -fusion.input(name, DType::F32, {8}));
  const std::vector plans{Planner(fusion).describe()};
  const std::vector<json> slices = events_of(to_predicted_trace(plans), "X");
  ASSERT_EQ(slices.size(), 1);
  EXPECT_EQ(slices[0]["args"]["reads"], json::array({name}));
  EXPECT_THAT(slices[0]["name"].get<std::string>(), HasSubstr(name));
}

}  // namespace
}  // namespace meshfuse
