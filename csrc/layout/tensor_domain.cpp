#include "layout/tensor_domain.h"

#include "layout/cuts.h"
#include "layout/memory_order.h"

namespace meshfuse::layout {

TensorDomain::TensorDomain(const LocalLayout& layout) {
  for (const Expr& extent : layout.global_shape) local.push_back(domain.add_root(extent));
  for (size_t d = 0; d < local.size(); ++d) {
    std::vector<const MeshAxis*> mesh_axes;
    for (const Cut& cut : effective_cuts(layout.sharding, d))
      mesh_axes.push_back(&layout.sharding.mesh->axes[cut.axis]);
    const std::span<const DeviceSplit> splits = layout.dims[d].splits();
    for (size_t i = 0; i < splits.size(); ++i) {
      const size_t axes_in_split = has_window(layout.sharding.dims[d]) ? mesh_axes.size() : 1;
      local[d] =
          domain.split_over_devices(local[d], splits[i], std::span(mesh_axes).subspan(i, axes_in_split));
    }
  }
  for (AxisId axis = 0; axis < domain.size(); ++axis) {
    if (domain[axis].mesh_axis != nullptr) devices.push_back(axis);
  }
  for (const int axis : layout.sharding.partial)
    pending.push_back(domain.add_device_axis(layout.sharding.mesh->axes[axis]));

  stored = local;
  for (const DomainStep& step : layout.allocation.steps) {
    const auto split = [&](AxisId axis) {
      return step.kind == DomainStep::Kind::Split ? domain.split(axis, step.factor)
                                                  : domain.outer_split(axis, step.factor);
    };
    apply_step(step, stored, split, [&](AxisId outer, AxisId inner) { return domain.merge(outer, inner); });
  }
}

std::vector<AxisId> TensorDomain::allocation(std::span<const int> order) const {
  std::vector<AxisId> axes = pending;
  RootSet reached = 0;
  for (const int position : explicit_order(order, stored.size())) {
    const RootSet first_reached = domain[stored[position]].roots & ~reached;
    reached |= first_reached;
    for (const AxisId device : devices) {
      if ((domain[device].roots & first_reached) != 0) axes.push_back(device);
    }
    axes.push_back(stored[position]);
  }
  return axes;
}

}  // namespace meshfuse::layout
