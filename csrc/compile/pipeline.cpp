// Every stage between a program and one rank's plan, in order.
#include "compile/pipeline.h"

#include "fuse/fuse.h"
#include "host/passes.h"
#include "ir/attention.h"
#include "ir/verify.h"
#include "overlap/chunk_matmuls.h"
#include "overlap/order_steps.h"
#include "peer/fuse_collectives.h"
#include "recompute/fit_memory_budget.h"
#include "schedule/scopes.h"
#include "sharding/propagate/absent_addends.h"
#include "sharding/propagate/propagation.h"
#include "transforms/simplify.h"

namespace meshfuse::compile {
namespace {

/// Propagation prices each collective by itself, so for the sake of rings it may give up gathers of weights
/// that the order of steps would have hidden at less cost. `sharded` has counted on rings.
ir::Graph faster_with_or_without_rings(const ir::Graph& unsharded, ir::Graph sharded,
                                       const SharedOptions& options, Guards& guards) {
  const auto chunked = [&](const ir::Graph& graph) {
    return overlap::chunk_matmuls(graph, options.links, {}, guards);
  };
  const auto seconds = [&](const ir::Graph& graph) {
    return overlap::forecast_seconds(graph, options.links, options.overlap_budget, options.features, guards);
  };
  const ir::Graph with_rings = chunked(sharded);
  if (with_rings.staged_groups.empty()) return sharded;
  ir::Graph other =
      sharding::propagate_shardings(unsharded, options.strict_communication, guards, options.links);
  return seconds(with_rings) < seconds(chunked(other)) ? std::move(sharded) : std::move(other);
}

ir::Graph with_exposed_collectives_fused(const ir::Graph& graph, const SharedOptions& options,
                                         Guards& guards) {
  const Features& features = options.features;
  const int blocks = features.forced.turns ? std::min(options.peer_blocks, 2) : options.peer_blocks;
  return peer::fuse_collectives(
      graph, overlap::find_exposures(graph, options.links, options.overlap_budget, features, guards),
      {options.links, blocks, features.forced, guards});
}

ir::Graph verified(std::string_view pass, ir::Graph graph) {
  ir::verify(graph, pass);
  return graph;
}

}  // namespace

ir::Graph propagate(const ir::Graph& program, const SharedOptions& options, Guards& guards) {
  ir::Graph graph = verified("specialize_sizes", transforms::specialize_sizes(program, guards));
  graph = verified("remove_redundancy", transforms::remove_redundancy(std::move(graph)));
  if (std::ranges::any_of(graph.tensors, ir::is_attention)) {
    const std::string why = options.features.fused_attention ? options.why_no_fused_attention
                                                             : "MESHFUSE_DISABLE names fused_attention";
    graph = verified("decompose_attention", transforms::remove_redundancy(transforms::decompose_attention(
                                                std::move(graph), why, guards)));
  }
  graph = verified("fuse_online_softmax",
                   transforms::fuse_online_softmax(std::move(graph), schedule::kMaxRowInRegisters, guards));
  graph = verified("fuse_variances",
                   transforms::fuse_variances(std::move(graph), schedule::kMaxLoneReduction, guards));
  graph = verified("fold_packed_rows", transforms::fold_packed_rows(std::move(graph)));
  graph = verified("fit_ops_to_kernels", transforms::fit_ops_to_kernels(std::move(graph)));
  const bool counts_on_rings = options.peer_memory && options.features.chunked_matmuls;
  const auto propagated = [&](const ir::Graph& unsharded) {
    return sharding::propagate_shardings(unsharded, options.strict_communication, guards, options.links,
                                         counts_on_rings);
  };
  ir::Graph sharded = propagated(graph);
  if (auto fused = transforms::fuse_softmax_across_devices(graph, sharded)) {
    graph = verified("fuse_softmax_across_devices", std::move(*fused));
    sharded = propagated(graph);
  }
  if (auto with_halos = sharded.communicates() && !options.strict_communication
                            ? transforms::exchange_halos(graph, guards)
                            : std::nullopt) {
    graph = verified("exchange_halos", std::move(*with_halos));
    ir::Graph other = propagated(graph);
    if (guards.holds(lt(other.communicated_bytes(), sharded.communicated_bytes())))
      sharded = std::move(other);
  }
  if (counts_on_rings) sharded = faster_with_or_without_rings(graph, std::move(sharded), options, guards);
  return verified("propagate_shardings", std::move(sharded));
}

ir::Graph distribute(const ir::Graph& program, SharedOptions options, Guards& guards) {
  ir::Graph graph = propagate(program, options, guards);
  graph = verified("mask_absent_addends", sharding::mask_absent_addends(std::move(graph)));
  graph =
      verified("expand_scans", transforms::expand_scans(std::move(graph), schedule::kMaxOrderedRow, guards));
  graph =
      verified("expand_sorts", transforms::expand_sorts(std::move(graph), schedule::kMaxOrderedRow, guards));
  graph = verified("compact_accumulators", transforms::compact_accumulators(std::move(graph), guards));
  graph = verified("scatter_through_reshapes", transforms::scatter_through_reshapes(std::move(graph)));
  graph = verified("mark_local_addends", transforms::mark_local_addends(std::move(graph)));
  graph = verified("remove_redundancy", transforms::remove_redundancy(std::move(graph)));
  auto fitted = recompute::fit_memory_budget(std::move(graph), options.memory_budget, options.links, guards);
  graph = verified("fit_memory_budget", std::move(fitted.graph));
  if (!options.overlap_budget) options.overlap_budget = fitted.overlap_budget;
  if (options.reaches_peers() && options.features.chunked_matmuls)
    graph = verified("chunk_matmuls", overlap::chunk_matmuls(std::move(graph), options.links,
                                                             options.features.forced, guards));
  if (options.reaches_peers() && options.features.fused_collectives && graph.communicates())
    graph = verified("fuse_collectives", with_exposed_collectives_fused(graph, options, guards));
  return verified("order_steps", overlap::order_steps(std::move(graph), options.links, options.overlap_budget,
                                                      options.features, guards));
}

Plan plan_rank(const ir::Graph& distributed, const dataflow::ExternalViews& views,
               const PipelineOptions& options, Guards& guards) {
  const auto verified = [&](std::string_view pass, host::Program program) {
    host::verify(program, guards, pass);
    return program;
  };
  const host::KernelOptions for_kernels{options.target, options.variant, options.keep_intermediate_text,
                                        options.features.batching};
  host::Program program =
      verified("fuse", fuse::fuse(distributed, views, options.rank, options.target, guards));
  if (!program.graph.staged_groups.empty())
    program = verified("cut_rings", host::cut_rings(std::move(program), guards));
  program = verified("protect_overwritten_inputs", host::protect_overwritten_inputs(std::move(program)));
  ir::verify(program.graph, "fuse and protect_overwritten_inputs");
  program = verified("generate_kernels", host::generate_kernels(std::move(program), for_kernels, guards));
  if (options.features.overlap)
    program = verified("assign_streams", host::assign_streams(std::move(program)));
  if (options.features.batching)
    program = verified("batch_kernels", host::batch_kernels(std::move(program), for_kernels, guards));
  program = verified("plan_memory", host::plan_memory(std::move(program)));
  if (options.features.in_place)
    program = verified("find_replacements", host::find_replacements(std::move(program), guards));
  return {std::move(program), guards.conditions()};
}

}  // namespace meshfuse::compile
