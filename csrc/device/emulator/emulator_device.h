#pragma once

#include <memory>

#include "device/device.h"

namespace meshfuse {

/// A device that runs kernels on any host memory, at once and on the calling thread, and rejects what
/// `target` would.
std::shared_ptr<DeviceImpl> open_emulator(const Target& target);

}  // namespace meshfuse
