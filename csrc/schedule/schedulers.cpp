#include "schedule/schedulers.h"

#include <array>

#include "schedule/give_scopes.h"
#include "schedule/load_before_overwriting.h"
#include "support/check.h"

namespace meshfuse::schedule {

KernelSchedule schedule_kernel(const SchedulingContext& context) {
  struct Scheduler {
    const char* name;
    Proposal (*propose)(const SchedulingContext&);
  };
  static constexpr std::array<Scheduler, 9> kSchedulers{{{"peers", schedule_among_peers},
                                                         {"hand", schedule_by_hand},
                                                         {"ordered", schedule_ordered_rows},
                                                         {"transpose", schedule_transpose},
                                                         {"spread", schedule_spread},
                                                         {"subrows", schedule_subrows},
                                                         {"rows", schedule_rows},
                                                         {"columns", schedule_columns},
                                                         {"pointwise", schedule_pointwise}}};
  // A bad hand schedule is refused on every rank, also one that has nothing to do.
  if (context.problem.by_hand == nullptr && context.guards.holds(context.problem.is_empty()))
    return {.scheduler = "empty", .notes = {"there is nothing to store"}};
  std::vector<std::string> notes;
  for (const Scheduler& scheduler : kSchedulers) {
    Proposal proposal = scheduler.propose(context);
    if (const auto* declined = std::get_if<Declined>(&proposal)) {
      notes.push_back(fmt::format("{} declined: {}", scheduler.name, declined->reason));
      continue;
    }
    auto& schedule = std::get<KernelSchedule>(proposal);
    schedule.scheduler = scheduler.name;
    load_before_overwriting(context.problem, schedule);
    for (const std::string& note : schedule.notes)
      notes.push_back(fmt::format("{}: {}", scheduler.name, note));
    for (const auto& [reduction, rounds] : schedule.scopes) {
      std::string& note = notes.emplace_back(
          "the scopes of " + context.problem.graph.label(context.problem.flow[reduction].tensor) + ": lane");
      for (const Combination& round : rounds)
        note += fmt::format(", {} of {}", name_of(round.scope), round.ways);
    }
    schedule.notes = std::move(notes);
    return std::move(schedule);
  }
  internal_error("every scheduler declined a segment");
}

}  // namespace meshfuse::schedule
