#include "sharding/reshard/prices.h"

#include <algorithm>

namespace meshfuse::sharding {
namespace {

constexpr double kPicoseconds = 1e12;
constexpr double kLeastRealBytes = 4 << 20, kImaginedBytes = 256 << 20;
/// Where the model has two messages take the same time, the shorter wins.
constexpr double kTieForEachByte = 0.01;
/// A communication is never free, whatever the model says.
constexpr double kLeastCommunication = 16;
/// What an all-reduce wins by over its two halves, where all else is equal.
constexpr double kOneLaunchForTwo = 0.005;

}  // namespace

Prices::Prices(const ir::Graph& graph, Traffic traffic, const LinkModel& links, bool counts_on_rings)
    : traffic_(std::move(traffic)), links_(links), counts_on_rings_(counts_on_rings) {
  double largest = 1;
  for (const ir::Tensor& tensor : graph.tensors)
    largest = std::max(largest, traffic_.elements(tensor.shape) * size_of(tensor.dtype));
  if (largest < kLeastRealBytes) magnification_ = kImaginedBytes / largest;
}

Prices::Crossing Prices::communication(cost::Communication communication) const {
  communication.bytes_received *= magnification_;
  const double time = kPicoseconds * cost::communication_seconds(links_, communication);
  const double on_the_wire = kPicoseconds * cost::seconds_on_the_wire(links_, communication);
  return {kLeastCommunication + kTieForEachByte * communication.bytes_received + time, on_the_wire,
          time - on_the_wire};
}

Prices::Crossing Prices::surcharge(const cost::Communication& all_reduce) const {
  const auto half = [&](ir::CommunicationKind kind) {
    return communication({kind, all_reduce.ranks, all_reduce.bytes_received / 2, all_reduce.between_nodes});
  };
  const Crossing own = communication(all_reduce), first = half(ir::CommunicationKind::ReduceScatter),
                 second = half(ir::CommunicationKind::AllGather);
  const Crossing more{first.whole + second.whole - kOneLaunchForTwo - own.whole,
                      first.on_the_wire + second.on_the_wire - own.on_the_wire,
                      first.latency + second.latency - own.latency};
  return more.whole > 0 ? more : Crossing{};
}

double Prices::kernel(double bytes) const {
  return kPicoseconds * cost::kernel_seconds(links_, bytes * magnification_);
}

double Prices::memory(double bytes) const { return kernel(bytes) - kernel(0); }

double Prices::matmul(double flops, double bytes, DType operand_type) const {
  return kPicoseconds *
         (cost::matmul_seconds(links_, flops * magnification_, bytes * magnification_, operand_type) -
          cost::matmul_seconds(links_, 0, 0, operand_type));
}

double Prices::saved_by_ring(const cost::RowCollective& collective, const cost::Product& matmul) const {
  return kPicoseconds * cost::seconds_saved_by_ring(links_, collective, {&matmul, 1});
}

}  // namespace meshfuse::sharding
