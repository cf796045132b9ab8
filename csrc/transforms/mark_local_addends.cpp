// A matmul writes its rows in the order that a reduce-scatter wants, and may run in chunks beside it, if
// nothing but reshapes stands between the two. So a `from_local` gets out of the way:
//
//   p = matmul(h, w)                            p = matmul(h, w), partial along tp
//   q = from_local(p, [], partial=[tp])   ->
//   y = reduce_scatter(q)                       y = reduce_scatter(p)
#include "transforms/simplify.h"

namespace meshfuse::transforms {

ir::Graph mark_local_addends(ir::Graph sharded) {
  std::vector<int> uses(sharded.size());
  for (const ir::OutputDeclaration& output : sharded.outputs) ++uses[output.tensor];
  for (const ir::Tensor& tensor : sharded.tensors) {
    for (const ir::TensorId operand : tensor.operands) ++uses[operand];
  }
  for (ir::Tensor& tensor : sharded.tensors) {
    const auto* op = tensor.as<ir::SamePiece>();
    if (op == nullptr || op->from.dims != op->to.dims || uses[tensor.operands[0]] > 1) continue;
    ir::Tensor& source = sharded[tensor.operands[0]];
    if (source.as<ir::Matmul>() == nullptr && source.as<ir::Reshape>() == nullptr) continue;
    source.sharding = tensor.sharding;
    tensor.op = ir::Reshard{};
  }
  return sharded;
}

}  // namespace meshfuse::transforms
