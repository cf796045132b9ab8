#pragma once

#include "cost/ring_time.h"
#include "sharding/reshard/traffic.h"

namespace meshfuse::sharding {

/// What the choice between shardings pays for work, in picoseconds of predicted time. Fractions of one settle
/// ties.
///
/// In a program with no tensor of 4 MiB latency would decide everything, and it would gather its weights to
/// save a launch. Such a program is mostly a trial of a larger one, so its bytes and flops are scaled up
/// until its largest tensor has 256 MiB.
class Prices {
 public:
  Prices(const ir::Graph& graph, Traffic traffic, const LinkModel& links, bool counts_on_rings = false);

  const Traffic& traffic() const { return traffic_; }
  const LinkModel& links() const { return links_; }

  /// The price of one communication.
  struct Crossing {
    double whole = 0;
    double on_the_wire = 0, latency = 0;  ///< parts of that
  };
  Crossing communication(cost::Communication communication) const;
  /// An all-reduce is faster than its two halves, but leaves all that follows replicated, and the memory that
  /// this takes is what sequence parallelism is there to save. With this added, it wins only where no op
  /// could run between the halves.
  Crossing surcharge(const cost::Communication& all_reduce) const;
  /// A kernel of its own that moves this many bytes.
  double kernel(double bytes) const;
  /// As part of a kernel or a matmul that runs anyway.
  double memory(double bytes) const;
  double matmul(double flops, double bytes, DType operand_type) const;
  /// Whether matmuls may hide their own collectives.
  bool counts_on_rings() const { return counts_on_rings_; }
  /// What that saves. Chunks gain only at real sizes, so nothing is scaled up for it.
  double saved_by_ring(const cost::RowCollective& collective, const cost::Product& matmul) const;

 private:
  Traffic traffic_;
  LinkModel links_;
  bool counts_on_rings_;
  double magnification_ = 1;
};

}  // namespace meshfuse::sharding
