#include "ir/printer.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <ranges>
#include <utility>

#include "ir/op_info.h"
#include "layout/memory_order.h"

namespace meshfuse::ir {
namespace {

std::string reference_text(const Graph& graph, TensorId id) {
  const Tensor& tensor = graph[id];
  return fmt::format("T{}_{}{}{}", id, name_of(tensor.dtype), tensor.name.empty() ? "" : " ", tensor.name);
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

std::string how_text(const layout::Transform& transform, const Bindings& call) {
  switch (transform.kind) {
    using enum layout::Transform::Kind;
    case Split:
    case OuterSplit: return " by factor " + extent_text(transform.parameter, call);
    case Peel: return " after a head of " + extent_text(transform.parameter, call);
    case Merge: return "";
    case Device: break;
  }
  const layout::DeviceSplit& split = *transform.device;
  if (split.cyclic)
    return fmt::format(" by factors {} and {}", extent_text(split.block, call), split.devices);
  return split.devices > 1 ? fmt::format(" by factor {}", split.devices)
                           : " from " + extent_text(split.start, call);
}

std::string_view kind_text(const layout::Transform& transform) {
  static constexpr std::array kNames{"Split", "Outer split", "Merge", "Peel"};
  if (transform.kind != layout::Transform::Kind::Device)
    return kNames.at(static_cast<size_t>(transform.kind));
  return transform.device->cyclic ? "Cyclic split" : transform.device->devices > 1 ? "Outer split" : "Window";
}

/// A domain whose axes have their ids in the dump.
struct NumberedDomain {
  const layout::Domain& domain;
  std::vector<int> ids;
  layout::RootSet reduced;
  const Bindings& call;

  std::string axis_text(layout::AxisId id) const {
    static constexpr std::array kTypes{"S",           "blockIdx.x",  "blockIdx.y",
                                       "blockIdx.z",  "threadIdx.x", "threadIdx.y",
                                       "threadIdx.z", "UR",          "V"};
    const layout::Axis& axis = domain[id];
    const bool is_pending = axis.mesh_axis != nullptr && axis.roots == 0;
    const std::string type = axis.mesh_axis != nullptr ? "deviceIdx." + axis.mesh_axis->name
                                                       : kTypes.at(static_cast<size_t>(axis.parallel));
    return fmt::format("{}{}{}{{{}}}", is_pending || (axis.roots & reduced) != 0 ? 'r' : 'i', type, ids[id],
                       extent_text(axis.extent, call));
  }

  std::string list(std::span<const layout::AxisId> axes, std::string_view separator = ", ") const {
    std::vector<std::string> names;
    for (const layout::AxisId axis : axes) names.push_back(axis_text(axis));
    return fmt::format("{}", fmt::join(names, separator));
  }

  /// The transforms that lead to `leaves`, one a line.
  std::string transforms_to(std::span<const layout::AxisId> leaves) const {
    std::vector<layout::AxisId> needed(leaves.begin(), leaves.end());
    std::string text;
    for (const layout::Transform& transform : std::views::reverse(domain.transforms())) {
      if (std::ranges::find_first_of(needed, transform.outputs) == needed.end()) continue;
      needed.insert(needed.end(), transform.inputs.begin(), transform.inputs.end());
      text.insert(0,
                  fmt::format("    {}: {}{} -> {}\n", kind_text(transform), list(transform.inputs, " and "),
                              how_text(transform, call), list(transform.outputs)));
    }
    return text;
  }
};

std::vector<int> ids_from(int first, int count) {
  std::vector<int> ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

std::string contiguity_text(const layout::LocalLayout& layout) {
  const layout::Shape extents = layout.stored_extents();
  const std::vector<int> order = layout::explicit_order(layout.allocation.order, extents.size());
  std::string text;
  for (size_t i = 0; i < order.size(); ++i) {
    const Expr dense = i + 1 < order.size() ? layout.strides[order[i + 1]] * extents[order[i + 1]] : 1;
    text += layout.strides[order[i]] == dense ? " t" : " f";
  }
  return text;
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
    if (std::string attributes = info_of(tensor).attributes(graph, tensor); !attributes.empty())
      arguments.push_back(std::move(attributes));
    text += fmt::format("{} [{}] = {}({})", reference_text(graph, id), fmt::join(extents, ", "),
                        op_name(tensor), fmt::join(arguments, ", "));
    if (info_of(tensor).counts.results > 1) text += fmt::format("[{}]", tensor.result);
    if (tensor.sharding && tensor.sharding->mesh) text += "  shard=" + to_string(*tensor.sharding);
    text += tensor.origin.empty() ? "\n" : "  # " + tensor.origin + "\n";
  }
  for (const OutputDeclaration& output : graph.outputs)
    text += fmt::format("output {} = T{}\n", output.name, output.tensor);
  return text;
}

std::string DomainPrinter::tensor_text(TensorId id, const layout::Allocation& allocation) {
  const layout::LocalLayout layout = graph_[id].layout(allocation);
  const layout::TensorDomain axes(layout);
  const NumberedDomain numbered{axes.domain, ids_from(next_id_, axes.domain.size()), 0, call_};
  ids_[id] = numbered.ids;
  next_id_ += axes.domain.size();

  std::string header =
      reference_text(graph_, id) + (layout.sharding.mesh ? mesh_text(*layout.sharding.mesh) : "");
  if (!axes.pending.empty()) header += " partial along " + numbered.list(axes.pending);
  const std::vector<layout::AxisId> allocated = axes.allocation(allocation.order);
  return fmt::format("{}\n  logical domain: ({})\n  allocation domain: ({}){}\n  contiguity:{}\n{}", header,
                     numbered.list(ids_from(0, graph_[id].rank())), numbered.list(allocated),
                     allocation.tiled_by ? " in tiles of " + to_string(*allocation.tiled_by) : "",
                     contiguity_text(layout), numbered.transforms_to(allocated));
}

std::vector<std::string> DomainPrinter::loops_text(const LoopDomains& loops) {
  const int roots = loops.domain.root_count();
  // A kernel that writes out a factor has split the tensor's axes further.
  std::vector<int> ids = ids_.at(loops.tensor);
  while (std::ssize(ids) < loops.start.domain.size()) ids.push_back(next_id_++);
  const NumberedDomain of_tensor{loops.start.domain, std::move(ids), 0, call_};
  NumberedDomain numbered{loops.domain, ids_from(next_id_ - roots, loops.domain.size()), loops.reduced,
                          call_};
  for (int root = 0; root < roots; ++root) numbered.ids[root] = of_tensor.ids[loops.root_axes[root]];
  next_id_ += loops.domain.size() - roots;

  std::vector<layout::AxisId> devices = loops.start.devices;
  devices.insert(devices.end(), loops.start.pending.begin(), loops.start.pending.end());
  std::vector<std::string> texts;
  for (const std::vector<layout::AxisId>& nest : loops.nests) {
    texts.push_back(fmt::format("{}{}  loop domain: ({}{}{})\n", of_tensor.transforms_to(loops.root_axes),
                                numbered.transforms_to(nest), numbered.list(nest),
                                nest.empty() || devices.empty() ? "" : ", ", of_tensor.list(devices)));
  }
  return texts;
}

}  // namespace meshfuse::ir
