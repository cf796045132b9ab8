#pragma once

#include <span>
#include <vector>

#include "ir/graph.h"
#include "meshfuse/reference.h"
#include "reference/leeway.h"

namespace meshfuse::reference {

/// The outputs of any graph, before or after a pass, by position. Shardings are ignored, so reshards
/// and communication change nothing. `inputs` must match the graph's.
std::vector<HostTensor> evaluate_graph(const ir::Graph& graph, const HostTensors& inputs,
                                       const Bindings& sizes, std::span<const Number> scalars,
                                       Leeway leeway = Leeway());

std::vector<int64_t> concrete_shape(const layout::Shape& shape, const Bindings& sizes);

/// Whether two right implementations of the tensor's own op can give different bits.
bool may_round_differently(const ir::Tensor& tensor);

}  // namespace meshfuse::reference
