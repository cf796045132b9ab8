#pragma once

#include "codegen/generated_kernel.h"
#include "lower/kernel_ir.h"

namespace meshfuse::codegen {

/// Fills in the text, parameters and launch of a kernel that has been through every pass.
GeneratedKernel write_cuda(const lower::Kernel& kernel, const ir::Graph& graph, const std::string& scheduler,
                           int step_id);

}  // namespace meshfuse::codegen
