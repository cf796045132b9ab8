// A new op, target or switch fails here until the generator draws it.
#include "fuzz/generator.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <functional>

#include "fuzz/conditions.h"
#include "harness/addends.h"
#include "harness/scoped_variable.h"
#include "meshfuse/program_text.h"
#include "support/features.h"
#include "text/builtins.h"

namespace meshfuse::fuzz {
namespace {

using ::testing::EndsWith;
using ::testing::IsEmpty;
using ::testing::ThrowsMessage;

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

// A refusal lists all the names that there are.
TEST(Generator, KnowsEveryTargetAndFeature) {
  EXPECT_THAT([] { Target::named("?"); },
              ThrowsMessage<Error>(EndsWith(fmt::format("are {}", fmt::join(kDrawnArchitectures, " ")))));
  const ScopedVariable unknown("MESHFUSE_DISABLE", "?");
  EXPECT_THAT([] { Features::from_environment(); },
              ThrowsMessage<Error>(EndsWith(fmt::format("none of {}", fmt::join(kDrawnFeatures, ", ")))));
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
