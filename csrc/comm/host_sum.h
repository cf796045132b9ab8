#pragma once

#include <cstddef>
#include <span>

#include "meshfuse/dtype.h"

namespace meshfuse {

/// Refuses a type that communicators do not add up.
void check_summable(DType dtype);

/// Adds arrays of `count` elements in the order given, 16-bit floats in f32. `target` may be one of them.
void host_sum(std::span<const std::byte* const> addends, std::byte* target, std::size_t count, DType dtype);

}  // namespace meshfuse
