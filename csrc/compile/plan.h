#pragma once

#include <string>
#include <variant>
#include <vector>

#include "codegen/generated_kernel.h"
#include "host/steps.h"
#include "ir/graph.h"

namespace meshfuse::compile {

struct PlanStep {
  int id = 0;  ///< the same in the plan, the kernel's name, profiler ranges and errors
  std::variant<codegen::GeneratedKernel, host::MatmulStep, host::CommunicationStep> work;
};

/// One rank's host program, for every call that meets `guards`. Sizes are expressions over the
/// program's dims, the mesh coordinates and the parameters of the call's ExternalViews.
struct Plan {
  ir::Graph graph;  ///< after every rewrite; ids in the steps refer to it
  std::vector<dataflow::PlanBuffer> buffers;
  /// By output position: its layout, which is the caller's where the caller supplied one.
  std::vector<layout::Allocation> output_allocations;
  std::vector<PlanStep> steps;
  std::vector<Expr> guards;
  std::vector<std::string> segmentation_notes;  ///< for the `segmented_fusion` dump
  std::string tensor_domains;                   ///< for the `fusion_ir` dump, and filled only where asked for
};

}  // namespace meshfuse::compile
