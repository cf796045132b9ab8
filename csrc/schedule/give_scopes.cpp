#include "schedule/give_scopes.h"

#include <algorithm>
#include <array>

#include "support/integers.h"

namespace meshfuse::schedule {

// Threads are numbered x first. With 8 along x and 16 along y, those that differ along y are 8 apart, so a
// warp holds 4 of them: a reduction along y is 4 ways by shuffles, then 4 ways through shared memory.
void give_scopes(const dataflow::KernelProblem& problem, KernelSchedule& schedule) {
  for (const Stage& stage : schedule.stages) {
    std::vector<const layout::Axis*> launched;
    int64_t block_threads = 1;
    for (const layout::AxisId loop : stage.loops) {
      const layout::Axis& axis = schedule.domain[loop];
      if (layout::is_launch_index(axis.parallel)) launched.push_back(&axis);
      if (layout::is_thread_index(axis.parallel)) block_threads *= axis.extent.value();
    }
    std::ranges::sort(launched, {}, [](const layout::Axis* axis) {
      return std::pair(layout::is_block_index(axis->parallel), axis->parallel);
    });
    for (const dataflow::ValueId id : stage.reductions) {
      const auto [entry, is_new] = schedule.scopes.try_emplace(id);
      if (!is_new) continue;
      if (problem.spans_mesh(id))
        entry->second.push_back({dataflow::Scope::Mesh, ParallelType::Serial, problem.flow[id].elements});
      int64_t stride = 1;
      for (const layout::Axis* axis : launched) {
        const bool is_reduced = (axis->roots & problem.flow[id].reduced) != 0;
        if (layout::is_block_index(axis->parallel)) {
          const dataflow::Scope scope =
              axis->parallel == schedule.cluster ? dataflow::Scope::Cluster : dataflow::Scope::Grid;
          if (is_reduced) entry->second.push_back({scope, axis->parallel, axis->extent.value()});
          continue;
        }
        const int64_t threads = axis->extent.value();
        const bool shuffles = block_threads % kWarpSize == 0 && is_power_of_two(stride) &&
                              (stride * threads % kWarpSize == 0 || is_power_of_two(threads));
        const int64_t in_warp = shuffles ? std::clamp<int64_t>(kWarpSize / stride, 1, threads) : 1;
        if (is_reduced && in_warp > 1)
          entry->second.push_back({dataflow::Scope::Warp, axis->parallel, in_warp});
        if (is_reduced && threads > in_warp)
          entry->second.push_back({dataflow::Scope::Block, axis->parallel, threads / in_warp});
        stride *= threads;
      }
    }
  }
}

std::string_view name_of(dataflow::Scope scope) {
  static constexpr std::array kNames{"lane", "warp", "block", "cluster", "grid", "mesh"};
  return kNames.at(static_cast<size_t>(scope));
}

}  // namespace meshfuse::schedule
