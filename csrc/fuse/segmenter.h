#pragma once

#include <set>
#include <unordered_map>

#include "fuse/grouping.h"
#include "fuse/library_calls.h"
#include "fuse/segmentation.h"

namespace meshfuse::fuse {

/// What an earlier attempt at segmentation found out too late.
struct Hindsight {
  std::set<int> staged_outputs;  ///< in-place outputs that would overwrite what is still to be read
  std::set<ir::TensorId> per_block_reductions;
  std::set<ir::TensorId> left_to_column_kernels;
  bool operator==(const Hindsight&) const = default;
};

/// One attempt: visits the materialized tensors in order, and gives each a step and an allocation.
class Segmenter {
 public:
  Segmenter(ir::Graph graph, const dataflow::ExternalViews& views, int rank, const Target& target,
            Guards& guards);
  Segmentation run(Hindsight& hindsight);

 private:
  void place_inputs();
  /// Nothing where the compiler is to choose.
  std::optional<dataflow::Storage> demanded_storage(int output);
  void write_output(int output, ir::TensorId id, dataflow::Storage storage);
  /// Settles where a new tensor lies: in the output that claims it, or else in `allocation`.
  void place(ir::TensorId id, layout::Allocation allocation);
  bool is_here(ir::TensorId id) const { return !graph_[id].sharding || graph_[id].sharding->includes(rank_); }

  void visit(ir::TensorId id);
  void add_to_kernel(ir::TensorId id, bool may_fuse = true);
  void add_per_block(Node node, Grouping::Fit fit);
  ir::TensorId append_copy(ir::TensorId id);
  StridedView copy_into(ir::TensorId id, const layout::Allocation& allocation, DType dtype);
  void add_matmul(ir::TensorId id);
  void add_communication(ir::TensorId id);
  void copy_out(int output, ir::TensorId source, bool may_fuse);
  Segmentation finish();

  ir::Graph graph_;
  const dataflow::ExternalViews& views_;
  int rank_;
  const Target& target_;
  Guards& guards_;
  dataflow::MemoryMap memory_;
  Grouping grouping_;
  std::vector<std::string> notes_;
  std::vector<bool> normalizes_;
  Hindsight known_;
  std::unordered_map<ir::TensorId, int> claims_;    ///< the output that a tensor is computed straight into
  std::vector<bool> written_;                       ///< by output
  std::unordered_map<int, Segment> library_calls_;  ///< by group
};

}  // namespace meshfuse::fuse
