#include "fuse/overwrite_check.h"

#include <algorithm>

#include "dataflow/kernel_problem.h"
#include "support/overloaded.h"

namespace meshfuse::fuse {
namespace {

class OverwriteCheck {
 public:
  explicit OverwriteCheck(const Segmentation& segmentation) : segmentation_(segmentation) {
    const ir::Graph& graph = segmentation.graph;
    for (int i = 0; i < std::ssize(graph.outputs); ++i) {
      if (const auto input = graph.outputs[i].into)
        in_place_.push_back({i, buffer_of(graph.inputs[*input].tensor), buffer_of(graph.outputs[i].tensor)});
    }
  }

  std::set<int> hazards() {
    std::set<int> hazards;
    if (in_place_.empty()) return hazards;
    for (const Segment& segment : segmentation_.segments) {
      const std::vector<Touch> touches = touches_of(segment);
      for (InPlace& pair : in_place_) {
        const auto write = std::ranges::find_if(
            touches, [&](const Touch& touch) { return touch.writes && touch.buffer == pair.output; });
        for (const Touch& read : touches) {
          if (read.buffer != pair.input) continue;
          // A thread may overwrite an element that it alone has read.
          const bool own_element = write != touches.end() && write->element && write->element == read.element;
          if (pair.overwritten || (write != touches.end() && !own_element)) hazards.insert(pair.position);
        }
        pair.overwritten = pair.overwritten || write != touches.end();
      }
    }
    return hazards;
  }

 private:
  struct InPlace {
    int position;
    dataflow::BufferId input, output;
    bool overwritten = false;
  };
  struct Touch {
    dataflow::BufferId buffer;
    bool writes = false;
    std::optional<Expr> element;
  };

  dataflow::BufferId buffer_of(ir::TensorId id) const { return segmentation_.memory[id].buffer.value(); }

  std::vector<Touch> touches_of(const Segment& segment) const {
    std::vector<Touch> touches;
    const auto touch = [&](const std::optional<host::BufferPointer>& pointer, bool writes) {
      if (pointer) touches.push_back({pointer->buffer, writes});
    };
    std::visit(
        Overloaded{[&](const dataflow::KernelSegment& kernel) {
                     const dataflow::KernelProblem problem(segmentation_.graph, segmentation_.memory, kernel);
                     for (const dataflow::Access& access : problem.accesses) {
                       const bool once_a_thread = !access.is_store || problem.stores[access.store].role ==
                                                                          dataflow::Member::Role::Elements;
                       touches.push_back({buffer_of(access.tensor), access.is_store,
                                          once_a_thread ? std::optional(access.offset) : std::nullopt});
                     }
                   },
                   [&](const host::MatmulStep& matmul) {
                     touch(matmul.a.start, false);
                     touch(matmul.b.start, false);
                     touch(matmul.bias, false);
                     touch(matmul.result.start, true);
                   },
                   [&](const host::CommunicationStep& communication) {
                     touch(communication.source, false);
                     touch(communication.target, true);
                   }},
        segment);
    return touches;
  }

  const Segmentation& segmentation_;
  std::vector<InPlace> in_place_;
};

}  // namespace

std::set<int> premature_overwrites(const Segmentation& segmentation) {
  return OverwriteCheck(segmentation).hazards();
}

}  // namespace meshfuse::fuse
