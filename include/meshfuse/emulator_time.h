#pragma once

#include "meshfuse/export.h"

namespace meshfuse {

/// The time that this thread has spent so far on a GPU's work: emulating kernels, matmuls, attention and
/// copies. A call's time less the growth of this is its host time.
MESHFUSE_API double emulator_seconds();

}  // namespace meshfuse
