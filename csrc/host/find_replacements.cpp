// Finds where a result can take the place of an operand, so that a call never holds both, as the gradient of
// the logits can take the place of the logits. In
//
//   step 7   y = exp(x - m) * g
//
// x is read for the last time, and each thread stores y where it has loaded x. So y gets `may_replace = x`.
#include <algorithm>
#include <unordered_set>

#include "dataflow/overwrites.h"
#include "host/passes.h"

namespace meshfuse::host {
namespace {

using dataflow::BufferId;
using dataflow::PlanBuffer;

/// For a smaller buffer, asking the caller whether it can be reused costs more time than its memory is worth.
constexpr int64_t kFewestBytes = 32 << 10;

bool has_parameter(const Launch& launch, BufferId buffer) {
  return std::ranges::any_of(launch.kernel.parameters, [&](const lower::KernelParameter& parameter) {
    return parameter.kind == lower::KernelParameter::Kind::Pointer && parameter.buffer == buffer;
  });
}

/// Any other kernel must be scheduled for an overwrite, and by now it is too late for that.
bool stores_as_it_loads(const dataflow::KernelSegment& segment) {
  return !segment.peers && segment.written_out.empty() && segment.windows.empty();
}

class ReplacementFinder {
 public:
  ReplacementFinder(Program& program, const Guards& guards) : program_(program), guards_(guards) {
    for (BufferId id = 0; id < std::ssize(program.buffers()); ++id) {
      if (program.memory_of(id) != id) spoken_for_.insert({id, program.memory_of(id)});
    }
  }

  void visit(StepId id, const Launch& part) {
    const Step& step = program_.steps[id];
    std::optional<dataflow::KernelProblem> problem;
    for (const dataflow::Member& member : part.segment.members) {
      const std::optional<BufferId> fresh = program_.memory[member.tensor].buffer;
      if (!fresh || member.role != dataflow::Member::Role::Elements || !starts_at(*fresh, id) ||
          !is_only_user(step, part, *fresh))
        continue;
      for (const Region& read : step.reads) {
        if (!ends_at(read.buffer, id) || !are_alike(*fresh, read.buffer) ||
            !is_only_user(step, part, read.buffer))
          continue;
        if (!problem) problem.emplace(program_.graph, program_.memory, part.segment);
        const auto early_loads = dataflow::loads_before_overwriting(*problem, member.tensor, read.buffer);
        if (!early_loads || !early_loads->empty()) continue;
        program_.memory.buffers()[*fresh].may_replace = read.buffer;
        spoken_for_.insert(read.buffer);
        break;
      }
    }
  }

 private:
  bool starts_at(BufferId id, StepId step) const {
    const PlanBuffer& buffer = program_.buffers()[id];
    return buffer.first_use == step && !spoken_for_.contains(id) &&
           guards_.hint(program_.region_of(buffer.tensor).bytes) >= kFewestBytes;
  }

  bool ends_at(BufferId id, StepId step) const {
    const PlanBuffer& buffer = program_.buffers()[id];
    const bool is_written_here = std::ranges::count(program_.steps[step].writes, id, &Region::buffer) > 0;
    return buffer.role != PlanBuffer::Role::Output && buffer.last_use == step && !is_written_here &&
           !spoken_for_.contains(id);
  }

  bool are_alike(BufferId a, BufferId b) const {
    const ir::TensorId first = program_.buffers()[a].tensor, second = program_.buffers()[b].tensor;
    return program_.graph[first].dtype == program_.graph[second].dtype &&
           guards_.hint(program_.region_of(first).bytes) == guards_.hint(program_.region_of(second).bytes);
  }

  /// The kernels of a batch run side by side.
  static bool is_only_user(const Step& step, const Launch& part, BufferId buffer) {
    return std::ranges::all_of(step.as<Launch>()->parts(), [&](const Launch& other) {
      return has_parameter(other, buffer) == (&other == &part);
    });
  }

  Program& program_;
  const Guards& guards_;
  std::unordered_set<BufferId> spoken_for_;  ///< replaced already, or the two ends of an `into`
};

}  // namespace

Program find_replacements(Program program, const Guards& guards) {
  ReplacementFinder finder(program, guards);
  for (StepId id = 0; id < std::ssize(program.steps); ++id) {
    const auto* launch = program.steps[id].as<Launch>();
    if (launch == nullptr) continue;
    for (const Launch& part : launch->parts()) {
      if (stores_as_it_loads(part.segment)) finder.visit(id, part);
    }
  }
  return program;
}

}  // namespace meshfuse::host
