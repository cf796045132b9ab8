#include <algorithm>
#include <set>

#include "dataflow/kernel_problem.h"
#include "host/passes.h"
#include "layout/memory_order.h"

namespace meshfuse::host {
namespace {

using dataflow::BufferId;

bool touches(std::span<const Region> regions, BufferId buffer) {
  return std::ranges::count(regions, buffer, &Region::buffer) > 0;
}

/// Whether each thread of a step overwrites only the element that it alone has read.
bool overwrites_own_elements(const Program& program, const dataflow::KernelProblem& problem, BufferId input,
                             BufferId output) {
  const auto is_in = [&](const dataflow::Access& access, BufferId buffer) {
    return program.memory[access.tensor].buffer == buffer;
  };
  const auto write = std::ranges::find_if(problem.accesses, [&](const dataflow::Access& access) {
    return access.is_store && is_in(access, output);
  });
  if (write == problem.accesses.end()) return true;
  const bool once_a_thread = problem.stores[write->store].role == dataflow::Member::Role::Elements;
  return std::ranges::all_of(problem.accesses, [&](const dataflow::Access& read) {
    return !is_in(read, input) || (once_a_thread && read.offset == write->offset);
  });
}

/// The positions of the in-place outputs that some step writes while their old value is still to be read.
std::set<int> premature_overwrites(const Program& program) {
  std::unordered_map<BufferId, int> overwriting;  // by the buffer of an input
  for (int i = 0; i < std::ssize(program.graph.outputs); ++i) {
    if (const auto input = program.graph.outputs[i].into)
      overwriting[program.memory[program.graph.inputs[*input].tensor].buffer.value()] = i;
  }
  std::set<int> premature;
  std::vector<bool> written(program.buffers().size());
  for (const Step& step : program.steps) {
    std::optional<dataflow::KernelProblem> problem;
    for (const Region& read : step.reads) {
      const auto found = overwriting.find(read.buffer);
      if (found == overwriting.end()) continue;
      const BufferId output = program.memory[program.graph.outputs[found->second].tensor].buffer.value();
      if (written[output]) premature.insert(found->second);
      if (!touches(step.writes, output)) continue;
      if (const auto* launch = step.as<Launch>(); launch != nullptr && !problem)
        problem.emplace(program.graph, program.memory, launch->segment);
      if (!problem || !overwrites_own_elements(program, *problem, read.buffer, output))
        premature.insert(found->second);
    }
    for (const Region& write : step.writes) written[write.buffer] = true;
  }
  return premature;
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
  return program;
}

}  // namespace meshfuse::host
