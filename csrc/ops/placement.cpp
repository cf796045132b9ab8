// Inputs, outputs and reshards: the calls that say how a tensor lies on a mesh.

#include <algorithm>
#include <cmath>

#include "ir/dim_mapping.h"
#include "layout/cuts.h"
#include "meshfuse/ops.h"
#include "ops/call.h"
#include "ops/limits.h"
#include "ops/primitives.h"

namespace meshfuse {
namespace {

using namespace ops;

std::shared_ptr<const layout::Mesh> own_mesh(const Builder& b,
                                             const std::shared_ptr<const layout::Mesh>& mesh) {
  if (std::ranges::count(b.graph.meshes, mesh) == 0) b.refuse("the mesh belongs to another fusion");
  return mesh;
}

/// Its mesh is null where neither `mesh` nor an axis names one.
layout::Sharding requested_sharding(const Builder& b, int rank, const std::vector<Shard>& shard,
                                    const std::vector<Partial>& partial, const std::optional<Mesh>& mesh) {
  if (!shard.empty() && std::ssize(shard) != rank) {
    b.refuse("shard needs one entry for each of {} dims, and has {}", rank, shard.size());
  }
  layout::Sharding sharding =
      layout::Sharding::replicated(mesh ? own_mesh(b, Access::mesh(*mesh)) : nullptr, rank);
  std::vector<int> used;
  const auto use = [&](const MeshAxis& axis) {
    if (!sharding.mesh) sharding.mesh = own_mesh(b, Access::mesh(axis));
    if (sharding.mesh != Access::mesh(axis)) {
      b.refuse("axis {} belongs to another mesh; a tensor lies on only one", axis.name());
    }
    if (std::ranges::count(used, Access::position(axis)) > 0)
      b.refuse("mesh axis {} is used twice", axis.name());
    return used.emplace_back(Access::position(axis));
  };
  for (size_t dim = 0; dim < shard.size(); ++dim) {
    for (const auto& cut : Access::cuts(shard[dim]))
      sharding.dims[dim].emplace_back(use(cut.axis), cut.cyclic_block);
  }
  for (const Partial& pending : partial) sharding.partial.push_back(use(Access::axis(pending)));
  std::ranges::sort(sharding.partial);
  return sharding;
}

/// Without a mesh of its own, `sharding` takes the one that the tensor's sources have.
void set_sharding(Builder& b, TensorId id, layout::Sharding sharding) {
  if (!sharding.partial.empty() && b[id].dtype == DType::Bool)
    b.refuse("a bool tensor cannot be a partial sum");
  if (sharding.mesh) b.place(id, sharding.mesh);
  sharding.mesh = b.mesh_of(id);
  b.graph[id].sharding = std::move(sharding);
}

TensorId resharded(Builder& b, TensorId x, layout::Sharding sharding) {
  const TensorId id = b.add(ir::Reshard{}, {x}, b[x].dtype, b[x].shape);
  set_sharding(b, id, std::move(sharding));
  return id;
}

/// A cotangent goes back to the mesh that the value came from, so that each stage of a pipeline runs its own
/// backward pass. It lies there as the value did, if that is known, or else as it would on a mesh of one
/// shape.
void send_cotangent_back(Builder& b, TensorId x, TensorId moved) {
  const std::shared_ptr<const layout::Mesh> home = b.mesh_of(x), away = b.mesh_of(moved);
  if (home == away) return;
  layout::Sharding sharding = layout::Sharding::replicated(home, b[x].rank());
  if (b[x].sharding) {
    sharding.dims = b[x].layout().sharding.dims;
  } else if (std::ranges::equal(home->axes, away->axes, {}, &layout::MeshAxis::size,
                                &layout::MeshAxis::size)) {
    sharding.dims = b[moved].layout().sharding.dims;
  }
  b.define_derivative({{x}, {moved}, [sharding](ir::Backward& op, Builder& builder) {
                         op.give(0, op.at(resharded(builder, op.cotangent().id, sharding)));
                       }});
}

/// How the whole tensor lies that local ones are the pieces of.
layout::Sharding sharding_of_whole(const Builder& b, TensorId x, const std::vector<Shard>& shard,
                                   const std::vector<Partial>& partial) {
  layout::Sharding sharding = requested_sharding(b, b[x].rank(), shard, partial, std::nullopt);
  if (!sharding.mesh) b.refuse("needs a mesh axis");
  for (const layout::Cuts& cuts : sharding.dims) {
    if (!layout::gives_intervals(cuts)) b.refuse("takes chunks, and got {}", to_string(sharding));
  }
  return sharding;
}

TensorId with_same_piece(Builder& b, TensorId x, Shape shape, const ir::SamePiece& op) {
  const TensorId id = b.add(op, {x}, b[x].dtype, std::move(shape));
  set_sharding(b, id, op.to);
  return id;
}

std::vector<int> memory_order(const Builder& b, const std::vector<int>& order, int rank) {
  return order.empty() ? order : wrap_permutation(b, "order", order, rank);
}

void check_strides(const Builder& b, const Shape& extents, const Shape& strides) {
  double reach = 0;
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    const int64_t steps = std::max<int64_t>(b.default_of(extents[dim]).value_or(1), 1) - 1;
    reach +=
        std::fabs(static_cast<double>(b.default_of(strides[dim]).value_or(0))) * static_cast<double>(steps);
  }
  if (reach > static_cast<double>(kMaxElements))
    b.refuse("the span of strides {} overflows the limit of 2^56 elements", b.describe(strides));
}

/// The position of the input that `result` may overwrite.
int destination_of(Builder& b, TensorId result, TensorId target) {
  const auto* input = b[target].as<ir::Input>();
  if (!input) b.refuse("into must name an input");
  for (const ir::OutputDeclaration& other : b.graph.outputs) {
    if (other.into == input->position)
      b.refuse("output {} overwrites input {} already", other.name, b[target].name);
  }
  if (b[result].dtype != b[target].dtype || !b.unify_shapes(target, result)) {
    b.refuse("a result of {} {} cannot overwrite input {}, which is {} {}", name_of(b[result].dtype),
             b.describe(b[result].shape), b[target].name, name_of(b[target].dtype),
             b.describe(b[target].shape));
  }
  return input->position;
}

}  // namespace

Tensor Fusion::input(std::string name, DType dtype, const std::vector<Size>& shape,
                     const InputOptions& options) {
  Builder& b = Access::builder(*this);
  Call call("input",
            {dtype, shape, keyword("shard", options.shard), keyword("partial", options.partial),
             keyword("mesh", options.mesh), keyword("order", options.order),
             keyword("strides", options.strides), keyword("offset", options.offset)},
            &b);
  b.check_name(name);
  if (b.input_names.contains(name)) b.refuse("there is an input named {} already", name);
  const int rank = static_cast<int>(shape.size());
  if (!options.strides.empty() && !options.order.empty()) b.refuse("takes order or strides, not both");
  if (!options.strides.empty() && options.strides.size() != shape.size()) {
    b.refuse("strides needs one entry for each of {} dims, and has {}", rank, options.strides.size());
  }
  if (!b.assume(le(0, call.size(options.offset)), "an offset that is not negative")) {
    b.refuse("the offset {} is negative", options.offset.to_string());
  }
  const int position = static_cast<int>(b.graph.inputs.size());
  Shape extents = call.shape(shape);
  Shape strides = call.shape(options.strides);
  check_strides(b, extents, strides);
  std::vector<int> order = memory_order(b, options.order, rank);
  layout::Sharding sharding = requested_sharding(b, rank, options.shard, options.partial, options.mesh);
  const TensorId id = b.add(ir::Input{position}, {}, dtype, std::move(extents));
  set_sharding(b, id, std::move(sharding));
  b.graph[id].name = name;
  b.input_names.insert(name);
  b.graph.inputs.push_back(
      {std::move(name), id, std::move(order), std::move(strides), call.size(options.offset)});
  call.record(Statement::Kind::Input, position);
  return Access::tensor(b, id);
}

void Fusion::output(std::string name, const Tensor& tensor, const OutputOptions& options) {
  Builder& b = Access::builder(*this);
  Call call("output",
            {tensor, keyword("shard", options.shard), keyword("partial", options.partial),
             keyword("mesh", options.mesh), keyword("order", options.order), keyword("into", options.into)},
            &b);
  b.check_name(name);
  if (b.output_names.contains(name)) b.refuse("there is an output named {} already", name);
  const TensorId value = tensor.is_number() ? broadcast_to(b, Access::id(tensor), {}) : Access::id(tensor);
  ir::OutputDeclaration output{.name = name,
                               .tensor = value,
                               .order = memory_order(b, options.order, tensor.rank()),
                               .origin = b.origin};
  layout::Sharding sharding =
      requested_sharding(b, tensor.rank(), options.shard, options.partial, options.mesh);
  // At rank 0 there is only one sharding to demand.
  bool demanded = !options.shard.empty() || !options.partial.empty() || tensor.rank() == 0;

  if (const auto& allocation = b[value].allocation) {
    const ir::Tensor* target = options.into ? &b[Access::id(*options.into)] : nullptr;
    const bool is_that_of_target =
        target != nullptr && target->allocation && *target->allocation == *allocation;
    if (!options.order.empty() || (target != nullptr && !is_that_of_target))
      b.refuse(
          "{} has an allocation of its own, so it takes no order, and overwrites only an input stored alike",
          name);
    output.order = allocation->order;
    output.steps = allocation->steps;
  }
  if (options.into) {
    const TensorId target = Access::id(*options.into);
    const int position = destination_of(b, value, target);
    const ir::InputDeclaration& input = b.graph.inputs[position];
    if (!output.order.empty() &&
        (!input.steps.empty() ||
         output.order != (input.order.empty() ? ir::other_dims(tensor.rank()) : input.order))) {
      b.refuse("with into, the order is that of input {}", input.name);
    }
    const layout::Sharding held = b[target].sharding.value_or(sharding);
    const bool says_how = !options.shard.empty() || !options.partial.empty();
    if ((sharding.mesh && sharding.mesh != held.mesh) ||
        (says_how && (sharding.dims != held.dims || sharding.partial != held.partial))) {
      b.refuse("with into, the sharding is that of input {}: {}", input.name, to_string(held));
    }
    output.into = position;
    output.steps = input.steps;
    sharding = held;
    demanded = true;
  }

  if (demanded) {
    output.tensor = resharded(b, value, std::move(sharding));
  } else {
    // Demanding only the mesh marks a partial reshard as one whose sum is still to be finished.
    const auto& pinned = b[value].sharding;
    const bool is_pending = b[value].as<ir::Reshard>() && pinned && !pinned->partial.empty();
    output.mesh = is_pending && !sharding.mesh ? pinned->mesh : sharding.mesh;
  }
  for (const TensorId id : {value, output.tensor}) {
    if (b[id].name.empty()) b.graph[id].name = name;
  }
  call.record(Statement::Kind::Output, static_cast<int>(b.graph.outputs.size()));
  b.output_values.push_back(value);
  b.output_names.insert(std::move(name));
  b.graph.outputs.push_back(std::move(output));
}

Tensor reshard(const Tensor& x, const std::vector<Shard>& shard, const ReshardOptions& options) {
  Call call("reshard", {x, shard, keyword("mesh", options.mesh), keyword("partial", options.partial)});
  Builder& b = call.builder();
  const TensorId value = call.tensor(x);
  const TensorId result =
      resharded(b, value, requested_sharding(b, x.rank(), shard, options.partial, options.mesh));
  send_cotangent_back(b, value, result);
  return call.finish(result);
}

Tensor from_local(const Tensor& x, const std::vector<Shard>& shard, const std::vector<Partial>& partial) {
  Call call("from_local", {x, shard, keyword("partial", partial)});
  Builder& b = call.builder();
  const TensorId piece = call.tensor(x);
  const layout::Sharding whole = sharding_of_whole(b, piece, shard, partial);
  Shape shape = b[piece].shape;
  for (int d = 0; d < x.rank(); ++d)
    shape[d] = shape[d] * layout::part_count(whole.mesh.get(), whole.dims[d]);
  return call.finish(with_same_piece(b, piece, std::move(shape),
                                     {layout::Sharding::replicated(whole.mesh, x.rank()), whole}));
}

Tensor to_local(const Tensor& x, const std::vector<Shard>& shard) {
  Call call("to_local", {x, shard});
  Builder& b = call.builder();
  const TensorId value = call.tensor(x);
  const layout::Sharding whole = sharding_of_whole(b, value, shard, {});
  Shape shape = b[value].shape;
  for (int d = 0; d < x.rank(); ++d) {
    const int64_t parts = layout::part_count(whole.mesh.get(), whole.dims[d]);
    if (!b.assume(eq(shape[d] % parts, 0), "pieces of one shape"))
      b.refuse("{} devices do not divide dim {} of {}", parts, d, b.describe(b[value].shape));
    shape[d] = shape[d] / parts;
  }
  return call.finish(with_same_piece(b, value, std::move(shape),
                                     {whole, layout::Sharding::replicated(whole.mesh, x.rank())}));
}

}  // namespace meshfuse
