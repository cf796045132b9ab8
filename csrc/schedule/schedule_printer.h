#pragma once

#include <string>

#include "schedule/kernel_schedule.h"
#include "schedule/segmentation.h"

// The two halves of the `fusion_ir` dump.
namespace meshfuse {

/// Every tensor's logical and allocation domains.
std::string tensor_domains_text(const Segmentation& segmentation, const Bindings& call);

/// The loop domain of each of a kernel's stages.
std::string loop_domains_text(const KernelProblem& problem, const KernelSchedule& schedule,
                              const Bindings& call);

}  // namespace meshfuse
