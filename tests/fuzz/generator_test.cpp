// A new op fails here until the generator draws it.
#include "fuzz/generator.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <functional>

#include "fuzz/conditions.h"
#include "harness/addends.h"
#include "meshfuse/program_text.h"
#include "support/features.h"
#include "text/builtins.h"

namespace meshfuse::fuzz {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;

TEST(Generator, DrawsEveryOpAndMethod) {
  std::vector<std::string> missing;
  for (const auto& [name, function] : text::methods()) missing.push_back(fmt::format(".{}(", name));
  for (const auto& [name, function] : text::functions()) {
    // These only spell what the writer writes, and each check reads its program back from that.
    if (name != "named" && name != "external" && name != "number")
      missing.push_back(fmt::format("{}(", name));
  }
  for (std::uint64_t seed = 0; seed < 20000 && !missing.empty(); ++seed) {
    const std::string text = generate_program(seed, mixed_scale(seed));
    std::erase_if(missing, [&](const std::string& call) {
      return std::ranges::any_of(std::array{" ", "(", "\n", ""}, [&](const std::string& before) {
        return before.empty() == call.starts_with('.') && text.find(before + call) != std::string::npos;
      });
    });
  }
  EXPECT_THAT(missing, IsEmpty());
}

TEST(Generator, DrawsEveryTargetAndFeature) {
  std::string drawn;
  for (std::uint64_t seed = 0; seed < 1000; ++seed) {
    const Conditions conditions = conditions_of(random_conditions(seed, mixed_scale(seed)));
    drawn += fmt::format(",{},{},", conditions.run.arch, conditions.disabled);
  }
  for (const std::string& name : Target::names()) EXPECT_THAT(drawn, HasSubstr("," + name + ","));
  for (const std::string_view name : Features::names())
    EXPECT_THAT(drawn, HasSubstr(fmt::format(",{},", name)));
}

TEST(Generator, EveryRankOfAPartialInputHasAnAddend) {
  const Fusion fusion = read_program(R"(
m = mesh(a=2, b=2, c=3)
x = input(f32, [9], partial=[a, c])
y = clone(x)
output(y, partial=[a, c]))");
  HostTensor x = HostTensor::zeros(DType::F32, {9});
  for (int i = 0; i < 9; ++i) x.set(i, i - 4.0);
  std::vector<Piece> pieces(12);
  std::vector<HostTensor> addends(12);
  const auto run_rank = [&](const Communicator& communicator) {
    const Executor executor(fusion, communicator);
    pieces[executor.rank()] = executor.planner().input_piece("x", executor.rank());
    addends[executor.rank()] =
        download(executor.device(), harness::scatter_with_addends(executor, {{"x", x}}, {}).at("x"));
  };
  run_in_process(12, run_rank, {.device = harness::test_device("sm_90")});
  EXPECT_EQ(join_pieces(pieces, addends).bytes, x.bytes);
  for (const HostTensor& addend : addends) EXPECT_NE(addend.bytes, HostTensor::zeros(DType::F32, {9}).bytes);
  EXPECT_EQ(addends[0].bytes, addends[3].bytes);  // replicas
}

}  // namespace
}  // namespace meshfuse::fuzz
