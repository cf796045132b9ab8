#pragma once

#include "meshfuse/export.h"

namespace meshfuse {

/// The time that this thread has spent so far on a GPU's work: emulating kernels, matmuls, attention and
/// copies. A call's time less the growth of this is its host time.
MESHFUSE_API double emulator_seconds();

/// While it is on, this thread leaves that work out, so that results are garbage. It is for measuring the
/// host time of long calls: emulating many kernels also drives the host's code out of the CPU's caches.
MESHFUSE_API void skip_emulation(bool on);

}  // namespace meshfuse
