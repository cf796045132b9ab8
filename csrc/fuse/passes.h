#pragma once

#include <unordered_set>
#include <variant>

#include "fuse/node.h"
#include "host/program.h"
#include "support/target.h"

// The passes from a graph to a host program, in the order that `fuse` runs them.
namespace meshfuse::fuse {

/// All that a rank has to do, as a list of tasks, before it is put into kernels.
struct Agenda {
  host::Program program;  ///< without steps
  /// Producers first: what some kernel must compute, and the steps that every rank has in this order:
  /// those that are no kernels, and kernels that talk to their peers.
  std::vector<std::variant<Node, host::Step>> tasks;
  /// Tensors whose allocation someone relies on. The others take the order in which their kernel iterates.
  std::unordered_set<ir::TensorId> fixed_layouts;
};

/// Gives each materialized tensor a task and an allocation: the caller's or the program's, the one that a
/// library leaves, or else the order of what it mostly reads. An output that cannot be computed in its place
/// gets a copy.
Agenda assign_layouts(const ir::Graph& graph, const std::vector<bool>& materialized,
                      const dataflow::ExternalViews& views, int rank, Guards& guards);

/// Gives each library call and collective its regions: a view of memory that exists, or else of a new copy.
Agenda find_library_views(Agenda agenda, Guards& guards);

/// Decides which reductions span the grid, looking ahead to those that go over the same tensors the other
/// way.
Agenda choose_widest_scopes(Agenda agenda, const Target& target, Guards& guards);

/// Fuses the nodes into kernels, and puts all steps in order.
host::Program group(Agenda agenda, const Target& target, Guards& guards);

/// Lets kernels store the operands of a `cat`, `pad` or broadcast to their places, and not select among them.
host::Program store_pieces(host::Program program, Guards& guards);

}  // namespace meshfuse::fuse
