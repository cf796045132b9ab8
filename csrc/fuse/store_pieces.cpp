// Makes kernels go over the operands of a `cat`, `pad` or broadcast, and store each value to its place.
//
//   cat([f(g, u), h(g, u)], 1), where g and u are the halves of a row
//     becomes one kernel over half a row, with two stores;
//   cat([q, k, v], 1), of widths 4096, 1000 and 1000
//     becomes a kernel for each operand, and the three share a launch later.
#include <algorithm>

#include "fuse/passes.h"
#include "fuse/seams.h"
#include "ir/op_info.h"
#include "schedule/access_orders.h"

namespace meshfuse::fuse {
namespace {

using dataflow::KernelProblem;
using dataflow::KernelSegment;

/// Whether each tensor's expression, down to the tensors in memory, has a Concat or a Slice.
std::vector<bool> find_resizing(const host::Program& program) {
  std::vector<bool> found(program.graph.size());
  for (ir::TensorId id = 0; id < program.graph.size(); ++id) {
    found[id] = program.graph[id].as<ir::Concat>() != nullptr ||
                program.graph[id].as<ir::Slice>() != nullptr ||
                std::ranges::any_of(program.graph[id].operands, [&](ir::TensorId operand) {
                  return found[operand] && !program.memory.contains(operand);
                });
  }
  return found;
}

class PieceStorer {
 public:
  PieceStorer(const host::Program& program, Guards& guards)
      : program_(program), guards_(guards), resizes_(find_resizing(program)) {}

  void add(host::Step step, std::vector<host::Step>& steps) {
    if (step.as<host::Launch>() == nullptr || !may_gain(step)) return steps.push_back(std::move(step));
    std::vector<KernelSegment> parts;
    cut(step.as<host::Launch>()->segment, parts);
    const std::vector<host::Region> reads = std::exchange(step.reads, {});
    for (KernelSegment& part : parts) {
      host::Step& piece = steps.emplace_back(step);
      piece.reads = parts.size() == 1 ? reads : reads_of(part);
      auto& launch = std::get<host::Launch>(piece.work);
      if (parts.size() > 1) launch.part_of = part.members.back().tensor;
      launch.segment = std::move(part);
    }
  }

 private:
  /// A cheap test, which spares most kernels the search.
  bool may_gain(const host::Step& step) const {
    const KernelSegment& segment = step.as<host::Launch>()->segment;
    const std::vector<dataflow::Member>& members = segment.members;
    const auto has_own_loops = [&](const dataflow::Member& member) {
      return member.role == dataflow::Member::Role::Scatter ||
             !program_.graph[member.tensor].hand_schedule.empty();
    };
    if (segment.peers || std::ranges::any_of(members, has_own_loops) || step.writes.empty() ||
        segment.merges() || segment.reduces_in_tiles || segment.orders_rows)
      return false;
    const auto elements = [&](const host::Region& region) {
      return guards_.hint(program_.graph[program_.buffers()[region.buffer].tensor].layout().element_count());
    };
    const int64_t written = elements(step.writes.front());
    return std::ranges::any_of(members,
                               [&](const dataflow::Member& member) { return resizes_[member.tensor]; }) ||
           std::ranges::all_of(step.reads,
                               [&](const host::Region& read) { return elements(read) < written; });
  }

  /// Writing out is preferred where it leaves no seam, since only its copies can share loads.
  void cut(const KernelSegment& segment, std::vector<KernelSegment>& parts) {
    KernelSegment written = segment;
    bool has_seams = false;
    while (true) {
      const KernelProblem problem(program_.graph, program_.memory, written);
      // A tile permutes the pieces with whole vectors on both sides, which interleaving them in a thread
      // cannot.
      if (!written.written_out.empty() && !problem.interleavings.empty() && is_tiled_as_it_is(segment))
        return parts.push_back(segment);
      has_seams = !problem.flow.seams().empty();
      const auto factor = factor_to_write_out(problem, guards_);
      if (!factor) break;
      written.written_out.push_back(*factor);
    }
    std::vector<dataflow::Window> windows;
    if (has_seams && !stores_by_other_axes(segment))
      windows = windows_between_seams(KernelProblem(program_.graph, program_.memory, segment), guards_);
    if (windows.empty()) parts.push_back(std::move(written));
    for (const dataflow::Window& window : windows) {
      KernelSegment part = segment;
      part.windows.push_back(window);
      cut(part, parts);
    }
  }

  bool is_tiled_as_it_is(const KernelSegment& segment) const {
    const KernelProblem problem(program_.graph, program_.memory, segment);
    return problem.reductions.empty() && schedule::has_several_orders(problem, guards_);
  }

  bool stores_by_other_axes(const KernelSegment& segment) const {
    return std::ranges::any_of(segment.members, [&](const dataflow::Member& member) {
      return program_.memory.is_stored_by_other_axes(member.tensor);
    });
  }

  std::vector<host::Region> reads_of(const KernelSegment& segment) const {
    std::vector<host::Region> reads;
    for (const dataflow::Access& access : KernelProblem(program_.graph, program_.memory, segment).accesses) {
      const host::Region region = program_.region_of(access.tensor);
      if (!access.is_store && std::ranges::count(reads, region.buffer, &host::Region::buffer) == 0)
        reads.push_back(region);
    }
    return reads;
  }

  const host::Program& program_;
  Guards& guards_;
  std::vector<bool> resizes_;
};

}  // namespace

host::Program store_pieces(host::Program program, Guards& guards) {
  PieceStorer storer(program, guards);
  std::vector<host::Step> steps;
  for (host::Step& step : program.steps) storer.add(std::move(step), steps);
  program.steps = std::move(steps);
  return program;
}

}  // namespace meshfuse::fuse
