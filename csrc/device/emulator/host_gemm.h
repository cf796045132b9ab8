#pragma once

#include "device/gemm.h"

namespace meshfuse::emulator {

void host_gemm(const Gemm& gemm);

}  // namespace meshfuse::emulator
