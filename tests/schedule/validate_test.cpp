#include "schedule/validate.h"

#include <gmock/gmock.h>

#include <functional>

#include "harness/single_kernel.h"
#include "meshfuse/error.h"
#include "schedule/schedulers.h"

namespace meshfuse::schedule {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

void rebind_threads(KernelSchedule& schedule, ParallelType from, ParallelType to) {
  for (layout::AxisId axis = 0; axis < schedule.domain.size(); ++axis) {
    if (schedule.domain[axis].parallel == from) schedule.domain.parallelize(axis, to);
  }
}

TEST(ScheduleValidator, NamesEachWayThatASchedulerCanGoWrong) {
  harness::SingleKernel kernel("x = input(f32, [300, 512])\ny = softmax(x, 1)\noutput(y)");
  const KernelSchedule whole = schedule_kernel(kernel.context());
  EXPECT_NO_THROW(validate(kernel.problem(), whole));
  const std::vector<std::pair<std::string, std::function<void(KernelSchedule&)>>> faults{
      {"not the launch dims that it is spread over",
       [](KernelSchedule& s) { rebind_threads(s, ParallelType::TIDx, ParallelType::TIDz); }},
      {"not the launch dims that it is spread over",
       [](KernelSchedule& s) { s.scopes.begin()->second.clear(); }},
      {"has no scopes", [](KernelSchedule& s) { s.scopes.clear(); }},
      {"not in exactly one stage", [](KernelSchedule& s) { s.stages.back().stores.clear(); }},
      {"used before it is filled", [](KernelSchedule& s) { s.stages.front().fills.clear(); }},
      {"no loop for a dim", [](KernelSchedule& s) { s.stages.back().loops.clear(); }},
      {"share an axis", [](KernelSchedule& s) { s.stages[0].loops.push_back(s.stages[0].loops[0]); }}};
  for (const auto& [complaint, damage] : faults) {
    KernelSchedule schedule = whole;
    damage(schedule);
    EXPECT_THAT([&] { validate(kernel.problem(), schedule); },
                ThrowsMessage<InternalError>(HasSubstr(complaint)));
  }
}

}  // namespace
}  // namespace meshfuse::schedule
