#include "recompute/keep_or_recompute.h"

#include <algorithm>
#include <limits>
#include <set>

#include "ir/op_info.h"
#include "recompute/min_cut.h"
#include "sharding/reshard/layout.h"
#include "transforms/simplify.h"

namespace meshfuse::recompute {
namespace {

using ir::TensorId;

constexpr double kNever = std::numeric_limits<double>::infinity();
/// The time of one inlined op on one element, as a share of that of moving a byte.
constexpr double kBytesForAnOp = 0.05;

/// Its users read its operand's memory, so it has none of its own to keep.
bool is_only_a_view(const ir::Graph& graph, const ir::Tensor& tensor) {
  return ir::execution_of(tensor) == ir::Execution::View || ir::widens(graph, tensor) ||
         tensor.as<ir::Reshard>() != nullptr;
}

bool is_argmax_state(const ir::Tensor& tensor) {
  const auto* reduce = tensor.as<ir::Reduce>();
  return reduce != nullptr && reduce->kind == ir::ReduceKind::ArgMax;
}

/// Between two programs, the positions that an argmax found are kept in place of its state. The other half of
/// the state is a key, which no user reads and which only the kernel that made it understands.
bool can_be_kept(const Crossings& crossings, const ir::Tensor& tensor) {
  const ir::Graph& graph = crossings.graph();
  if (crossings.passes() == Crossings::Passes::Apart) {
    if (is_argmax_state(tensor)) return false;
    if (!tensor.operands.empty() && is_argmax_state(graph[tensor.operands[0]])) return true;
  }
  return !is_only_a_view(graph, tensor);
}

/// By tensor: whether a step of one pass needs it in memory, and cannot compute it on its way.
std::vector<bool> needed_in_memory(const Crossings& crossings, bool by_backward) {
  const ir::Graph& graph = crossings.graph();
  std::vector<bool> needed(graph.size());
  for (const ir::OutputDeclaration& output : graph.outputs) needed[output.tensor] = !by_backward;
  for (TensorId id = graph.size(); id-- > 0;) {
    const ir::Execution execution = ir::execution_of(graph[id]);
    const bool is_step = execution == ir::Execution::Library || execution == ir::Execution::Collective;
    const bool passes_on =
        needed[id] && (execution == ir::Execution::View || execution == ir::Execution::Collective ||
                       graph[id].as<ir::Reshard>() != nullptr);
    if (!passes_on && !(is_step && crossings.is_backward(id) == by_backward)) continue;
    for (const TensorId operand : graph[id].operands) needed[operand] = true;
  }
  return needed;
}

/// By tensor: how many ops of the forward pass read it, through any views.
std::vector<int> count_forward_readers(const Crossings& crossings) {
  const ir::Graph& graph = crossings.graph();
  std::vector<int> readers(graph.size());
  for (TensorId id = graph.size(); id-- > 0;) {
    if (crossings.is_backward(id)) continue;
    for (const TensorId operand : std::set(graph[id].operands.begin(), graph[id].operands.end()))
      readers[operand] += is_only_a_view(graph, graph[id]) ? readers[id] : 1;
  }
  return readers;
}

}  // namespace

KeepOrRecompute::KeepOrRecompute(const Crossings& crossings, const sharding::Traffic& traffic,
                                 const LinkModel& links)
    : crossings_(crossings),
      graph_(crossings.graph()),
      traffic_(traffic),
      links_(links),
      devices_(graph_.world_size()),
      is_read_(graph_.size()),
      prices_(graph_.size()) {
  const std::vector<bool> stored_by_forward = needed_in_memory(crossings, false);
  const std::vector<bool> stored_by_backward = needed_in_memory(crossings, true);
  const std::vector<int> forward_readers = count_forward_readers(crossings);
  std::set<TensorId> overwritten;
  for (const ir::OutputDeclaration& output : graph_.outputs) {
    if (output.into && !crossings.is_backward(output.tensor))
      overwritten.insert(graph_.inputs[*output.into].tensor);
  }
  std::vector<TensorId> last_reader(graph_.size(), -1);
  for (TensorId id = graph_.size(); id-- > 0;) {
    const ir::Tensor& tensor = graph_[id];
    for (const TensorId operand : tensor.operands) {
      if (!crossings.crosses(id, operand)) continue;
      is_read_[operand] = true;
      last_reader[operand] = std::max(last_reader[operand], id);
    }
    if (last_reader[id] < 0 || tensor.is_number) continue;

    Prices& prices = prices_[id].emplace();
    prices.recomputing = seconds_to_recompute(id, stored_by_backward[id]);
    if (prices.recomputing != kNever) {
      for (const TensorId operand : tensor.operands)
        last_reader[operand] = std::max(last_reader[operand], last_reader[id]);
      if (!can_be_kept(crossings, tensor)) prices.keeping = kNever;
    }
    const bool is_in_memory = stored_by_forward[id] || forward_readers[id] > 1 || !ir::can_be_inlined(tensor);
    prices.keeping += (is_in_memory ? 1 : 2) * bytes_of(tensor) / links.memory_bandwidth;
    if (tensor.as<ir::Input>() != nullptr && !overwritten.contains(id)) continue;
    // To drop a tensor that is soon needed again gains little. Earlier layers pay a little more rent, so that
    // as the rent rises, equal layers switch to recomputing one by one and not all at once.
    constexpr double kCallsInShortLife = 8, kSurchargeOfFirstLayer = 0.25;
    const double life = crossings.library_calls_between(id, last_reader[id]);
    const double share =
        crossings.passes() == Crossings::Passes::Apart ? 1 : std::min((life + 1) / kCallsInShortLife, 1.0);
    prices.rented_bytes =
        bytes_of(tensor) * share * (1 + kSurchargeOfFirstLayer * life / (crossings.library_calls() + 1));
  }
}

double KeepOrRecompute::elements_of(const ir::Tensor& tensor) const {
  return tensor.sharding ? traffic_.largest_piece(tensor.shape, *tensor.sharding)
                         : traffic_.elements(tensor.shape) / devices_;
}

double KeepOrRecompute::bytes_of(const ir::Tensor& tensor) const {
  return elements_of(tensor) * size_of(tensor.dtype);
}

double KeepOrRecompute::seconds_to_recompute(TensorId id, bool must_be_stored) const {
  const ir::Tensor& tensor = graph_[id];
  if (!tensor.hand_schedule.empty() || tensor.allocation) return kNever;
  if (is_only_a_view(graph_, tensor)) return 0;
  if (ir::can_be_inlined(tensor)) {
    return elements_of(tensor) * kBytesForAnOp / links_.memory_bandwidth +
           (must_be_stored ? cost::kernel_seconds(links_, 3 * bytes_of(tensor)) : 0);
  }
  if (tensor.operands.empty()) return kNever;
  const ir::Tensor& first = graph_[tensor.operands[0]];
  if (tensor.as<ir::Reduce>() != nullptr) return cost::kernel_seconds(links_, bytes_of(first));
  if (tensor.as<ir::Matmul>() != nullptr) {
    const double terms = first.sharding && tensor.sharding
                             ? traffic_.largest_matrix(first.shape, *first.sharding).columns
                             : traffic_.elements({first.shape.back()});
    const double bytes = bytes_of(first) + bytes_of(graph_[tensor.operands[1]]) + 2 * bytes_of(tensor);
    return cost::matmul_seconds(links_, 2 * elements_of(tensor) * terms, bytes, first.dtype);
  }
  // Any other collective leaves no more than it takes. A scatter might not give the same bits twice.
  const auto* collective = tensor.as<ir::Communicate>();
  if (collective == nullptr || collective->kind != ir::CommunicationKind::AllGather) return kNever;
  const double seconds = cost::communication_seconds(
      links_, traffic_.communication(collective->kind, tensor.shape, tensor.dtype,
                                     layout::effective(sharding::sharding_of(first)),
                                     layout::effective(sharding::sharding_of(tensor)), links_));
  // It is mostly hidden, but takes the links from the collectives of the gradients.
  constexpr double kShareThatShows = 0.5;
  return kShareThatShows * seconds + 2 * bytes_of(tensor) / links_.memory_bandwidth;
}

// Each tensor is two nodes, "made" and "at hand". On the sink's side they mean that the backward pass
// computes it, and that the backward pass has it. For each tensor that it has, a cut pays for one of the
// first two edges:
//
//   source --recomputing--> made --keeping--> at hand --> sink, if the backward pass reads it
//                                                     --> "made" of each user
//
// The last two cannot be cut: what is read, or is an operand of what is made again, must be at hand.
std::vector<bool> KeepOrRecompute::recomputed_at(double rent) const {
  const auto made = [](TensorId id) { return 2 * id + 2; };
  const auto at_hand = [](TensorId id) { return 2 * id + 3; };
  FlowNetwork network(made(graph_.size()));
  for (TensorId id = 0; id < graph_.size(); ++id) {
    const std::optional<Prices>& prices = prices_[id];
    if (!prices) continue;
    network.connect(FlowNetwork::kSource, made(id), prices->recomputing);
    network.connect(made(id), at_hand(id), prices->keeping + rent * prices->rented_bytes);
    if (is_read_[id]) network.connect(at_hand(id), FlowNetwork::kSink, kNever);
    for (const TensorId operand : graph_[id].operands) {
      if (prices_[operand] && prices->recomputing != kNever)
        network.connect(at_hand(operand), made(id), kNever);
    }
  }
  const std::vector<bool> sink_side = std::move(network).sink_side_of_min_cut();
  std::vector<bool> recomputed(graph_.size());
  for (TensorId id = 0; id < graph_.size(); ++id) recomputed[id] = sink_side[made(id)];
  return recomputed;
}

ir::Graph KeepOrRecompute::at_rent(double rent) const {
  const std::vector<bool> recomputed = recomputed_at(rent);
  ir::Graph result = graph_.without_tensors();
  std::vector<TensorId> new_ids(graph_.size()), copies(graph_.size(), -1);
  const auto for_backward = [&](TensorId id) {
    if (recomputed[id]) return copies[id];
    if (!graph_[id].is_number) result[new_ids[id]].pass = ir::Pass::Saved;
    return new_ids[id];
  };
  const auto copy_with_sources = [&](TensorId wanted) {
    std::set<TensorId> missing;
    for (std::vector pending{wanted}; !pending.empty();) {
      const TensorId id = pending.back();
      pending.pop_back();
      if (recomputed[id] && copies[id] < 0 && missing.insert(id).second)
        std::ranges::copy(graph_[id].operands, std::back_inserter(pending));
    }
    for (const TensorId id : missing) {
      ir::Tensor copy = graph_[id];
      for (TensorId& operand : copy.operands) operand = for_backward(operand);
      copy.pass = ir::Pass::Recomputed;
      if (!copy.name.empty()) copy.name += " (recomputed)";
      copies[id] = result.add(std::move(copy));
    }
  };
  for (TensorId id = 0; id < graph_.size(); ++id) {
    ir::Tensor tensor = graph_[id];
    for (TensorId& operand : tensor.operands) {
      const bool crosses = crossings_.crosses(id, operand);
      if (crosses) copy_with_sources(operand);
      operand = crosses ? for_backward(operand) : new_ids[operand];
    }
    if (tensor.pass != ir::Pass::Recomputed)
      tensor.pass = crossings_.is_backward(id) ? ir::Pass::Backward : ir::Pass::Forward;
    new_ids[id] = result.add(std::move(tensor));
  }
  result.redirect(new_ids);
  return transforms::remove_redundancy(std::move(result));
}

// Past some rent, so much is computed again at once that the bytes rise again. So the rent is doubled until
// the graph fits, and only then bisected.
KeepOrRecompute::Choice KeepOrRecompute::within(
    double budget, const std::function<double(const ir::Graph&)>& bytes_of) const {
  // The last, longer, strides are for tiny tensors, whose few bytes must outweigh a whole launch.
  constexpr int kDoublings = 14, kLongStrides = 3, kBisections = 6;
  constexpr double kLongStride = 32;
  const auto choice_at = [&](double rent) {
    ir::Graph graph = at_rent(rent);
    const double bytes = bytes_of(graph);
    return Choice{std::move(graph), bytes};
  };
  Choice best = choice_at(0);
  double too_low = 0, rent = 0;
  for (int step = 0; step < kDoublings + kLongStrides && best.bytes > budget; ++step) {
    too_low = rent;
    rent = step == 0 ? 1 / links_.memory_bandwidth : (step < kDoublings ? 2 : kLongStride) * rent;
    if (Choice next = choice_at(rent); next.bytes < best.bytes) best = std::move(next);
  }
  for (int step = 0; step < kBisections && rent > 0 && best.bytes <= budget; ++step) {
    const double middle = (too_low + rent) / 2;
    Choice next = choice_at(middle);
    (next.bytes <= budget ? rent : too_low) = middle;
    if (next.bytes <= budget) best = std::move(next);
  }
  return best;
}

}  // namespace meshfuse::recompute
