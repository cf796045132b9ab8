#pragma once

#include <memory>

#include "device/emulator/thread_state.h"
#include "device/kernel.h"

namespace meshfuse::emulator {

/// Compiles a kernel behind the emulator's intrinsics, or takes it from a cache, and loads it.
std::shared_ptr<const Module> load_module(const KernelSource& source);

}  // namespace meshfuse::emulator
