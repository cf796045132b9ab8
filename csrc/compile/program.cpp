#include "compile/program.h"

#include <fmt/format.h>

#include "ops/fusion_access.h"
#include "support/check.h"
#include "symbolic/simplification_cache.h"

namespace meshfuse::compile {
namespace {

std::vector<Expr> dim_symbols(const ir::Graph& graph) {
  std::vector<Expr> symbols;
  symbols.reserve(graph.dims.size());
  for (const ir::DimDeclaration& dim : graph.dims) symbols.push_back(dim.symbol);
  return symbols;
}

/// True of any tensor, unless evaluating it overflows.
Expr bytes_fit(const ir::Tensor& tensor) { return max(product(tensor.shape) * size_of(tensor.dtype), 1); }

std::vector<Expr> conditions_on_sizes(const ir::Graph& graph) {
  std::vector<Expr> conditions;
  conditions.reserve(graph.requirements.size() + graph.tensors.size());
  for (const ir::Requirement& requirement : graph.requirements) conditions.push_back(requirement.condition);
  for (const ir::Tensor& tensor : graph.tensors) conditions.push_back(bytes_fit(tensor));
  return conditions;
}

}  // namespace

Program::Program(const Fusion& fusion, SharedOptions options)
    : fusion_(fusion),
      graph_(graph_of(fusion_)),
      options_(std::move(options)),
      dims_(dim_symbols(graph_)),
      size_conditions_(dims_, {}, conditions_on_sizes(graph_)),
      signature_length_(static_cast<int>(dims_.size())) {
  if (graph_.outputs.empty()) fail("the program has no output");
  const auto declare = [&](const std::string& name, ir::TensorId id, bool is_output,
                           std::optional<int> into) {
    const ir::Tensor& tensor = graph_[id];
    auto& positions = is_output ? output_positions_ : input_positions_;
    positions.emplace(name, static_cast<int>(positions.size()));
    const auto stored_axes = static_cast<int>(
        layout::dims_of_stored_axes(tensor.rank(), allocation_steps(arguments_.size())).size());
    arguments_.push_back({name, is_output, tensor.dtype, to_dlpack(tensor.dtype), size_of(tensor.dtype),
                          stored_axes, into, signature_length_});
    if (into) arguments_[*into].overwritten_by = positions.at(name);
    signature_length_ += arguments_.back().value_count();
  };
  for (const auto& input : graph_.inputs) declare(input.name, input.tensor, false, {});
  for (const auto& output : graph_.outputs) declare(output.name, output.tensor, true, output.into);
}

const std::vector<layout::DomainStep>& Program::allocation_steps(size_t argument) const {
  if (argument < graph_.inputs.size()) return graph_.inputs[argument].steps;
  const ir::OutputDeclaration& output = graph_.outputs[argument - graph_.inputs.size()];
  return output.into ? graph_.inputs[*output.into].steps : output.steps;
}

int Program::position_of(std::string_view name, bool is_output) const {
  const auto& positions = is_output ? output_positions_ : input_positions_;
  if (const auto found = positions.find(name); found != positions.end()) return found->second;
  std::vector<std::string_view> names;
  for (const Argument& argument : is_output ? outputs() : inputs()) names.push_back(argument.name);
  fail("the program has no {0} named '{1}'; its {0}s are [{2}]", is_output ? "output" : "input", name,
       fmt::join(names, ", "));
}

std::vector<int64_t> Program::sizes_from(const SizeValues& named) const {
  const Bindings bound = bind_sizes(graph_, named);
  std::vector<int64_t> sizes;
  sizes.reserve(dims_.size());
  for (const Expr& dim : dims_) sizes.push_back(bound.at(dim));
  return sizes;
}

SizeValues Program::named_sizes(std::span<const int64_t> sizes) const {
  SizeValues named;
  for (size_t i = 0; i < dims_.size(); ++i) named.emplace(graph_.dims[i].name, sizes[i]);
  return named;
}

Bindings Program::bindings(std::span<const int64_t> sizes) const {
  Bindings bound;
  for (size_t i = 0; i < dims_.size(); ++i) bound.emplace(dims_[i], sizes[i]);
  return bound;
}

void Program::check_sizes(std::span<const int64_t> sizes) const {
  try {
    if (size_conditions_.all_hold(sizes)) return;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): an overflow, which is named below
  }
  const Bindings bound = bind_sizes(graph_, named_sizes(sizes));
  for (ir::TensorId id = 0; id < graph_.size(); ++id) {
    try {
      evaluate(bytes_fit(graph_[id]), bound);
    } catch (const Error&) {
      fail("{}", ir::located(graph_[id].origin, "the size of " + graph_.label(id) + " overflows 64 bits"));
    }
  }
  fail("the sizes overflow 64 bits");
}

std::shared_ptr<const Distribution> Program::distribution(std::span<const int64_t> sizes,
                                                          PeerUse peer_use) const {
  check_sizes(sizes);
  const std::scoped_lock distributing(distributing_);
  for (const auto& known : distributions_) {
    if (known->peer_use == peer_use && known->guards.all_hold(sizes)) return known;
  }
  const SimplificationCache simplifications;
  Guards guards(bindings(sizes));
  SharedOptions options = options_;
  if (peer_use == PeerUse::GivenUp) options.peer_blocks = 0;
  ir::Graph distributed = distribute(graph_, options, guards);
  auto added = std::make_shared<const Distribution>(
      Distribution{std::move(distributed), ExpressionTable(dims_, {}, guards.conditions()), peer_use});
  const std::scoped_lock lock(mutex_);
  return distributions_.emplace_back(std::move(added));
}

int64_t Program::distribution_count() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(distributions_);
}

}  // namespace meshfuse::compile
