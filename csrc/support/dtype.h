#pragma once

#include "meshfuse/dtype.h"

namespace meshfuse {

inline bool is_narrow_float(DType dtype) { return is_floating(dtype) && size_of(dtype) < 4; }

/// The type that arithmetic on `dtype` is done in.
inline DType compute_type(DType dtype) { return is_narrow_float(dtype) ? DType::F32 : dtype; }

}  // namespace meshfuse
