// An output that goes `into` an input must not be written while some thread has yet to read the old value.
// With y into x:
//
//   y = x + 1               is safe: each thread stores the elements that it has loaded
//   y = x + transpose(x)    is not, so y goes to workspace, and a last kernel copies it to x
#include <algorithm>
#include <set>

#include "dataflow/overwrites.h"
#include "host/passes.h"
#include "layout/memory_order.h"

namespace meshfuse::host {
namespace {

using dataflow::BufferId;

bool touches(std::span<const Region> regions, BufferId buffer) {
  return std::ranges::count(regions, buffer, &Region::buffer) > 0;
}

std::optional<ir::TensorId> part_of(const Step& step) {
  return step.as<Launch>() != nullptr ? step.as<Launch>()->part_of : std::nullopt;
}

/// The positions of the in-place outputs that some step writes while their old value is still to be read.
std::set<int> premature_overwrites(const Program& program) {
  std::unordered_map<BufferId, int> overwriting;  // by the buffer of an input
  for (int i = 0; i < std::ssize(program.graph.outputs); ++i) {
    if (const auto input = program.graph.outputs[i].into)
      overwriting[program.memory[program.graph.inputs[*input].tensor].buffer.value()] = i;
  }
  std::set<int> premature;
  std::vector<const Step*> writers(program.buffers().size());
  for (const Step& step : program.steps) {
    std::optional<dataflow::KernelProblem> problem;
    for (const Region& read : step.reads) {
      const auto found = overwriting.find(read.buffer);
      if (found == overwriting.end()) continue;
      const ir::TensorId result = program.graph.outputs[found->second].tensor;
      const BufferId output = program.memory[result].buffer.value();
      const Step* writer = writers[output];
      if (writer != nullptr && (!part_of(step) || part_of(step) != part_of(*writer)))
        premature.insert(found->second);
      if (!touches(step.writes, output)) continue;
      if (const auto* launch = step.as<Launch>(); launch != nullptr && !problem)
        problem.emplace(program.graph, program.memory, launch->segment);
      if (!problem || !dataflow::loads_before_overwriting(*problem, result, read.buffer))
        premature.insert(found->second);
    }
    for (const Region& write : step.writes) writers[write.buffer] = &step;
  }
  return premature;
}

/// Whether a kernel only copies elements of inputs onto themselves.
bool changes_nothing(const Program& program, const Step& step) {
  const auto is_in_place = [&](const Region& write) {
    const auto* op = program.graph[program.buffers()[write.buffer].tensor].as<ir::Pointwise>();
    const bool may_copy =
        op == nullptr || op->kind == ir::PointwiseKind::Copy || op->kind == ir::PointwiseKind::Cast;
    return may_copy && program.memory_of(write.buffer) != write.buffer &&
           touches(step.reads, program.memory_of(write.buffer));
  };
  return step.as<Launch>() != nullptr && !step.writes.empty() &&
         std::ranges::all_of(step.writes, is_in_place) &&
         dataflow::KernelProblem(program.graph, program.memory, step.as<Launch>()->segment).stores.empty();
}

/// Turns the output's buffer into workspace. It keeps its strides only if a library call has been given them.
void divert(Program& program, ir::TensorId id) {
  const BufferId buffer = program.memory[id].buffer.value();
  const auto has_strides = [&](const Step& step) {
    return step.as<Launch>() == nullptr && (touches(step.reads, buffer) || touches(step.writes, buffer));
  };
  layout::Allocation allocation = program.memory[id].allocation;
  if (std::ranges::none_of(program.steps, has_strides)) allocation.strides.clear();
  program.memory.move_to_workspace(id, std::move(allocation));
  for (Step& step : program.steps) {
    if (step.as<Launch>() == nullptr) continue;
    for (std::vector<Region>* regions : {&step.reads, &step.writes}) {
      for (Region& region : *regions) {
        if (region.buffer == buffer) region = program.region_of(id);
      }
    }
  }
}

void stage(Program& program, int position) {
  const ir::TensorId source = program.graph.outputs[position].tensor;
  const dataflow::Storage destination = program.memory[source];
  dataflow::PlanBuffer buffer = program.buffers()[destination.buffer.value()];
  divert(program, source);
  const ir::TensorId copy = program.graph.outputs[position].tensor = buffer.tensor =
      program.graph.add_copy(source);
  program.memory.place_external(destination, buffer);

  const layout::Shape extents = program.graph[copy].layout().extents();
  const std::vector<int> order = layout::explicit_order(
      destination.allocation.steps.empty() ? destination.allocation.order : std::vector<int>(),
      extents.size());
  Launch launch{
      .segment = {.members = {{.tensor = copy, .order = order}}},
      .why_apart =
          buffer.name +
          " goes through workspace: written in place, it would overwrite elements that are still to be read"};
  launch.segment.frame.append(product(extents), false);
  program.steps.push_back({std::move(launch), {program.region_of(source)}, {program.region_of(copy)}});
}

}  // namespace

Program protect_overwritten_inputs(Program program) {
  for (const int position : premature_overwrites(program)) stage(program, position);
  std::erase_if(program.steps, [&](const Step& step) { return changes_nothing(program, step); });
  return program;
}

}  // namespace meshfuse::host
