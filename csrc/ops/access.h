#pragma once

#include "meshfuse/fusion.h"
#include "ops/builder.h"

namespace meshfuse::ops {

struct SymbolicSize {
  std::shared_ptr<Builder> builder;
  Expr expr;
};

/// The way into and out of the public handles.
struct Access {
  static Builder& builder(const Fusion& fusion) {
    if (!fusion.builder_) fail("this Fusion has been moved from");
    return *fusion.builder_;
  }

  static Tensor tensor(Builder& builder, TensorId id) { return {builder.shared_from_this(), id}; }
  static Builder& builder(const Tensor& tensor) {
    if (!tensor.builder_) fail("this Tensor has been moved from");
    return *tensor.builder_;
  }
  static TensorId id(const Tensor& tensor) { return tensor.id_; }
  static const auto& value(const Operand& operand) { return operand.value_; }

  static Size size(Builder& builder, const Expr& expr) {
    Size size(expr.constant().value_or(0));
    if (!expr.constant())
      size.symbolic_ = std::make_shared<SymbolicSize>(SymbolicSize{builder.shared_from_this(), expr});
    return size;
  }
  static std::vector<Size> sizes(Builder& builder, const Shape& shape) {
    std::vector<Size> result;
    result.reserve(shape.size());
    for (const Expr& extent : shape) result.push_back(size(builder, extent));
    return result;
  }
  /// Null for a constant.
  static Builder* builder(const Size& size) {
    return size.symbolic_ ? size.symbolic_->builder.get() : nullptr;
  }
  static Expr expr(const Size& size) { return size.symbolic_ ? size.symbolic_->expr : Expr(size.constant_); }

  static Mesh mesh(std::shared_ptr<const layout::Mesh> mesh) { return Mesh(std::move(mesh)); }
  static const auto& mesh(const Mesh& mesh) { return mesh.mesh_; }
  static MeshAxis axis(std::shared_ptr<const layout::Mesh> mesh, int position) {
    return {std::move(mesh), position};
  }
  static const auto& mesh(const MeshAxis& axis) { return axis.mesh_; }
  static int position(const MeshAxis& axis) { return axis.position_; }
  static const MeshAxis& axis(const Partial& partial) { return partial.axis_; }
  static const auto& cuts(const Shard& shard) { return shard.cuts_; }
  static Shard cyclic_shard(const MeshAxis& axis, int64_t block) {
    Shard shard;
    shard.cuts_.push_back({axis, block});
    return shard;
  }
};

}  // namespace meshfuse::ops
