#pragma once

#include <memory>

#include "device/device.h"

namespace meshfuse {

/// 0 where there is no driver, or it finds no GPU.
int cuda_device_count();

/// A negative `ordinal` means the calling thread's current GPU, else the first.
std::shared_ptr<DeviceImpl> open_cuda_device(int ordinal);

/// All GPUs that have been given to this function may reach what one another's `allocate` gives, now and
/// later.
void share_memory_in_process(DeviceImpl& gpu);

}  // namespace meshfuse
