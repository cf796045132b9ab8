#include "device/exchange_model.h"

#include <gtest/gtest.h>

namespace meshfuse::testing {
namespace {

using enum ExchangeModel::Bug;
using enum ExchangeModel::Verdict;

// Each has changing grids, several exchanges in a launch, and an epoch that wraps.
const ExchangeModel kTwoRanks{2, {{2, 2}, {1, 3}, {2, 3}, {1, 1}, {2, 2}}};
const ExchangeModel kThreeRanks{3, {{1, 2}, {2, 1}, {1, 2}}};

ExchangeModel::Verdict verdict_with(ExchangeModel::Bug bug, ExchangeModel model) {
  model.bug = bug;
  return model.explore().verdict;
}

// The counts are those in docs/emulator.md. They also show it if the search stops reaching some states.
TEST(ExchangeModel, EveryInterleavingOfTwoRanksIsRight) {
  const auto [verdict, states] = kTwoRanks.explore();
  EXPECT_EQ(verdict, AlwaysRight);
  EXPECT_EQ(states, 10'100U);
}

TEST(ExchangeModel, EveryInterleavingOfThreeRanksIsRight) {
  const auto [verdict, states] = kThreeRanks.explore();
  EXPECT_EQ(verdict, AlwaysRight);
  EXPECT_EQ(states, 1'956'372U);
}

TEST(ExchangeModel, FindsPlantedBugs) {
  for (const ExchangeModel& model : {kTwoRanks, kThreeRanks}) {
    EXPECT_EQ(verdict_with(OneSlot, model), WrongData);
    EXPECT_EQ(verdict_with(WaitForEquality, model), Deadlock);
    EXPECT_NE(verdict_with(ComparisonThatIgnoresTheWrap, model), AlwaysRight);
  }
}

TEST(ExchangeModel, OffsetsThatDependOnTheGridFailOnlyWhenItChanges) {
  EXPECT_EQ(verdict_with(OffsetsByGrid, {2, {{2, 1}, {2, 2}, {2, 1}}}), AlwaysRight);
  EXPECT_EQ(verdict_with(OffsetsByGrid, {2, {{2, 1}, {1, 2}, {2, 1}}}), WrongData);
}

TEST(ExchangeModel, BlocksThatAreNotAllResidentCanDeadlock) {
  for (ExchangeModel model : {kTwoRanks, kThreeRanks}) {
    model.resident_blocks = 1;
    EXPECT_EQ(model.explore().verdict, Deadlock);
  }
}

}  // namespace
}  // namespace meshfuse::testing
