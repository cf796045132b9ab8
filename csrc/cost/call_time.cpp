#include "cost/call_time.h"

#include "cost/predict.h"

namespace meshfuse::cost {

CallWork work_of_call(const ir::Graph& graph, ir::TensorId id, std::span<const ir::PieceSizes> pieces) {
  const ir::FactoredCall call = ir::factored_call_of(graph, graph[id]);
  std::vector<ir::TensorId> arguments = graph[id].operands;
  for (const ir::TensorId result : ir::fellow_results(graph, id)) arguments.push_back(result);
  CallWork work{.operand_type = graph[arguments.front()].dtype};
  for (size_t i = 0; i < arguments.size(); ++i) {
    double bytes = graph[arguments[i]].is_number ? 0 : size_of(graph[arguments[i]].dtype);
    for (const double extent : pieces[i].extents) bytes *= extent;
    work.bytes += bytes;
  }
  if (call.flops != nullptr)
    work.flops = call.flops(graph[id], pieces.first(call.operands.size())) / call.share_of_matmul_speed;
  return work;
}

double call_seconds(const LinkModel& links, const CallWork& work) {
  return matmul_seconds(links, work.flops, work.bytes, work.operand_type);
}

}  // namespace meshfuse::cost
