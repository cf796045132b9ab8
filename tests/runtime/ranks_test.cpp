#include <functional>

#include "runtime/fixtures.h"

namespace meshfuse {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr std::string_view kGatherRows = R"(
m = mesh(d=2)
t = dim(4)
x = input(f32, [t, 2], shard=[d, None])
y = x + 1
output(y, shard=[None, None])
)";

/// Each of two ranks' errors.
std::vector<std::string> errors_of_ranks(const std::function<void(const Communicator&)>& body,
                                         double timeout = 60) {
  std::vector<std::string> errors(2);
  run_in_process(2, [&](const Communicator& c) { errors[c.rank()] = error_of([&] { body(c); }); },
                 {.device = harness::test_device(), .timeout = Seconds(timeout)});
  return errors;
}

void run_with_rows(const Executor& executor, std::int64_t rows) {
  const SizeValues sizes{{"t", rows}};
  executor.run(executor.scatter({{"x", counting({rows, 2})}}, sizes), {.sizes = sizes});
  executor.synchronize();
}

TEST(Ranks, ThatDisagreeOnASizeAreToldAndCanGoOn) {
  const auto errors = errors_of_ranks([](const Communicator& c) {
    const Executor executor(read_program(kGatherRows), c);
    EXPECT_THAT(error_of([&] { run_with_rows(executor, 6 + 2 * c.rank()); }),
                HasSubstr("disagree on a size: rank 0 has `t = 6` where rank 1 has `t = 8`"));
    run_with_rows(executor, 6);
  });
  EXPECT_THAT(errors, Each("no error"));
}

TEST(Ranks, ThatDisagreeOnTheProgramAreShownTheLine) {
  const auto errors = errors_of_ranks([](const Communicator& c) {
    std::string text(kGatherRows);
    text.replace(text.find("+ 1"), 3, c.rank() == 0 ? "+ 17" : "+ 23");
    run_with_rows(Executor(read_program(text), c), 4);
  });
  EXPECT_THAT(errors, Each(AllOf(HasSubstr("disagree on the program"), HasSubstr("17"), HasSubstr("23"))));
}

TEST(Ranks, ThatEachRepeatADifferentOldSizeAreCaughtByTheDebugFlag) {
  const ScopedVariable flag("MESHFUSE_CHECK_RANKS", "1");
  const auto errors = errors_of_ranks([](const Communicator& c) {
    const Executor executor(read_program(kGatherRows), c);
    for (const int rows : {4, 6, 4 + 2 * c.rank()}) run_with_rows(executor, rows);
  });
  EXPECT_THAT(errors, Each(HasSubstr("`t = 4` where rank 1 has `t = 6`")));
}

TEST(Ranks, StayInStepWhenOnlyOneMissesItsCache) {
  const auto errors = errors_of_ranks([](const Communicator& c) {
    const Executor executor(read_program(kGatherRows), c);
    for (const int offset : {0, c.rank(), 0}) {
      const DeviceTensor x = upload(c.device(), counting({2, 2}, 4 * c.rank()), {}, offset);
      EXPECT_THAT(values_of(c.device(), executor.run({{"x", x}}).at("y")),
                  ElementsAre(1, 2, 3, 4, 5, 6, 7, 8));
    }
    EXPECT_EQ(executor.statistics().calls, 1 + c.rank());
  });
  EXPECT_THAT(errors, Each("no error"));
}

TEST(Ranks, LearnWhyAnotherThrew) {
  const auto errors = errors_of_ranks([](const Communicator& c) {
    const Executor executor(read_program(kGatherRows), c);
    executor.run({{"x", upload(c.device(), counting({2, 2 + c.rank()}))}});
    executor.synchronize();
  });
  EXPECT_THAT(errors, Each(HasSubstr("input 'x' has the shape [2, 3]")));
}

TEST(Ranks, GiveUpOnOneThatNeverArrives) {
  const auto errors = errors_of_ranks(
      [](const Communicator& c) {
        if (c.rank() == 0) run_with_rows(Executor(read_program(kGatherRows), c), 4);
      },
      0.2);
  EXPECT_THAT(errors[0], HasSubstr("the sizes [t = 4]"));
}

TEST(Ranks, NameTheStepInWhichAnotherWentMissing) {
  const auto errors = errors_of_ranks([](const Communicator& c) {
    const Executor executor(read_program(kGatherRows), c);
    for (int call = c.rank(); call < 2; ++call) run_with_rows(executor, 4);
  });
  EXPECT_THAT(errors[0], testing::ContainsRegex(R"(step [0-9] \(all_gather of)"));
}

TEST(Ranks, AMeshOfOneNeedsNoCommunicator) {
  const Device device = harness::test_device();
  const Executor executor(read_program(R"(
m = mesh(d=1)
x = input(f32, [2, 2], shard=[d, None])
y = sum(x, 0)
output(y, shard=[None])
)"),
                          device);
  EXPECT_THAT(values_of(device, executor.run({{"x", upload(device, counting({2, 2}))}}).at("y")),
              ElementsAre(2, 4));
}

TEST(Ranks, OutsideAMeshGiveAndGetNothing) {
  const harness::ProgramRun run = harness::run_and_check(R"(
first = mesh(a=2)
second = mesh(b=2, devices=[4, 3])
x = input(f32, [5, 6], shard=[a, None])
y = reshard(x * 2, [None, b]) + 1
output(y, shard=[None, b])
)");
  EXPECT_EQ(run.count("kernel", 2), 0);
  EXPECT_EQ(run.ranks[2].peak_bytes, 0);
  EXPECT_EQ(run.bytes_received(3), 5 * 3 * 4);
}

TEST(Ranks, ReuseWorkspaceThatIsDead) {
  const harness::ProgramRun run = harness::run_and_check(R"(
m = mesh(d=2)
x = input(f32, [32, 32], shard=[d, None])
a = reshard(x + 1, [None, d])
b = reshard(a * 2, [d, None])
c = reshard(b - 3, [None, d])
y = c * 4
output(y, shard=[None, d])
)");
  EXPECT_EQ(run.ranks[0].workspace_bytes, 2 * (16 * 32 * 4));
}

TEST(Ranks, StrictCommunicationRefusesWhatWasNotAskedFor) {
  const char* program = R"(
m = mesh(d=2)
x = input(f32, [4, 4], shard=[d, None])
z = input(f32, [4, 4], shard=[None, d])
y = x + z
output(y)
)";
  EXPECT_THAT(harness::refusal_of(program, {.strict_communication = true}), HasSubstr("add"));
  harness::run_and_check(program);
}

TEST(Pieces, ListTheGlobalIndicesThatARankHolds) {
  const Planner planner(read_program(R"(
m = mesh(a=2, b=2, r=2)
x = input(f32, [5, 11], shard=[a, cyclic(b, 2)])
p = input(f32, [5], shard=[[a, b]], partial=[r])
y = -x
output(y)
)"));
  using Ranges = std::vector<IndexRange>;
  const Piece x = planner.input_piece("x", 7);
  EXPECT_THAT(x.shape, ElementsAre(2, 5));
  EXPECT_THAT(x.indices, ElementsAre(Ranges{{3, 5}}, Ranges{{2, 4}, {6, 8}, {10, 11}}));
  EXPECT_FALSE(x.first_replica);
  EXPECT_EQ(planner.output_piece("y", 7).indices, x.indices);
  EXPECT_FALSE(planner.input_piece("x", 8).held);
  EXPECT_THAT(planner.input_piece("p", 2).indices, ElementsAre(Ranges{{2, 3}}));

  for (const char* name : {"x", "p"}) {
    const HostTensor whole = counting(planner.input_piece(name, 0).global_shape, 1);
    std::vector<Piece> pieces;
    std::vector<HostTensor> values;
    for (int rank = 0; rank < 8; ++rank) {
      values.push_back(cut_piece(whole, pieces.emplace_back(planner.input_piece(name, rank))));
    }
    EXPECT_EQ(join_pieces(pieces, values).bytes, whole.bytes) << name;
  }
}

}  // namespace
}  // namespace meshfuse
