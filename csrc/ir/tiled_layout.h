#pragma once

#include <span>

#include "ir/local_layout.h"

namespace meshfuse::ir {

/// `LocalLayout::offset` for an allocation that is `tiled_by` another sharding.
Expr tiled_offset(const LocalLayout& layout, std::span<const Expr> global_coordinates);

}  // namespace meshfuse::ir
