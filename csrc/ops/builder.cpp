#include "ops/builder.h"

#include "ir/op_info.h"
#include "ops/limits.h"

namespace meshfuse::ops {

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
                                           DType dtype, const Shape& shape) {
  std::vector<TensorId> results;
  do {
    results.push_back(add(op, operands, dtype, shape));
    graph[results.back()].result = static_cast<int>(results.size()) - 1;
  } while (std::ssize(results) < ir::info_of(graph[results.back()]).counts.results);
  return results;
}

TensorId Builder::add_number(ir::Op op, std::vector<TensorId> operands, DType dtype) {
  const TensorId id = add(std::move(op), std::move(operands), dtype, {});
  graph[id].is_number = true;
  return id;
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

}  // namespace meshfuse::ops
