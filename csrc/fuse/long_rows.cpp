#include "fuse/long_rows.h"

#include <algorithm>
#include <ranges>

namespace meshfuse::fuse {

std::vector<ir::TensorId> better_in_column_kernels(const ir::Graph& graph, std::span<const Group> groups,
                                                   const Target& target, Guards& guards) {
  std::vector<const Group*> column_kernels;
  for (const Group& group : groups) {
    if (group.reduces() && !group.reduces_rows()) column_kernels.push_back(&group);
  }
  std::vector<ir::TensorId> found;
  for (const Group& rows : groups) {
    if (column_kernels.empty() || !rows.reduces_rows() || rows.row_blocks || rows.cross_blocks) continue;
    const dataflow::Frame& frame = rows.segment.frame;
    const auto shares_long_rows = [&](const Group* columns) {
      int64_t element_bytes = 0;
      for (const ir::TensorId read : rows.reads) {
        if (columns->reads.contains(read) && graph[read].layout().element_count() == frame.elements())
          element_bytes += size_of(graph[read].dtype);
      }
      return element_bytes > 0 && columns->segment.frame == frame.crossed() &&
             guards.holds(lt(target.max_shared_bytes, frame.columns() * element_bytes));
    };
    if (std::ranges::none_of(column_kernels, shares_long_rows)) continue;
    for (const dataflow::Member& member : std::views::reverse(rows.segment.members)) {
      if (member.reduces()) break;
      if (member.role == dataflow::Member::Role::Elements) found.push_back(member.tensor);
    }
  }
  return found;
}

}  // namespace meshfuse::fuse
