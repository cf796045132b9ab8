#pragma once

#include "meshfuse/reference.h"
#include "options.h"

namespace meshfuse::command {

/// The global inputs, from the file or at random; the same in every process.
HostTensors load_inputs(const Fusion& fusion, const Options& options);

}  // namespace meshfuse::command
