#include "fuse/segmentation.h"

#include <fmt/core.h>

#include "fuse/overwrite_check.h"
#include "fuse/segmenter.h"

namespace meshfuse::fuse {

Segmentation segment(const ir::Graph& graph, const dataflow::ExternalViews& views, int rank,
                     const Target& target, Guards& guards) {
  Hindsight hindsight;
  while (true) {
    const Hindsight before = hindsight;
    Segmentation result = Segmenter(graph, views, rank, target, guards).run(hindsight);
    hindsight.staged_outputs.merge(premature_overwrites(result));
    if (hindsight != before) continue;
    for (const int output : hindsight.staged_outputs) {
      result.notes.push_back(
          fmt::format("{} goes through workspace: written in place, it would overwrite elements that are "
                      "still to be read",
                      graph.outputs[output].name));
    }
    return result;
  }
}

}  // namespace meshfuse::fuse
