#pragma once

#include <cstdint>

namespace meshfuse {

/// How one loop of a kernel is run.
enum class ParallelType : std::uint8_t { Serial, BIDx, BIDy, BIDz, TIDx, TIDy, TIDz, Unroll, Vectorize };

}  // namespace meshfuse
