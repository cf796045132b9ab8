#pragma once

#include "compile/call_plan.h"
#include "runtime/argument_reader.h"

namespace meshfuse {

/// Refuses null tensors, and destinations that overlap other arguments or the workspace. It keeps its
/// list from call to call, so that a warm call allocates nothing.
class MemoryCheck {
 public:
  /// Skips the outputs that are yet to be allocated. With `on_demand`, those may have been given a layout.
  void run(const compile::Program& program, const compile::CallPlan& plan, const CallArguments& call,
           std::span<std::byte> workspace, bool on_demand);

 private:
  struct Region {
    std::uintptr_t begin, end;
    int argument;  // -1 for the workspace
    bool written;
  };
  std::vector<Region> regions_;
};

}  // namespace meshfuse
