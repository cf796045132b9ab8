#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>

#include "device/cuda/nvrtc.h"
#include "meshfuse/ops.h"
#include "runtime/fixtures.h"

namespace meshfuse {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

constexpr std::string_view kScaleThenGather = R"(
m = mesh(d=4)
t = dim(64)
s = scalar(2.0)
x = input(bf16, [t, 256], shard=[d, None])
y = x * s
output(y, shard=[None, None])
)";

/// The files of a dump folder, joined by dump name.
std::map<std::string, std::string> dumps_in(const std::string& folder) {
  std::map<std::string, std::string> dumps;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    EXPECT_THAT(name, testing::MatchesRegex(R"([a-z_]+\.rank[0-9]+\.[0-9a-f]{16}\.[a-z]+)"));
    std::ostringstream text;
    text << std::ifstream(entry.path()).rdbuf();
    dumps[name.substr(0, name.find('.'))] += text.str();
  }
  return dumps;
}

TEST(Description, EstimatesFollowTheLinkModel) {
  const Planner planner(read_program(kScaleThenGather));
  const LinkModel links{.ranks_per_node = 4,
                        .intra_node_bandwidth = 1e6,
                        .intra_node_latency = 1,
                        .inter_node_bandwidth = 1e3,
                        .inter_node_latency = 2};
  PlanOptions options{.rank = 3, .sizes = {{"t", 128}}, .links = links};
  const auto gather = [&] {
    const PlanDescription plan = planner.describe(options);
    EXPECT_EQ(plan.peak_bytes, (32 + 128) * 256 * 2 + plan.workspace_bytes);
    return *std::ranges::find(plan.steps, "all_gather", &StepDescription::kind);
  };
  constexpr int kReceived = 96 * 256 * 2;
  EXPECT_EQ(gather().bytes_received, kReceived);
  EXPECT_DOUBLE_EQ(gather().estimated_seconds, 1 + kReceived / 1e6);
  options.links.ranks_per_node = 2;
  EXPECT_DOUBLE_EQ(gather().estimated_seconds, 2 + kReceived / 1e3);
  options.links.ranks_per_node = 0;
  EXPECT_THAT(error_of(gather), HasSubstr("must be positive"));
  EXPECT_THAT(error_of([&] { planner.describe({.rank = 4}); }), HasSubstr("no rank 4"));
}

TEST(Description, TheReportMergesRanksAndHasCountsOnlyAfterARun) {
  const harness::ProgramRun run = harness::run_and_check(kScaleThenGather, {.arch = "sm_90"});
  const std::vector parts{to_json(std::span(run.ranks).first(1)), to_json(std::span(run.ranks).subspan(1))};
  ASSERT_EQ(merge_json_reports(parts), to_json(run.ranks));
  const nlohmann::json report = nlohmann::json::parse(to_json(run.ranks));
  const nlohmann::json& kernel = report.at("ranks").at(3).at("steps").at(0);
  EXPECT_EQ(kernel.at("kind"), "kernel");
  EXPECT_EQ(kernel.at("coalescing"), 1.0);
  EXPECT_EQ(kernel.at("tensors").at("x").at("vector_width"), 8);
  EXPECT_EQ(kernel.at("tensors").at("x").at("bytes"), 16 * 256 * 2);

  const std::vector planned{Planner(read_program(kScaleThenGather)).describe()};
  EXPECT_THAT(to_json(planned), AllOf(HasSubstr("\"vector_width\""), Not(HasSubstr("\"bytes\"")),
                                      Not(HasSubstr("coalescing"))));
}

TEST(Description, ReportsTheNarrowestOfATensorsAccesses) {
  const std::vector plan{
      Planner(read_program("x = input(f32, [68])\ny = slice(x, 0, 0, 64) + slice(x, 0, 2, 66)\noutput(y)"))
          .describe()};
  const nlohmann::json x = nlohmann::json::parse(to_json(plan))["ranks"][0]["steps"][0]["tensors"]["x"];
  EXPECT_EQ(x["accesses"].size(), 2);
  EXPECT_EQ(x["vector_width"], 2);
}

TEST(Description, NamesStayInertText) {
  const std::string name = "a\"]; evil [x=\"\\\n\x1b[2J*/ &lt;../\xc3\xa9";
  Fusion fusion;
  fusion.output(name + "\xff", -fusion.input(name, DType::F32, {fusion.dim(name + "d", 8)}));
  const ScratchFolder folder;
  const ScopedVariable dump("MESHFUSE_DUMP", "cuda_kernel,host_ir,repro"),
      place("MESHFUSE_DUMP_DIR", folder.path);
  const harness::ProgramRun run = harness::run_fusion(fusion);
  EXPECT_THAT(run.mismatches, testing::IsEmpty());
  EXPECT_EQ(dumps_in(folder.path).size(), 3);
  EXPECT_TRUE(nlohmann::json::parse(to_json(run.ranks))["ranks"][0]["steps"][0]["tensors"].contains(name));
  EXPECT_THAT(to_text(run.ranks[0]), Not(HasSubstr("\x1b")));
  EXPECT_THAT(to_dot(run.ranks[0]), AllOf(HasSubstr("subgraph cluster_0"),
                                          HasSubstr(R"(label="a\"]; evil [x=\"\\??[2J*/ &amp;lt;)")));
}

TEST(Dumps, EachNameWritesItsOwnText) {
  std::map<std::string, std::string> expected{{"fusion_ir_original", "mul"},
                                              {"fusion_ir_math", "all_gather"},
                                              {"fusion_ir", "loop domain"},
                                              {"segmented_fusion", "reads x"},
                                              {"scheduler_params", "pointwise"},
                                              {"vectorization", "load x: width 8 of 8"},
                                              {"kernel_ir", "x"},
                                              {"cuda_kernel", "void step0_pointwise("},
                                              {"launch_param", "grid ("},
                                              {"host_ir", "valid while"},
                                              {"communication", "among ranks 0, 1, 2, 3"},
                                              {"repro", "dim(64)"},
                                              {"help", "ptxas_verbose"}};
  if (nvrtc_available()) expected.insert({{"ptx", ".entry"}, {"ptxas_verbose", "registers"}});
  std::string names;
  for (const auto& [name, text] : expected) names += name + ",";
  const ScratchFolder folder;
  const ScopedVariable dump("MESHFUSE_DUMP", names), place("MESHFUSE_DUMP_DIR", folder.path + "/new");
  harness::run_and_check(kScaleThenGather);
  std::map<std::string, std::string> dumps = dumps_in(folder.path + "/new");
  for (const auto& [name, text] : expected) EXPECT_THAT(dumps[name], HasSubstr(text)) << name;
}

TEST(Dumps, GoToStandardErrorForTheChosenRanks) {
  const ScopedVariable dump("NVFUSER_DUMP", "python_definition,launch_param"),
      ranks("MESHFUSE_DUMP_RANKS", "1,3");
  testing::internal::CaptureStderr();
  harness::run_and_check(kScaleThenGather);
  EXPECT_THAT(
      testing::internal::GetCapturedStderr(),
      AllOf(HasSubstr("launch_param, rank 1"), HasSubstr("launch_param, rank 3"), Not(HasSubstr("rank 0"))));
  const ScopedVariable own("MESHFUSE_DUMP", "python_definition");
  EXPECT_THAT(harness::refusal_of(kScaleThenGather), HasSubstr("MESHFUSE_DUMP names 'python_definition'"));
}

TEST(Dumps, AReproReplaysSizesScalarsStridesAndAlignment) {
  const ScratchFolder folder;
  const Device device = emulator();
  const DeviceTensor x = upload(device, counting({3, 8}), {12, 1}, 2);
  const Fusion fusion =
      read_program("t = dim(9)\ns = scalar(2.0)\nx = input(f32, [t, 8])\ny = x * s\noutput(y)");
  const ScopedVariable dump("MESHFUSE_DUMP", "repro"), place("MESHFUSE_DUMP_DIR", folder.path);
  BoundCall call = Executor(fusion, device).bind({{"x", x}}, {}, {.scalars = {{"s", 0.25}}});
  const Fusion replay = read_program(dumps_in(folder.path).at("repro"));
  EXPECT_EQ(replay.default_scalars().at("s"), Number(0.25));
  EXPECT_EQ(to_text(Planner(replay).describe()), to_text(call.describe()));
}

TEST(Emit, TheKernelsCompileAsOneFile) {
  if (!nvrtc_available()) GTEST_SKIP() << "needs NVRTC";
  // Only the second kernel needs the prelude's narrow floats, math, reductions and random numbers.
  const Planner planner(read_program(
      "x = input(f32, [8, 8])\ny = cast(softmax(matmul(x + 1, x) + rand([8, 8], 1), 1), bf16)\noutput(y)"));
  const std::vector<EmittedKernel> cubins = planner.emit(EmitFormat::Cubin, {.arch = "sm_80"});
  ASSERT_EQ(cubins.size(), 2);
  const std::string source = planner.emit_source();
  const std::string ptx =
      compile_with_nvrtc(source.substr(cuda_intrinsics().size()), Target::named("sm_90")).ptx;
  for (const EmittedKernel& kernel : cubins) {
    EXPECT_THAT(kernel.code, testing::StartsWith("\177ELF"));
    EXPECT_THAT(ptx, HasSubstr(".entry " + kernel.name));
  }
  EXPECT_THAT(planner.emit(EmitFormat::Ptx, {.arch = "sm_80"})[0].code, HasSubstr(".target sm_80"));
}

}  // namespace
}  // namespace meshfuse
