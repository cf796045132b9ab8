#pragma once

#include <cstdint>

// Each is far above real use, and is listed in docs/limits.md.
namespace meshfuse::ops {

inline constexpr int kMaxRank = 32;
inline constexpr int kMaxPrimitives = 1'000'000;
inline constexpr int kMaxDevices = 1 << 20;
inline constexpr int kMaxMeshAxes = 32;
inline constexpr int kMaxMeshes = 256;
inline constexpr int kMaxDims = 1024;
inline constexpr int kMaxNameBytes = 1024;
inline constexpr int kMaxScheduleSteps = 256;
/// Symbols, constants and operations in one size.
inline constexpr int kMaxSizeNodes = 256;
/// Leaves room to count bytes in 64 bits.
inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 56;

}  // namespace meshfuse::ops
