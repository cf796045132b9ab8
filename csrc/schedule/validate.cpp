#include "schedule/validate.h"

#include <algorithm>

#include "support/check.h"
#include "support/integers.h"

namespace meshfuse::schedule {
namespace {

using dataflow::Scope;

class Validator {
 public:
  Validator(const dataflow::KernelProblem& problem, const KernelSchedule& schedule)
      : problem_(problem),
        schedule_(schedule),
        filled_(schedule.stagings.size()),
        stores_(problem.stores.size()) {}

  void run() {
    for (const Stage& stage : schedule_.stages) {
      check_loops(stage);
      for (const int staging : stage.uses)
        require(filled_.at(staging), "a staging is used before it is filled");
      for (const int staging : stage.fills) filled_.at(staging) = true;
      for (const int store : stage.stores) stores_.at(store) += stage.is_edge ? 0 : 1;
      for (const dataflow::ValueId reduction : stage.reductions) check_scopes(stage, reduction);
    }
    require(std::ranges::count(stores_, 1) == std::ssize(stores_), "a store is not in exactly one stage");
    for (int message = 0; message < std::ssize(problem_.messages); ++message) {
      const auto sends_it = [&](const Stage& stage) { return std::ranges::count(stage.sends, message) > 0; };
      require(std::ranges::count_if(schedule_.stages, sends_it) == 1,
              "a message is not sent in exactly one stage");
    }
    for (const dataflow::ValueId reduction : problem_.reductions) {
      const auto feeds_it = [&](const Stage& stage) {
        return std::ranges::count(stage.reductions, reduction) > 0;
      };
      require(std::ranges::any_of(schedule_.stages, feeds_it), "a reduction is in no stage");
    }
  }

 private:
  void require(bool holds, std::string_view otherwise) const {
    if (!holds)
      internal_error("the validator rejects the {} schedule of {}: {}", schedule_.scheduler,
                     problem_.graph.label(problem_.reference->tensor), otherwise);
  }

  void check_loops(const Stage& stage) const {
    layout::RootSet covered = 0, needed = 0;
    for (const layout::AxisId loop : stage.loops) {
      const layout::Axis& axis = schedule_.domain[loop];
      covered |= axis.roots;
      const bool may_repeat = axis.parallel == ParallelType::Serial || axis.parallel == ParallelType::Unroll;
      const auto clashes = [&](layout::AxisId other) {
        return other == loop || (!may_repeat && schedule_.domain[other].parallel == axis.parallel);
      };
      require(std::ranges::count_if(stage.loops, clashes) == 1,
              "two loops of a stage share an axis or a parallel type");
      require(axis.parallel != schedule_.cluster ||
                  (layout::is_block_index(axis.parallel) && axis.extent.constant()),
              "a cluster is no constant number of blocks");
      require(!schedule_.prefetches.contains(loop) || axis.parallel == ParallelType::Serial,
              "a loop that is not serial is prefetched");
      if (axis.parallel == ParallelType::Serial || layout::is_block_index(axis.parallel)) continue;
      require(axis.extent.constant().has_value(),
              "a loop over threads, lanes or unrolled turns has no constant extent");
      require(axis.parallel != ParallelType::Vectorize || is_power_of_two(axis.extent.value()),
              "a vector is no power of two");
    }
    for (const int store : stage.stores)
      needed |= problem_.domain.roots_in(problem_.store_access(store).offset);
    for (const dataflow::ValueId reduction : stage.reductions)
      needed |= problem_.roots_of(reduction) |
                (problem_.spans_mesh(reduction) ? 0 : problem_.flow[reduction].reduced);
    for (layout::AxisId root = 0; root < problem_.domain.root_count(); ++root) {
      const layout::Axis& axis = problem_.domain[root];
      require(axis.extent == 1 || (axis.roots & needed & ~covered) == 0,
              "a stage has no loop for a dim that it must go over");
    }
  }

  void check_scopes(const Stage& stage, dataflow::ValueId reduction) const {
    const layout::RootSet reduced = problem_.flow[reduction].reduced;
    const auto given = schedule_.scopes.find(reduction);
    require(given != schedule_.scopes.end(), "a reduction has no scopes");
    const bool stores_states = !problem_.is_ordering(reduction) && problem_.op_of(reduction).per_block;
    for (const layout::AxisId loop : stage.loops) {
      const layout::Axis& axis = schedule_.domain[loop];
      const bool is_reduced = (axis.roots & reduced) != 0;
      require(!is_reduced || (axis.roots & ~reduced) == 0,
              "a loop mixes what a reduction keeps with what it reduces");
      if (!layout::is_launch_index(axis.parallel)) continue;
      int64_t ways = 1;
      for (const Combination& round : given->second) {
        if (round.along != axis.parallel) continue;
        ways *= round.ways;
        require((round.scope >= Scope::Cluster) == layout::is_block_index(axis.parallel) &&
                    (round.scope == Scope::Cluster) == (axis.parallel == schedule_.cluster),
                "a scope does not suit its launch dim");
        require(round.scope != Scope::Grid || stores_states,
                "a reduction spans blocks, but stores no state for each");
      }
      require(is_reduced ? axis.extent == ways : ways == 1,
              "a reduction's scopes are not the launch dims that it is spread over");
    }
  }

  const dataflow::KernelProblem& problem_;
  const KernelSchedule& schedule_;
  std::vector<bool> filled_;
  std::vector<int> stores_;  ///< how many stages make each, edges aside
};

}  // namespace

void validate(const dataflow::KernelProblem& problem, const KernelSchedule& schedule) {
  if (!schedule.stages.empty()) Validator(problem, schedule).run();
}

}  // namespace meshfuse::schedule
