#include "ops/builder.h"

#include <algorithm>

#include "ops/limits.h"

namespace meshfuse::ops {
namespace {

/// Stops early once past `limit`.
int node_count(const Expr& e, int limit = kMaxSizeNodes) {
  int count = 1;
  if (e.constant()) return count;
  for (const Expr& operand : e.operands()) {
    if (count > limit) break;
    count += node_count(operand, limit - count);
  }
  return count;
}

bool is_plain_dim(const Expr& e) { return e.kind() == Expr::Kind::Symbol; }

}  // namespace

TensorId Builder::add(ir::Op op, std::vector<TensorId> operands, DType dtype, Shape shape) {
  if (graph.size() >= kMaxPrimitives) {
    refuse("the program is past the limit of {} primitive ops", kMaxPrimitives);
  }
  for (Expr& extent : shape) extent = canonical(extent);
  check_shape(shape);

  std::shared_ptr<const layout::Mesh> mesh;
  for (const TensorId operand : operands) {
    if (!mesh) mesh = named_meshes_[operand];
  }
  named_meshes_.push_back(std::move(mesh));
  return graph.add({.op = std::move(op),
                    .operands = std::move(operands),
                    .dtype = dtype,
                    .shape = std::move(shape),
                    .origin = origin});
}

std::vector<TensorId> Builder::add_results(const ir::Op& op, const std::vector<TensorId>& operands,
                                           const std::vector<std::pair<DType, Shape>>& results) {
  std::vector<TensorId> ids;
  for (const auto& [dtype, shape] : results) {
    ids.push_back(add(op, operands, dtype, shape));
    graph[ids.back()].result = static_cast<int>(ids.size()) - 1;
  }
  return ids;
}

TensorId Builder::add_number(ir::Op op, std::vector<TensorId> operands, DType dtype) {
  const TensorId id = add(std::move(op), std::move(operands), dtype, {});
  graph[id].is_number = true;
  return id;
}

void Builder::become_part(std::string name, ir::Graph cut_out) {
  part = Part{std::move(name), part ? part->whole : std::make_shared<const Builder>(*this)};
  graph = std::move(cut_out);
  statements.clear();
  axis_calls.clear();
  composites.clear();
  bypassed_views.clear();
  named_meshes_.assign(graph.size(), nullptr);
  output_values.clear();
  for (const ir::InputDeclaration& input : graph.inputs) input_names.insert(input.name);
  for (const ir::OutputDeclaration& output : graph.outputs) {
    output_names.insert(output.name);
    output_values.push_back(output.tensor);
  }
}

void Builder::define_derivative(CompositeDerivative derivative) {
  if (std::ranges::find_first_of(derivative.results, derivative.operands) != derivative.results.end()) return;
  const auto shared = std::make_shared<const CompositeDerivative>(std::move(derivative));
  for (const TensorId result : shared->results) composites[result] = shared;
}

void Builder::define_derivative(std::vector<TensorId> operands, std::vector<TensorId> results,
                                std::function<void(ir::Backward&)> rule) {
  define_derivative({std::move(operands), std::move(results),
                     [rule = std::move(rule)](ir::Backward& op, Builder& /*b*/) { rule(op); }});
}

void Builder::check_shape(const Shape& shape) {
  int64_t count = 1;
  for (const Expr& extent : shape) {
    check_complexity(extent);
    if (extent.range().min < 0 && !assume(le(0, extent), "an extent that is not negative")) {
      refuse("shape {} has a negative extent", describe(shape));
    }
    // Strides multiply the other extents even where one is 0.
    const int64_t factor = std::max<int64_t>(default_of(extent).value_or(1), 1);
    if (__builtin_mul_overflow(count, factor, &count) || count > kMaxElements) {
      refuse("shape {} overflows the limit of 2^56 elements", describe(shape));
    }
  }
}

void Builder::check_name(std::string_view name) const {
  if (name.empty() || name.size() > kMaxNameBytes) {
    refuse("a name has 1 to {} bytes, and this one has {}", kMaxNameBytes, name.size());
  }
}

std::shared_ptr<const layout::Mesh> Builder::mesh_of(TensorId id) const {
  if (named_meshes_[id]) return named_meshes_[id];
  return graph.meshes.empty() ? nullptr : graph.meshes.front();
}

std::string Builder::describe(const Expr& e) const {
  const auto value = default_of(e);
  return e.constant() || !value ? to_string(e) : fmt::format("{}={}", to_string(e), *value);
}

std::string Builder::describe(const Shape& shape) const {
  std::string text;
  for (const Expr& extent : shape) text += (text.empty() ? "" : ", ") + describe(extent);
  return "[" + text + "]";
}

void check_complexity(const Expr& e) {
  if (node_count(e) > kMaxSizeNodes)
    fail("a size is past the limit of {} terms and operations", kMaxSizeNodes);
}

Expr Builder::add_dim(std::string name, std::optional<int64_t> default_value) {
  Expr symbol = Expr::parameter(name);
  if (default_value) defaults_.emplace(symbol, *default_value);
  graph.dims.push_back({std::move(name), symbol, default_value});
  return symbol;
}

std::optional<int64_t> Builder::default_of(const Expr& e) const {
  if (e.constant()) return e.constant();
  const bool known = defaults_.size() == graph.dims.size() ||
                     std::ranges::all_of(symbols_of(e), [&](const Expr& s) { return defaults_.contains(s); });
  return known ? std::optional(evaluate(e, defaults_)) : std::nullopt;
}

bool Builder::assume(const Expr& condition, std::string_view need) {
  const Expr simplified = canonical(condition);
  if (default_of(simplified) == 0) return false;
  if (!simplified.constant() && assumed_.insert(simplified).second) {
    const std::string message = fmt::format("{} needs {} ({})", op_name, need, to_string(simplified));
    graph.requirements.push_back({simplified, ir::located(origin, message)});
  }
  return true;
}

bool Builder::unify(const Expr& a, const Expr& b) {
  Expr kept = canonical(a);
  Expr dropped = canonical(b);
  if (kept == dropped) return true;
  if (!assume(eq(kept, dropped), fmt::format("{} and {} to be equal", to_string(kept), to_string(dropped)))) {
    return false;
  }
  if (dropped.constant() || (!kept.constant() && node_count(dropped) < node_count(kept))) {
    std::swap(kept, dropped);
  }
  respell(dropped, kept);
  return true;
}

bool Builder::unify_shapes(TensorId x, TensorId y) {
  bool fits = graph[x].rank() == graph[y].rank();
  for (int dim = 0; fits && dim < graph[x].rank(); ++dim)
    fits = unify(graph[x].shape[dim], graph[y].shape[dim]);
  return fits;
}

void Builder::respell(const Expr& from, const Expr& to) {
  const Substitution step{{from, to}};
  const bool solves_dim = is_plain_dim(from);
  const auto rewrite = [&](Expr& e) {
    if (e == from) {
      e = to;
    } else if (solves_dim && !e.constant()) {
      e = substitute(e, step);
    }
  };
  for (auto& [unused, spelling] : solved_dims_) rewrite(spelling);
  for (auto& [unused, spelling] : respelled_extents_) rewrite(spelling);
  (solves_dim ? solved_dims_ : respelled_extents_).insert_or_assign(from, to);

  // Solving a dim can turn an extent into one that was respelled earlier, hence `canonical`.
  for (ir::Tensor& tensor : graph.tensors) {
    for (Expr& extent : tensor.shape) extent = canonical(extent);
    if (auto* slice = std::get_if<ir::Slice>(&tensor.op)) slice->start = canonical(slice->start);
    if (auto* value = std::get_if<ir::SizeValue>(&tensor.op)) value->size = canonical(value->size);
  }
}

Expr Builder::canonical(const Expr& e) const {
  if (e.constant()) return e;
  Expr solved = solved_dims_.empty() ? e : substitute(e, solved_dims_);
  // An entry's value may have become the key of another, but no chain is longer than the map.
  for (size_t hops = 0; hops < respelled_extents_.size(); ++hops) {
    const auto found = respelled_extents_.find(solved);
    if (found == respelled_extents_.end()) break;
    solved = found->second;
  }
  return solved;
}

}  // namespace meshfuse::ops
