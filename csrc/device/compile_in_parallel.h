#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "device/kernel.h"

namespace meshfuse {

/// Calls `compile` for each source, on as many threads as this process has cores. Rethrows a failure.
std::vector<std::shared_ptr<const Kernel>> compile_in_parallel(
    std::span<const KernelSource> sources,
    const std::function<std::shared_ptr<const Kernel>(const KernelSource&)>& compile);

}  // namespace meshfuse
