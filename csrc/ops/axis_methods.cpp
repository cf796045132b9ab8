// A tensor's methods: those that place it on a mesh and in memory, and those of a hand schedule.

#include <algorithm>

#include "ops/call.h"
#include "ops/limits.h"
#include "ops/primitives.h"

namespace meshfuse {
namespace {

using namespace ops;
using StepKind = layout::DomainStep::Kind;

/// Refuses positions that do not exist, and counts negative ones back.
void settle_positions(const Builder& b, int rank, std::span<const AxisCall> earlier,
                      layout::DomainStep& step) {
  int loops = rank;
  for (const AxisCall& call : earlier) {
    if (!call.sets_allocation) loops += call.step.splits() ? 1 : call.step.kind == StepKind::Merge ? -1 : 0;
  }
  if (step.kind == StepKind::Reorder) {
    step.order = wrap_permutation(b, "the order", std::move(step.order), loops);
  } else if (step.axis < -loops || step.axis >= loops) {
    b.refuse("axis {} is out of range for {} loops", step.axis, loops);
  }
  if (step.axis < 0) step.axis += loops;
  if (step.kind == StepKind::Merge && step.axis == loops - 1)
    b.refuse("axis {} is the last, and has no next one", step.axis);
  if (step.splits() && (step.factor < 1 || step.factor > kMaxElements))
    b.refuse("needs a factor from 1 to 2^56, and got {}", step.factor);
}

void check_device_axis(const Builder& b, TensorId id, const Builder::AxisCalls& earlier,
                       const MeshAxis& axis) {
  const auto& mesh = Access::mesh(axis);
  if (std::ranges::count(b.graph.meshes, mesh) == 0) b.refuse("the mesh belongs to another fusion");
  const layout::Sharding given = b[id].sharding.value_or(layout::Sharding{});
  if (!earlier.mesh && std::ranges::any_of(given.dims, [](const auto& cuts) { return !cuts.empty(); }))
    b.refuse("{} has a shard= already; give it that or device axes, not both", b.graph.label(id));
  if ((earlier.mesh || !given.partial.empty()) && given.mesh != mesh)
    b.refuse("axis {} belongs to another mesh; a tensor lies on only one", axis.name());
  const int position = Access::position(axis);
  if (std::ranges::count(earlier.calls, position, &AxisCall::mesh_axis) +
          std::ranges::count(given.partial, position) >
      0)
    b.refuse("mesh axis {} is used twice", axis.name());
}

/// A declaration's own layout would be overruled, or would no longer be that of what overwrites it.
void check_declarations(const Builder& b, TensorId id, bool sets_allocation) {
  const bool has_own_layout = sets_allocation && !b[id].allocation;
  const auto* input = b[id].as<ir::Input>();
  if (input != nullptr && has_own_layout) {
    const ir::InputDeclaration& declared = b.graph.inputs[input->position];
    if (!declared.order.empty() || !declared.strides.empty())
      b.refuse("input {} has an order or strides already", declared.name);
  }
  for (size_t i = 0; i < b.graph.outputs.size(); ++i) {
    const ir::OutputDeclaration& output = b.graph.outputs[i];
    if (input != nullptr && output.into == input->position)
      b.refuse("output {} overwrites this input; place the input before that", output.name);
    if (has_own_layout && b.output_values[i] == id && (output.into || !output.order.empty()))
      b.refuse("output {} has an order or an input to overwrite already", output.name);
  }
}

void adopt(Builder& b, TensorId id, AxisMeaning meaning, const std::shared_ptr<const layout::Mesh>& mesh) {
  ir::Tensor& tensor = b.graph[id];
  tensor.hand_schedule = std::move(meaning.hand_schedule);
  if (mesh) {
    tensor.sharding = {mesh, std::move(meaning.cuts),
                       tensor.sharding ? tensor.sharding->partial : std::vector<int>()};
    b.place(id, mesh);
  }
  if (!meaning.allocation) return;
  tensor.allocation = std::make_shared<const layout::Allocation>(std::move(*meaning.allocation));
  const auto declare = [&](auto& declaration) {
    declaration.order = tensor.allocation->order;
    declaration.steps = tensor.allocation->steps;
  };
  if (const auto* input = tensor.as<ir::Input>()) declare(b.graph.inputs[input->position]);
  for (size_t i = 0; i < b.graph.outputs.size(); ++i) {
    if (b.output_values[i] == id && !b.graph.outputs[i].into) declare(b.graph.outputs[i]);
  }
}

const Tensor& add_axis_call(Call call, const Tensor& x, AxisCall added, const MeshAxis* mesh_axis = nullptr) {
  Builder& b = call.builder();
  const TensorId id = call.tensor(x);
  Builder::AxisCalls told = b.axis_calls[id];
  if (told.calls.size() == kMaxScheduleSteps)
    b.refuse("the schedule is past the limit of {} steps", kMaxScheduleSteps);
  if (!added.sets_allocation) settle_positions(b, x.rank(), told.calls, added.step);
  if (mesh_axis != nullptr) {
    check_device_axis(b, id, told, *mesh_axis);
    added.mesh_axis = Access::position(*mesh_axis);
    told.mesh = Access::mesh(*mesh_axis);
  } else if (added.step.kind == StepKind::Parallelize && b[id].as<ir::Input>() != nullptr) {
    b.refuse("no kernel computes an input; schedule a result, or clone({})", b[id].name);
  }
  if (added.places()) check_declarations(b, id, added.sets_allocation);
  added.step.origin = b.origin;
  told.calls.push_back(std::move(added));
  adopt(b, id, interpret_axis_calls(b, Shape(b[id].shape), told.mesh.get(), told.calls), told.mesh);
  b.axis_calls[id] = std::move(told);
  call.record(Statement::Kind::Method, 0);
  return x;  // NOLINT(bugprone-return-const-ref-from-parameter): always *this
}

}  // namespace

const Tensor& Tensor::split(int axis, int64_t factor) const {
  return add_axis_call(Call("split", {*this, axis, factor}), *this, {{StepKind::Split, axis, factor}});
}

const Tensor& Tensor::outer_split(int axis, int64_t factor) const {
  return add_axis_call(Call("outer_split", {*this, axis, factor}), *this,
                       {{StepKind::OuterSplit, axis, factor}});
}

const Tensor& Tensor::merge(int axis) const {
  return add_axis_call(Call("merge", {*this, axis}), *this, {{StepKind::Merge, axis}});
}

const Tensor& Tensor::reorder(const std::vector<int>& order) const {
  return add_axis_call(Call("reorder", {*this, order}), *this, {{.kind = StepKind::Reorder, .order = order}});
}

const Tensor& Tensor::parallelize(int axis, ParallelType type) const {
  return add_axis_call(Call("parallelize", {*this, axis, type}), *this,
                       {{.kind = StepKind::Parallelize, .axis = axis, .parallel = type}});
}

const Tensor& Tensor::parallelize(int axis, const MeshAxis& mesh_axis) const {
  return add_axis_call(Call("parallelize", {*this, axis, Shard(mesh_axis)}), *this,
                       {{.kind = StepKind::Parallelize, .axis = axis}}, &mesh_axis);
}

const Tensor& Tensor::set_allocation() const {
  return add_axis_call(Call("set_allocation", {*this}), *this, {.sets_allocation = true});
}

}  // namespace meshfuse
