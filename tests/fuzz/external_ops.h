#pragma once

#include <string_view>

#include "meshfuse/fusion.h"

namespace meshfuse::fuzz {

/// Reads a program that may call the fuzzer's external ops, whose names start with "outside_".
Fusion read_with_external_ops(std::string_view text);

/// Their functions work on host memory, so such a program runs on the emulator alone.
bool calls_external_ops(std::string_view text);

}  // namespace meshfuse::fuzz
