// The subcommands that need no device, data or other rank.

#include <unistd.h>

#include "actions.h"
#include "refuse.h"

namespace meshfuse::command {
namespace {

constexpr int kMostRanksToList = 64;

PlanOptions plan_options(const Fusion& fusion, const Options& options) {
  PlanOptions plan{.rank = options.rank.value_or(0), .sizes = fusion.default_sizes(), .links = options.links};
  if (plan.rank >= fusion.world_size())
    refuse("there is no rank {}; the program has ranks 0 to {}", plan.rank, fusion.world_size() - 1);
  if (!options.arch.empty()) {
    plan.arch = options.arch;
  } else if (Device::gpu_count() > 0) {
    plan.arch = Device::open().arch();
  }
  return plan;
}

}  // namespace

void plan(const Fusion& fusion, const Options& options) {
  const Planner planner(fusion, {.strict_communication = options.strict});
  PlanOptions asked = plan_options(fusion, options);
  std::vector plans{planner.describe(asked)};
  if (!options.json) {
    fmt::print("{}", options.dot ? to_dot(plans[0]) : to_text(plans[0]));
    return;
  }
  if (!options.rank && fusion.world_size() <= kMostRanksToList) {
    for (asked.rank = 1; asked.rank < fusion.world_size(); ++asked.rank)
      plans.push_back(planner.describe(asked));
  }
  fmt::print("{}", to_json(plans));
}

void emit(const Fusion& fusion, const Options& options) {
  const Planner planner(fusion, {.strict_communication = options.strict});
  const PlanOptions asked = plan_options(fusion, options);
  if (options.format == EmitFormat::Cubin && isatty(STDOUT_FILENO) != 0) {
    refuse("a cubin is binary; send it to a file with > FILE");
  }
  if (options.kernel.empty()) return fmt::print("{}", planner.emit_module(options.format, asked));

  std::string names;
  for (const EmittedKernel& kernel : planner.emit(options.format, asked)) {
    if (kernel.name == options.kernel) return fmt::print("{}", kernel.code);
    names += (names.empty() ? "" : ", ") + kernel.name;
  }
  refuse("rank {} has no kernel {}; its kernels are [{}]", asked.rank, options.kernel, names);
}

}  // namespace meshfuse::command
