#pragma once

#include <span>

#include "device/emulator/warp_requests.h"
#include "device/kernel.h"

// What one request of a warp would cost a GPU. Its streaks are in the order of their lanes.
namespace meshfuse::emulator {

void count_sectors(std::span<const Streak> request, int bytes, KernelCounts& counts);
void count_bank_conflicts(std::span<const Streak> request, int bytes, KernelCounts& counts);

}  // namespace meshfuse::emulator
