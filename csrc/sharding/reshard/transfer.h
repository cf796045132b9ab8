#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "ir/graph.h"

namespace meshfuse::sharding {

/// One call of the library's all-gather, reduce-scatter, all-reduce or broadcast, from the start of
/// the source buffer to the start of the target buffer.
struct Collective {
  /// Disjoint groups of equal size, the same on every rank. A rank's place in its group is its
  /// place in the collective; a broadcast's root is first.
  std::vector<std::vector<int>> groups;
  int own_group = -1;  ///< -1 on a rank that is in none
  /// Elements that each rank gives to an all-gather, gets from a reduce-scatter, or has in an
  /// all-reduce or broadcast. It is the same within a group, and may be 0.
  int64_t count = 0;
  DType dtype = DType::U8;
};

/// A run of bytes in the source buffer to send, or in the target buffer to receive. Never empty.
struct TransferRun {
  int peer = 0;
  int64_t offset = 0;
  int64_t bytes = 0;
};

/// A run that goes from a rank's source buffer to its own target buffer. Never empty.
struct SelfCopy {
  int64_t source_offset = 0;
  int64_t target_offset = 0;
  int64_t bytes = 0;
};

/// What one rank does for a Communicate op at given sizes: the collective if there is one, else the
/// messages, as one group. All ranks agree on which. All-to-alls and uneven all-gathers are messages.
struct Transfer {
  ir::CommunicationKind kind = ir::CommunicationKind::Exchange;
  std::optional<Collective> collective;
  /// Between two ranks, the n-th send matches the n-th receive. No peer is the rank itself.
  std::vector<TransferRun> sends, receives;
  std::vector<SelfCopy> copies;
  /// From other ranks. For n bytes whole over g ranks, n(g-1)/g for all-gather and reduce-scatter,
  /// and twice that for all-reduce.
  int64_t bytes_received = 0;
};

/// The node that a rank runs on, which all ranks must agree about. Empty means one node.
using NodeOfRank = std::function<int(int rank)>;

/// The part of `rank`, in or out of the meshes, in the Communicate op that defines `tensor`. The
/// allocations come from `wire_layout`, and `sizes` binds the program's dims.
Transfer plan_transfer(const ir::Graph& graph, ir::TensorId tensor,
                       const layout::Allocation& source_allocation,
                       const layout::Allocation& target_allocation, const Bindings& sizes, int rank,
                       const NodeOfRank& node_of = {});

}  // namespace meshfuse::sharding
