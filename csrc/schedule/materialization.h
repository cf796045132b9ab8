#pragma once

#include <vector>

#include "ir/graph.h"
#include "symbolic/guards.h"

namespace meshfuse {

/// Whether a kernel can compute any one element of the tensor by itself.
bool can_be_inlined(const ir::Tensor& tensor);

/// Which tensors are computed once, at a place of their own in some kernel or library call. The rest
/// are recomputed by each user, which is chosen wherever it moves no more bytes than storing would.
std::vector<bool> choose_materialized(const ir::Graph& graph, const Guards& guards);

}  // namespace meshfuse
