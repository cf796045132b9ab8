#include <fmt/core.h>
#include <gmock/gmock.h>

#include <functional>
#include <set>

#include "compile/declared_layout.h"
#include "compile/plan_cache.h"
#include "harness/loaded_kernels.h"
#include "harness/run_program.h"
#include "harness/scoped_variable.h"
#include "host/passes.h"
#include "meshfuse/program_text.h"

namespace meshfuse::host {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

/// A kernel into workspace, a matmul, and a kernel into the output.
class HostVerifier : public testing::Test {
 protected:
  void check(const std::function<void(Program&)>& change) {
    Program changed = call.plan();
    change(changed);
    verify(changed, Guards(call.reusable->parameters.bind(call.signature)), "a_pass");
  }

  compile::Program program{read_program("x = input(f32, [8, 8])\ny = -matmul(exp(x), x)\noutput(y)"), {}};
  compile::CallPlan call = compile::PlanCache(program, Target::named("sm_90"), 0, {})
                               .plan_call(compile::declared_signature(program, 0, {}));
};

TEST_F(HostVerifier, NamesEachWayThatAPassCanBreakAProgram) {
  ASSERT_EQ(call.plan().steps.size(), 3);
  EXPECT_NO_THROW(check([](Program&) {}));
  const std::vector<std::pair<std::string, std::function<void(Program&)>>> faults{
      {"comes before any write", [](Program& p) { p.steps[1].writes.clear(); }},
      {"reaches outside", [](Program& p) { p.steps[1].reads[0].offset = 4; }},
      {"writes input", [](Program& p) { p.steps[1].writes[0] = p.steps[1].reads[1]; }},
      {"outside the life", [](Program& p) { p.memory.buffers()[p.steps[2].reads[0].buffer].last_use = 1; }},
      {"has no region", [](Program& p) { p.steps[2].reads.clear(); }},
      {"no step writes output", [](Program& p) { p.steps.pop_back(); }},
      {"not ordered after the write", [](Program& p) { p.steps[1].stream = 1; }},
      {"still in use",
       [](Program& p) {
         p.steps[1].stream = 1;
         p.steps[1].after = {0};
       }},
      {"is no kernel",
       [](Program& p) {
         p.memory.buffers()[p.steps[1].writes[0].buffer].may_replace = p.steps[0].writes[0].buffer;
       }},
      {"does not end here",
       [](Program& p) {
         p.memory.buffers()[p.steps[0].writes[0].buffer].may_replace = p.steps[0].reads[0].buffer;
       }},
      {"not launched before it", [](Program& p) { p.steps[1].after = {2}; }}};
  for (const auto& fault : faults)
    EXPECT_THAT([&] { check(fault.second); }, ThrowsMessage<InternalError>(HasSubstr(fault.first)));
}

TEST_F(HostVerifier, AcceptsAStepOnAnotherStreamBetweenTwoWaits) {
  EXPECT_NO_THROW(check([](Program& p) {
    p.steps[1].stream = 1;
    p.steps[1].after = {0};
    p.steps[2].after = {1};
  }));
}

TEST(HostProgram, EqualKernelsCompileOnceAndKeepTheirNames) {
  const ScopedVariable disabled("MESHFUSE_DISABLE", "batching");
  std::string text;
  for (int i = 0; i < 200; ++i)
    text += fmt::format(
        "p{0} = input(f32, [1237])\ng{0} = input(f32, [1237])\nq{0} = p{0} - 0.375 * g{0}\noutput(q{0}, "
        "into=p{0})\n",
        i);
  const int before = loaded_kernel_count();
  const harness::ProgramRun run = harness::run_and_check(text, {.arch = "sm_90"});
  ASSERT_GT(run.count("kernel"), 2);
  EXPECT_THAT(loaded_kernel_count() - before, testing::AnyOf(1, 2));  // the last may take fewer updates
  std::set<std::string> names;
  for (const StepDescription& step : run.ranks[0].steps) names.insert(step.kernel_name);
  EXPECT_EQ(names.size(), run.count("kernel"));
  EXPECT_EQ(run.ranks[0].steps[1].kernel_name, "step1_pointwise");
}

}  // namespace
}  // namespace meshfuse::host
