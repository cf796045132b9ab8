#include "runtime/memory_check.h"

#include <algorithm>

#include "support/check.h"

namespace meshfuse {
namespace {

compile::MemoryView view_of_argument(const compile::Program& program, const compile::CallPlan& plan,
                                     size_t index) {
  const compile::Argument& argument = program.arguments()[index];
  if (!argument.is_output) {
    return {plan.signature.extents(argument), plan.signature.strides(argument), argument.element_bytes};
  }
  const compile::CallPlan::Output& output = *plan.outputs[index - program.inputs().size()];
  return {output.shape, output.strides, argument.element_bytes};
}

/// For two arguments whose spans meet, in the program's order.
bool share_elements(const compile::Program& program, const compile::CallPlan& plan, const CallArguments& call,
                    int first, int second) {
  if (program.arguments()[second].into == first) return false;  // the plan expects it
  return !compile::interleave_without_overlap(view_of_argument(program, plan, first),
                                              view_of_argument(program, plan, second),
                                              call.addresses[second] - call.addresses[first]);
}

}  // namespace

void MemoryCheck::run(const compile::Program& program, const compile::CallPlan& plan,
                      const CallArguments& call, std::span<std::byte> workspace, bool on_demand) {
  regions_.clear();
  for (int i = 0; i < std::ssize(call.addresses); ++i) {
    const compile::Argument& argument = program.arguments()[i];
    const compile::ByteRange& span = plan.argument_spans[i];
    const bool comes_later = !call.signature.given(argument) || (on_demand && argument.is_output);
    if (span.size() == 0 || (call.addresses[i] == nullptr && comes_later)) continue;
    if (call.addresses[i] == nullptr) fail("{} has elements, but its data is null", argument.label());
    const auto address = reinterpret_cast<std::uintptr_t>(call.addresses[i]);
    regions_.push_back({address + span.begin, address + span.end, i, argument.is_output});
  }
  if (!workspace.empty()) {
    const auto address = reinterpret_cast<std::uintptr_t>(workspace.data());
    regions_.push_back({address, address + workspace.size(), -1, true});
  }

  std::ranges::sort(regions_, {}, &Region::begin);
  for (auto a = regions_.begin(); a != regions_.end(); ++a) {
    for (auto b = a + 1; b != regions_.end() && b->begin < a->end; ++b) {
      if (!a->written && !b->written) continue;
      const auto [first, second] = std::minmax(a->argument, b->argument);
      if (first < 0) fail("the workspace overlaps {}", program.arguments()[second].label());
      if (!share_elements(program, plan, call, first, second)) continue;
      fail("{} overlaps {}; an output may share memory only with the input that its `into` names",
           program.arguments()[second].label(), program.arguments()[first].label());
    }
  }
}

}  // namespace meshfuse
