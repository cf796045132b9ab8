#pragma once

#include <string>

#include "ir/printer.h"
#include "schedule/kernel_schedule.h"

// The two halves of the `fusion_ir` dump.
namespace meshfuse::schedule {

/// Every tensor's logical and allocation domains.
std::string tensor_domains_text(const ir::Graph& graph, const dataflow::MemoryMap& memory,
                                ir::DomainPrinter& printer);

/// The loop domain of each of a kernel's stages.
std::string loop_domains_text(const dataflow::KernelProblem& problem, const KernelSchedule& schedule,
                              ir::DomainPrinter& printer);

}  // namespace meshfuse::schedule
