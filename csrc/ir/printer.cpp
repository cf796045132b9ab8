#include "ir/printer.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "layout/memory_order.h"
#include "support/overloaded.h"

namespace meshfuse::ir {
namespace {

std::string reference_text(const Graph& graph, TensorId id) {
  const Tensor& tensor = graph[id];
  return fmt::format("T{}_{}{}{}", id, name_of(tensor.dtype), tensor.name.empty() ? "" : " ", tensor.name);
}

std::string attributes_text(const Graph& graph, const Op& op) {
  return std::visit(
      Overloaded{
          [](const Constant& c) {
            return std::visit([](auto value) { return fmt::format("{}", value); }, c.value);
          },
          [&](const ScalarParameter& scalar) { return graph.scalars[scalar.position].name; },
          [](const SizeValue& size) { return to_string(size.size); },
          [](const Pointwise& pointwise) { return std::string(pointwise.approximate ? "approximate" : ""); },
          [](const Broadcast& broadcast) {
            return fmt::format("to=[{}]", fmt::join(broadcast.result_dims, ", "));
          },
          [](const Permute& permute) { return fmt::format("dims=[{}]", fmt::join(permute.dims, ", ")); },
          [](const Slice& slice) {
            return fmt::format("dim={}, start={}, step={}", slice.dim, to_string(slice.start), slice.step);
          },
          [](const Reduce& reduce) {
            return fmt::format("dims=[{}]{}{}", fmt::join(reduce.dims, ", "),
                               reduce.merges_states ? ", merging states" : "",
                               reduce.per_block ? ", per block" : "");
          },
          [](const auto& other) {
            if constexpr (requires { other.dim; }) return fmt::format("dim={}", other.dim);
            return std::string();
          },
      },
      op);
}

std::string mesh_text(const layout::Mesh& mesh) {
  std::vector<std::string> axes;
  axes.reserve(mesh.axes.size());
  for (const layout::MeshAxis& axis : mesh.axes) axes.push_back(fmt::format("{}={}", axis.name, axis.size));
  return fmt::format(" (DeviceMesh{{{}}})", fmt::join(axes, ", "));
}

std::string extent_text(const Expr& extent, const Bindings& call) {
  return to_string(extent.kind() == Expr::Kind::Symbol || !extent.is_uniform() ? extent
                                                                               : evaluate(extent, call));
}

std::string axis_text(const layout::Domain& domain, layout::AxisId id, layout::RootSet reduced,
                      const Bindings& call) {
  static constexpr std::array kTypes{"S",           "blockIdx.x",  "blockIdx.y", "blockIdx.z", "threadIdx.x",
                                     "threadIdx.y", "threadIdx.z", "UR",         "V"};
  const layout::Axis& axis = domain[id];
  return fmt::format("{}{}{}{{{}}}", (axis.roots & reduced) != 0 ? 'r' : 'i',
                     kTypes.at(static_cast<size_t>(axis.parallel)), id, extent_text(axis.extent, call));
}

}  // namespace

std::string math_text(const Graph& graph) {
  std::string text;
  for (TensorId id = 0; id < graph.size(); ++id) {
    const Tensor& tensor = graph[id];
    std::vector<std::string> extents(tensor.shape.size());
    std::ranges::transform(tensor.shape, extents.begin(),
                           [](const Expr& extent) { return to_string(extent); });
    std::vector<std::string> arguments(tensor.operands.size());
    std::ranges::transform(tensor.operands, arguments.begin(),
                           [](TensorId operand) { return fmt::format("T{}", operand); });
    if (std::string attributes = attributes_text(graph, tensor.op); !attributes.empty())
      arguments.push_back(std::move(attributes));
    text += fmt::format("{} [{}] = {}({})", reference_text(graph, id), fmt::join(extents, ", "),
                        name_of(tensor.op), fmt::join(arguments, ", "));
    text += tensor.sharding && tensor.sharding->mesh ? "  shard=" + to_string(*tensor.sharding) + "\n" : "\n";
  }
  for (const OutputDeclaration& output : graph.outputs)
    text += fmt::format("output {} = T{}\n", output.name, output.tensor);
  return text;
}

std::string tensor_text(const Graph& graph, TensorId id, const layout::Allocation& allocation,
                        const Bindings& call) {
  const Tensor& tensor = graph[id];
  const layout::Sharding sharding =
      tensor.sharding.value_or(layout::Sharding::replicated(nullptr, tensor.shape.size()));
  int next_axis = 0;
  const auto axis = [&](std::string_view type, const Expr& extent) {
    return fmt::format("i{}{}{{{}}}", type, next_axis++, extent_text(extent, call));
  };
  std::vector<std::string> logical(tensor.shape.size());
  std::ranges::transform(tensor.shape, logical.begin(),
                         [&](const Expr& extent) { return axis("S", extent); });

  const std::vector<int> order = layout::explicit_order(allocation.order, tensor.shape.size());
  std::vector<std::string> allocated;
  std::string splits;
  for (const int d : order) {
    std::string rest = logical[d];
    const std::span<const layout::Cut> cuts = sharding.dims[d];
    for (size_t c = 0; c < cuts.size(); ++c) {
      const layout::MeshAxis& mesh_axis = sharding.mesh->axes[cuts[c].axis];
      allocated.push_back(axis("deviceIdx." + mesh_axis.name, mesh_axis.size));
      const std::string held =
          axis("S", layout::LocalDim(tensor.shape[d], sharding.mesh.get(), cuts.first(c + 1), {}).extent());
      splits += cuts[c].cyclic_block == 0
                    ? fmt::format("    Outer split: {} by factor {}", rest, mesh_axis.size)
                    : fmt::format("    Cyclic split: {} by factors {} and {}", rest,
                                  to_string(cuts[c].cyclic_block), mesh_axis.size);
      splits += fmt::format(" -> {}, {}\n", allocated.back(), held);
      rest = held;
    }
    allocated.push_back(rest);
  }

  const layout::LocalLayout layout = tensor.layout(allocation);
  std::string contiguity;
  for (size_t i = 0; i < order.size(); ++i) {
    const Expr dense =
        i + 1 < order.size() ? layout.strides[order[i + 1]] * layout.dims[order[i + 1]].extent() : 1;
    contiguity += layout.strides[order[i]] == dense ? " t" : " f";
  }
  return fmt::format("{}{}\n  logical domain: ({})\n  allocation domain: ({}){}\n  contiguity:{}\n{}",
                     reference_text(graph, id), sharding.mesh ? mesh_text(*sharding.mesh) : "",
                     fmt::join(logical, ", "), fmt::join(allocated, ", "),
                     allocation.tiled_by ? " in tiles of " + to_string(*allocation.tiled_by) : "", contiguity,
                     splits);
}

std::string loop_domain_text(const layout::Domain& domain, std::span<const layout::AxisId> loops,
                             layout::RootSet reduced, const Bindings& call) {
  const auto list = [&](std::span<const layout::AxisId> axes, std::string_view separator) {
    std::vector<std::string> names;
    for (const layout::AxisId axis : axes) names.push_back(axis_text(domain, axis, reduced, call));
    return fmt::format("{}", fmt::join(names, separator));
  };
  std::vector<layout::AxisId> needed(loops.begin(), loops.end());
  std::string text;
  for (size_t t = domain.transforms().size(); t-- > 0;) {
    const layout::Transform& transform = domain.transforms()[t];
    if (std::ranges::find_first_of(needed, transform.outputs) == needed.end()) continue;
    needed.insert(needed.end(), transform.inputs.begin(), transform.inputs.end());
    static constexpr std::array kNames{"Split", "Outer split", "Merge", "Peel"};
    const std::string how =
        transform.kind == layout::Transform::Kind::Merge
            ? ""
            : (transform.kind == layout::Transform::Kind::Peel ? " after a head of " : " by factor ") +
                  extent_text(transform.parameter, call);
    text.insert(0, fmt::format("    {}: {}{} -> {}\n", kNames.at(static_cast<size_t>(transform.kind)),
                               list(transform.inputs, " and "), how, list(transform.outputs, ", ")));
  }
  return fmt::format("{}  loop domain: ({})\n", text, list(loops, ", "));
}

}  // namespace meshfuse::ir
