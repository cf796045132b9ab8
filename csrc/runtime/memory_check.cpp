#include "runtime/memory_check.h"

#include <algorithm>

#include "support/check.h"

namespace meshfuse {
namespace {

/// For two arguments whose spans meet.
bool share_elements(const Program& program, const CallArguments& call, int first, int second) {
  const Argument &a = program.arguments()[first], &b = program.arguments()[second];
  if (a.into == second || b.into == first) return false;  // the plan expects it
  const Signature& signature = call.signature;
  return !interleave_without_overlap({signature.extents(a), signature.strides(a), a.element_bytes},
                                     {signature.extents(b), signature.strides(b), b.element_bytes},
                                     call.addresses[second] - call.addresses[first]);
}

}  // namespace

void MemoryCheck::run(const Program& program, const CallPlan& plan, const CallArguments& call,
                      std::span<std::byte> workspace) {
  regions_.clear();
  for (int i = 0; i < std::ssize(call.addresses); ++i) {
    const Argument& argument = program.arguments()[i];
    const ByteRange& span = plan.argument_spans[i];
    if (span.size() == 0 || !call.signature.given(argument)) continue;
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
      if (!share_elements(program, call, first, second)) continue;
      fail("{} overlaps {}; an output may share memory only with the input that its `into` names",
           program.arguments()[second].label(), program.arguments()[first].label());
    }
  }
}

}  // namespace meshfuse
