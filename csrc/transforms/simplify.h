#pragma once

#include "ir/graph.h"
#include "symbolic/guards.h"

// The passes from graph to graph; compile/pipeline.cpp has their order. One whose graph is called `sharded`
// runs after shardings are propagated.
namespace meshfuse::transforms {

/// Computes each distinct op once, and drops what no output needs. Inputs stay.
ir::Graph remove_redundancy(ir::Graph graph);

/// Replaces the dims that are 1 in this call, or that the program's requirements tie to a constant or to
/// other dims. Extents that must be equal are then the same expression, so their indices cancel.
ir::Graph specialize_sizes(ir::Graph graph, Guards& guards);

/// Spells out, as matmuls and a softmax, each attention that the fused kernels do not take, and notes why.
/// With a reason why there are none, that is all of them. It leaves dead tensors behind.
ir::Graph decompose_attention(ir::Graph graph, const std::string& why_no_kernels, Guards& guards);

/// Turns `m = amax(x)` with `sum(exp(x - m))` into one LogSumExp where a row is too long for
/// registers, so that the row is read once for both.
ir::Graph fuse_online_softmax(ir::Graph graph, int64_t longest_kept_row, Guards& guards);
/// The same for rows that turn out to be cut in `sharded`, which was propagated from `graph`: their maximum
/// and their sum then cross in one message, and not in turn. Nothing if there are none.
std::optional<ir::Graph> fuse_softmax_across_devices(const ir::Graph& graph, const ir::Graph& sharded);

/// Where a row is reduced and then packed, as by a quantization to four bits, combines the elements that are
/// packed together before it reduces them.
ir::Graph fold_packed_rows(ir::Graph graph);

/// Restates the slices, pads and cats that move a sharded dim by a few rows, so that only those rows of each
/// shard need cross. Nothing if there are none.
std::optional<ir::Graph> exchange_halos(const ir::Graph& graph, Guards& guards);

/// Gives an `index_add` into a large, narrow table f32 sums for just the rows that it names.
ir::Graph compact_accumulators(ir::Graph sharded, Guards& guards);

/// Restates each scan along a dim that is cut, or longer than `longest_row`, as scans of short runs.
ir::Graph expand_scans(ir::Graph sharded, int64_t longest_row, Guards& guards);
/// Restates each sort as sorts of keys, in runs of at most `longest_row`.
ir::Graph expand_sorts(ir::Graph sharded, int64_t longest_row, Guards& guards);

/// Makes one op of a scatter and the reshapes around it, where the result overwrites the input that it starts
/// as.
ir::Graph scatter_through_reshapes(ir::Graph sharded);

/// Where `from_local` only declares a matmul's result to be an addend, gives the matmul that sharding. It
/// leaves reshards behind that change nothing.
ir::Graph mark_local_addends(ir::Graph sharded);

/// Turns the sum of `(x - mean(x)) ** 2` into a field of Moments where a row is too long to stay on chip, so
/// that it need not wait for the mean and read the row again.
ir::Graph fuse_variances(ir::Graph graph, int64_t longest_kept_row, Guards& guards);

/// Gives each op a form that one kernel can hold: a cat of very many operands becomes a tree, device axes
/// that only place a result become a reshard of it, and a hand schedule on a library call or a scatter moves
/// to a copy of its result.
ir::Graph fit_ops_to_kernels(ir::Graph graph);

}  // namespace meshfuse::transforms
