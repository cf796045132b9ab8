#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "meshfuse/dtype.h"
#include "meshfuse/mesh.h"
#include "meshfuse/parallel_type.h"
#include "meshfuse/size.h"

namespace meshfuse {

/// A value of a fusion under construction. Copies refer to the same value.
class MESHFUSE_API Tensor {
 public:
  DType dtype() const;
  /// Global extents.
  std::vector<Size> shape() const;
  int rank() const;
  /// A number promotes as Python's do, and is computed on the host.
  bool is_number() const;
  /// The value of a number that is known already.
  std::optional<Number> constant() const;

  /// Plans, reports and dumps show the name. A tensor keeps the first that it is given.
  const Tensor& named(std::string name) const;

  // Axes are at first the tensor's dims; negative ones count back. The calls up to the last device axis or
  // `set_allocation` place the tensor. Any after those are a hand schedule: the kernel that computes this
  // tensor runs exactly the loops that they leave.

  /// The inner of the two new loops has extent `factor`.
  const Tensor& split(int axis, std::int64_t factor) const;
  /// The outer of the two new loops has extent `factor`.
  const Tensor& outer_split(int axis, std::int64_t factor) const;
  /// Merges `axis` with the next.
  const Tensor& merge(int axis) const;
  /// `order` lists the old positions in their new order.
  const Tensor& reorder(const std::vector<int>& order) const;
  /// `Vectorize` is a demand: where it is unsafe, planning refuses the program.
  const Tensor& parallelize(int axis, ParallelType type) const;
  /// Makes a device axis of the outer half of an `outer_split` by the mesh axis's size, the middle of two
  /// `split`s, or a whole dim of that size. Device axes alone then shard the tensor, and keep their
  /// positions.
  const Tensor& parallelize(int axis, const MeshAxis& mesh_axis) const;
  /// Stores the tensor by its present axes, outermost first. A split that leaves a remainder pads memory.
  /// With splits, an input's or output's piece crosses the API with one dim for each axis but the device
  /// axes.
  const Tensor& set_allocation() const;

 private:
  friend struct ops::Access;
  Tensor(std::shared_ptr<ops::Builder> builder, int id) : builder_(std::move(builder)), id_(id) {}
  std::shared_ptr<ops::Builder> builder_;
  int id_;
};

/// An argument that may be a tensor, a size or a plain number.
class Operand {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  Operand(Tensor tensor) : value_(std::move(tensor)) {}
  Operand(Size size) : value_(std::move(size)) {}
  Operand(Number number) : value_(number) {}
  template <std::integral T>
  Operand(T value) : value_(std::same_as<T, bool> ? Number(value != 0) : Number(std::int64_t(value))) {}
  template <std::floating_point T>
  Operand(T value) : value_(Number(static_cast<double>(value))) {}
  // NOLINTEND(google-explicit-constructor)

 private:
  friend struct ops::Access;
  std::variant<Number, Size, Tensor> value_;
};

}  // namespace meshfuse
