// Cuts a program in two at the tensors that its backward pass keeps.
//
// The cut is made before shardings are propagated, so each half is an ordinary program, and a weight that
// both gather is gathered twice. The whole program is propagated once all the same, with the saved tensors as
// outputs, to find shardings for them that suit both halves.
#include <algorithm>
#include <limits>
#include <unordered_set>
#include <utility>

#include "compile/pass_program.h"
#include "compile/pipeline.h"
#include "meshfuse/passes.h"
#include "ops/access.h"
#include "ops/fusion_access.h"
#include "recompute/keep_or_recompute.h"
#include "support/check.h"
#include "transforms/simplify.h"

namespace meshfuse {
namespace {

using ir::TensorId;

/// The backward pass takes an input from the caller, unless the forward pass has overwritten it.
std::vector<TensorId> saved_tensors(const ir::Graph& graph) {
  std::unordered_set<TensorId> overwritten;
  for (const ir::OutputDeclaration& output : graph.outputs) {
    if (output.into && !graph[output.tensor].is_in_backward_pass())
      overwritten.insert(graph.inputs[*output.into].tensor);
  }
  std::vector<TensorId> saved;
  for (TensorId id = 0; id < graph.size(); ++id) {
    if (graph[id].pass == ir::Pass::Saved &&
        (graph[id].as<ir::Input>() == nullptr || overwritten.contains(id)))
      saved.push_back(id);
  }
  return saved;
}

/// Of two equal ops the earlier is kept, and that may be the backward pass's: the gradient of `sin(x)`
/// computes `cos(x)`. If the program gives `cos(x)` as an output later, it is still the forward pass's to
/// compute.
ir::Graph without_redundancy(const ir::Graph& program) {
  const recompute::Crossings crossings(program, recompute::Crossings::Passes::Apart);
  ir::Graph graph = transforms::remove_redundancy(program);
  std::vector<bool> serves_forward(graph.size());
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    if (!crossings.is_backward(program.outputs[i].tensor)) serves_forward[graph.outputs[i].tensor] = true;
  }
  for (TensorId id = graph.size(); id-- > 0;) {
    if (!serves_forward[id]) continue;
    graph[id].pass = ir::Pass::Forward;
    for (const TensorId operand : graph[id].operands) serves_forward[operand] = true;
  }
  return graph;
}

class PassSplitter {
 public:
  /// `graph` has its Saved and Recomputed tensors marked.
  PassSplitter(ir::Graph graph, const LinkModel& links, const Bindings& sizes) : graph_(std::move(graph)) {
    std::unordered_set<std::string> taken;
    for (const ir::InputDeclaration& input : graph_.inputs) taken.insert(input.name);
    for (const ir::OutputDeclaration& output : graph_.outputs) taken.insert(output.name);
    ir::Graph whole = graph_;
    for (const TensorId id : saved_tensors(graph_)) {
      SavedTensor saved{.tensor = id, .output = output_that_holds(id), .is_new = false};
      if (saved.output == std::ssize(graph_.outputs)) {
        std::string name =
            graph_[id].name.empty() ? "saved" : "saved_" + graph_[id].name.substr(0, kMostNameBytes);
        if (graph_[id].name.empty() || taken.contains(name)) name = fmt::format("saved_{}", saved_.size());
        while (!taken.insert(name).second) name += "_";
        saved = {.tensor = id, .output = static_cast<int>(whole.outputs.size()), .is_new = true};
        // A view, since the tensor may be placed by hand, or be an input whose own layout must not bind it.
        const TensorId view = whole.add(
            {.op = ir::Reshape{}, .operands = {id}, .dtype = graph_[id].dtype, .shape = graph_[id].shape});
        whole.outputs.push_back({.name = std::move(name), .tensor = view, .origin = graph_[id].origin});
      }
      saved_.push_back(std::move(saved));
    }
    Guards guards(sizes);
    const ir::Graph sharded = compile::propagate(whole, {.links = links}, guards);
    const sharding::Traffic traffic(guards, sizes);
    for (SavedTensor& saved : saved_) {
      const ir::OutputDeclaration& output = sharded.outputs[saved.output];
      const ir::Tensor& tensor = graph_[saved.tensor];
      saved.name = output.name;
      saved.sharding = sharded[output.tensor].layout().sharding;
      if (saved.is_new) bytes_ += traffic.largest_piece(tensor.shape, saved.sharding) * size_of(tensor.dtype);
    }
  }

  double saved_bytes() const { return bytes_; }

  std::vector<std::string> saved_names() const {
    std::vector<std::string> names(saved_.size());
    std::ranges::transform(saved_, names.begin(), &SavedTensor::name);
    return names;
  }

  /// This and the next still hold the tensors that only the other pass needs.
  ir::Graph forward() const {
    ir::Graph graph = graph_;
    for (const SavedTensor& saved : saved_) {
      if (saved.is_new) graph.outputs.push_back({.name = saved.name, .origin = graph[saved.tensor].origin});
      ir::OutputDeclaration& output = graph.outputs[saved.output];
      output.mesh = nullptr;
      output.tensor = graph.add({.op = ir::Reshard{},
                                 .operands = {saved.tensor},
                                 .dtype = graph[saved.tensor].dtype,
                                 .shape = graph[saved.tensor].shape,
                                 .sharding = saved.sharding,
                                 .name = saved.name,
                                 .origin = output.origin});
    }
    std::erase_if(graph.outputs,
                  [&](const auto& output) { return graph[output.tensor].is_in_backward_pass(); });
    return graph;
  }

  ir::Graph backward() const {
    ir::Graph graph = graph_;
    std::erase_if(graph.outputs,
                  [&](const auto& output) { return !graph[output.tensor].is_in_backward_pass(); });
    for (const SavedTensor& saved : saved_) {
      ir::Tensor& tensor = graph[saved.tensor];
      const auto* overwritten = tensor.as<ir::Input>();
      const int position =
          overwritten != nullptr ? overwritten->position : static_cast<int>(graph.inputs.size());
      tensor = {.op = ir::Input{position},
                .dtype = tensor.dtype,
                .shape = tensor.shape,
                .sharding = saved.sharding,
                .name = saved.name,
                .origin = tensor.origin};
      graph.inputs.resize(std::max<size_t>(graph.inputs.size(), position + 1));
      graph.inputs[position] = {.name = saved.name, .tensor = saved.tensor};
    }
    return graph;
  }

 private:
  static constexpr size_t kMostNameBytes = 100;

  struct SavedTensor {
    TensorId tensor;
    int output;   ///< its position among the program's outputs, followed by the new ones
    bool is_new;  ///< rather than one that the program gives anyway
    std::string name;
    layout::Sharding sharding;
  };

  /// The position of an output that has the tensor's value in ordinary memory, or else their number.
  int output_that_holds(TensorId id) const {
    const auto found = std::ranges::find_if(graph_.outputs, [&](const ir::OutputDeclaration& output) {
      const ir::Tensor& given = graph_[output.tensor];
      const bool is_reshard_of_it = given.as<ir::Reshard>() != nullptr && given.operands[0] == id &&
                                    !given.is_in_backward_pass() && given.layout().sharding.partial.empty();
      const bool is_input = graph_[id].as<ir::Input>() != nullptr;
      return (output.tensor == id || is_reshard_of_it) && !is_input && !output.into && output.steps.empty() &&
             !given.allocation &&
             std::ranges::count(graph_.inputs, output.name, &ir::InputDeclaration::name) == 0;
    });
    return static_cast<int>(found - graph_.outputs.begin());
  }

  ir::Graph graph_;
  std::vector<SavedTensor> saved_;
  double bytes_ = 0;
};

}  // namespace

ForwardAndBackward split_passes(const Fusion& fusion, const SplitOptions& options) {
  if (options.saved_bytes.value_or(0) < 0)
    fail("split_passes: saved_bytes must not be negative, and is {}", *options.saved_bytes);
  if (ops::Access::builder(fusion).part) fail("split_passes: this is one pass of a program already");
  const ir::Graph graph = without_redundancy(graph_of(fusion));
  const recompute::Crossings crossings(graph, recompute::Crossings::Passes::Apart);
  if (std::ranges::none_of(graph.outputs,
                           [&](const auto& output) { return crossings.is_backward(output.tensor); }))
    fail("split_passes: no output of the program needs `grad`, so it has no backward pass");

  const Bindings sizes = bind_sizes(graph, options.sizes);
  Guards guards(sizes);
  const sharding::Traffic traffic(guards, sizes);
  const recompute::KeepOrRecompute choices(crossings, traffic, options.links);
  const auto evenly_spread_bytes = [&](const ir::Graph& candidate) {
    double bytes = 0;
    for (const TensorId id : saved_tensors(candidate)) bytes += choices.bytes_of(candidate[id]);
    return bytes;
  };
  // The choice takes every tensor to be spread over all devices. Where some are not, it is made again, for a
  // budget that is smaller by as much.
  const double budget = options.saved_bytes ? static_cast<double>(*options.saved_bytes)
                                            : std::numeric_limits<double>::infinity();
  for (double aim = budget;;) {
    auto [chosen, assumed] = choices.within(aim, evenly_spread_bytes);
    const PassSplitter split(std::move(chosen), options.links, sizes);
    if (split.saved_bytes() <= budget || budget == 0) {
      ir::Graph forward = split.forward();
      if (forward.outputs.empty())
        fail(
            "split_passes: the forward pass would have no output, since every output needs `grad` and "
            "nothing is worth saving");
      return {compile::pass_program(fusion, "forward", std::move(forward)),
              compile::pass_program(fusion, "backward", split.backward()), split.saved_names(),
              static_cast<int64_t>(split.saved_bytes())};
    }
    if (assumed > aim || assumed == 0) {
      fail(
          "split_passes: {} bytes are too few: however much is recomputed, {:.0f} are saved; 0 asks for that "
          "least",
          budget, split.saved_bytes());
    }
    aim = assumed * budget / split.saved_bytes();
  }
}

}  // namespace meshfuse
