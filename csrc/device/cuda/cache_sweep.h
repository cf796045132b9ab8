#pragma once

#include "device/device.h"

namespace meshfuse::cuda {

/// Enqueues `passes` kernels that each read several times `cache_bytes` of scratch memory.
void sweep_cache(DeviceImpl& device, std::int64_t cache_bytes, int passes, Stream stream);

}  // namespace meshfuse::cuda
