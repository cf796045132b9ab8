// Device axes and allocations, from program to memory.
#include <fmt/core.h>

#include "meshfuse/planner.h"
#include "runtime/fixtures.h"

namespace meshfuse {
namespace {

using harness::refusal_of;
using harness::run_and_check;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* kInBlocksOfFour = "{0}.split(1, 4)\n{0}.reorder([1, 0, 2])\n{0}.set_allocation()\n";

TEST(Domains, ABlockedPieceCrossesWithOneDimForEachAxis) {
  const Fusion fusion =
      read_program("n = dim()\nx = input(f32, [n, 6])\n" + fmt::format(kInBlocksOfFour, "x") +
                   "y = clone(x)\noutput(y, order=[0, 1])");
  const Device device = emulator();
  const Executor executor(fusion, device);
  EXPECT_THAT(executor.planner().input_piece("x", 0, {{"n", 2}}).stored_shape, ElementsAre(2, 2, 4));
  const DeviceTensor y = executor.run({{"x", upload(device, counting({2, 2, 4}))}}).at("y");
  EXPECT_THAT(values_of(device, y), ElementsAre(0, 1, 2, 3, 8, 9, 4, 5, 6, 7, 12, 13));
  EXPECT_THAT(error_of([&] { executor.run({{"x", upload(device, counting({2, 6}))}}); }),
              HasSubstr("must have 3 dims"));
  EXPECT_THAT(error_of([&] { executor.run({{"x", upload(device, counting({2, 2, 3}))}}); }),
              HasSubstr("each axis of its allocation"));
}

TEST(Domains, AResultIsStoredAsItsAllocationSays) {
  const Fusion fusion = read_program("x = input(f32, [2, 8])\ny = clone(x)\n" +
                                     fmt::format(kInBlocksOfFour, "y") + "output(y)");
  const Device device = emulator();
  const DeviceTensor y = Executor(fusion, device).run({{"x", upload(device, counting({2, 8}))}}).at("y");
  EXPECT_THAT(y.shape, ElementsAre(2, 2, 4));
  EXPECT_THAT(values_of(device, y), ElementsAre(0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15));
}

TEST(Domains, BlockedShardsMoveAtFullWidthInAndOut) {
  for (const char* shard : {"[dp, None]", "[None, dp]", "[None, cyclic(dp, 16)]"}) {
    const harness::ProgramRun run = run_and_check(fmt::format(R"(
m = mesh(dp=2)
x = input(bf16, [7, 128], shard={})
x.split(1, 16)
x.reorder([1, 0, 2])
x.set_allocation()
y = relu(x)
y.split(1, 8)
y.reorder([1, 0, 2])
y.set_allocation()
output(y))",
                                                              shard));
    EXPECT_EQ(run.ranks[1].steps.size(), 1) << shard;
    EXPECT_EQ(run.width("x", 1), 8) << shard;
    EXPECT_EQ(run.width("y", 1), 8) << shard;
  }
}

TEST(Domains, LibrariesCollectivesAndUpdatesTakeBlockedTensors) {
  const std::string x =
      "m = mesh(a=2)\nx = input(f32, [10, 10], shard=[a, None])\n" + fmt::format(kInBlocksOfFour, "x");
  const std::string blocked_y = fmt::format(kInBlocksOfFour, "y");
  EXPECT_EQ(run_and_check(x + "y = matmul(x, x)\n" + blocked_y + "output(y)").count("matmul"), 1);
  EXPECT_EQ(run_and_check(x + "y = reshard(x, [None, None])\n" + blocked_y + "output(y)").count("all_gather"),
            1);
  EXPECT_EQ(run_and_check(x + "y = x * 2\noutput(y, into=x)").count("kernel"), 1);
}

TEST(Domains, DeviceAxesAreTheShardsThatTheySpell) {
  const auto sharding_of = [](const std::string& steps) {
    const Fusion fusion =
        read_program("m = mesh(a=2, b=3)\nx = input(f32, [3, 29])\n" + steps + "y = -x\noutput(y)");
    EXPECT_THAT(harness::run_fusion(fusion).mismatches, testing::IsEmpty()) << steps;
    return Planner(fusion).output_piece("y", 0).placement.text;
  };
  EXPECT_THAT(sharding_of("x.parallelize(0, b)\n"), HasSubstr("[b, None]"));
  EXPECT_THAT(sharding_of("x.outer_split(1, 2)\nx.parallelize(1, a)\n"), HasSubstr("[None, a]"));
  EXPECT_THAT(sharding_of("x.split(1, 4)\nx.split(1, 2)\nx.parallelize(2, a)\n"),
              HasSubstr("[None, cyclic(a, 4)]"));
  EXPECT_THAT(
      sharding_of("x.outer_split(1, 2)\nx.parallelize(1, a)\nx.outer_split(2, 3)\nx.parallelize(2, b)\n"),
      HasSubstr("[None, [a, b]]"));
}

TEST(Domains, AnAxisThatIsNoShardIsRefusedWithTheReason) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"x.outer_split(0, 3)\nx.parallelize(0, a)", "their sizes differ"},
      {"x.outer_split(0, 6)\nx.parallelize(1, a)", "not a whole dim, the outer half"},
      {"x.merge(0)\nx.outer_split(0, 2)\nx.parallelize(0, a)", "comes from a merge"},
      {"x.parallelize(1, a)\nx.outer_split(0, 2)\nx.parallelize(0, a)", "used twice"},
      {"x.parallelize(1, a)\nx.split(1, 2)", "already the device axis"},
      {"x.split(0, 2)", "no kernel computes an input"}};
  for (const auto& [steps, reason] : cases)
    EXPECT_THAT(refusal_of("m = mesh(a=2)\nx = input(f32, [12, 2])\n" + steps + "\ny = -x\noutput(y)"),
                HasSubstr(reason))
        << steps;
}

TEST(Domains, TheDumpShowsDeviceAxesInLoopsAndAPendingSum) {
  const ScopedVariable dump("MESHFUSE_DUMP", "fusion_ir");
  testing::internal::CaptureStderr();
  Planner(read_program("m = mesh(tp=2)\nx = input(f32, [8, 64], shard=[None, tp])\ny = sum(x, 1)\noutput(y, "
                       "shard=[None], partial=[tp])"))
      .describe();
  const std::string text = testing::internal::GetCapturedStderr();
  EXPECT_THAT(text, AllOf(HasSubstr("partial"), testing::ContainsRegex("loop[^\n]*tp")));
}

}  // namespace
}  // namespace meshfuse
