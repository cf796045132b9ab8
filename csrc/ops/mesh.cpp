#include <algorithm>
#include <numeric>

#include "ops/call.h"
#include "ops/limits.h"

namespace meshfuse {
namespace {

using namespace ops;

void check_devices(const Builder& b, std::vector<int> devices, int64_t count) {
  if (std::ssize(devices) != count)
    b.refuse("the axes hold {} devices, but {} are listed", count, devices.size());
  std::ranges::sort(devices);
  if (devices.front() < 0 || devices.back() >= kMaxDevices) {
    b.refuse("rank {} is outside 0 to {}", devices.front() < 0 ? devices.front() : devices.back(),
             kMaxDevices - 1);
  }
  if (const auto twice = std::ranges::adjacent_find(devices); twice != devices.end()) {
    b.refuse("rank {} is listed twice", *twice);
  }
}

}  // namespace

Mesh Fusion::mesh(const std::vector<std::pair<std::string, int64_t>>& axes, std::vector<int> devices,
                  std::string name) {
  Builder& b = Access::builder(*this);
  Call call("mesh", {}, &b);
  if (axes.size() > kMaxMeshAxes) b.refuse("{} axes are past the limit of {}", axes.size(), kMaxMeshAxes);
  if (b.graph.meshes.size() == kMaxMeshes) b.refuse("the program is past the limit of {} meshes", kMaxMeshes);
  if (!name.empty()) b.check_name(name);
  const auto mesh = std::make_shared<layout::Mesh>();
  mesh->name = std::move(name);
  int64_t count = 1;
  for (const auto& [axis, size] : axes) {
    b.check_name(axis);
    if (std::ranges::count(mesh->axes, axis, &layout::MeshAxis::name) > 0)
      b.refuse("axis {} is named twice", axis);
    if (size < 1) b.refuse("axis {} needs a size of at least 1, and has {}", axis, size);
    if (size > kMaxDevices / count) b.refuse("the axes are past the limit of {} devices", kMaxDevices);
    count *= size;
    mesh->add_axis(axis, size);
  }
  if (devices.empty()) {
    devices.resize(count);
    std::iota(devices.begin(), devices.end(), 0);
  } else {
    check_devices(b, devices, count);
  }
  mesh->devices = std::move(devices);

  // What was declared before any mesh belongs to the first.
  if (b.graph.meshes.empty()) {
    for (ir::Tensor& tensor : b.graph.tensors) {
      if (tensor.sharding) tensor.sharding->mesh = mesh;
    }
  }
  call.record(Statement::Kind::Mesh, static_cast<int>(b.graph.meshes.size()));
  b.graph.meshes.push_back(mesh);
  return Access::mesh(mesh);
}

const std::string& MeshAxis::name() const { return mesh_->axes[position_].name; }
int64_t MeshAxis::size() const { return mesh_->axes[position_].size; }

MeshAxis Mesh::operator[](std::string_view axis_name) const {
  std::string known;
  for (const MeshAxis& axis : axes()) {
    if (axis.name() == axis_name) return axis;
    known += (known.empty() ? "" : ", ") + axis.name();
  }
  fail("the mesh has no axis {}; its axes are [{}]", axis_name, known);
}

std::vector<MeshAxis> Mesh::axes() const {
  std::vector<MeshAxis> result;
  result.reserve(mesh_->axes.size());
  for (int position = 0; position < std::ssize(mesh_->axes); ++position)
    result.push_back(Access::axis(mesh_, position));
  return result;
}

const std::vector<int>& Mesh::devices() const { return mesh_->devices; }

Shard::Shard(const std::vector<Shard>& nested) {
  for (const Shard& inner : nested) cuts_.insert(cuts_.end(), inner.cuts_.begin(), inner.cuts_.end());
}

Shard cyclic(const MeshAxis& axis, int64_t block) {
  if (block < 1 || block > kMaxElements / axis.size()) {
    fail("cyclic: needs a block from 1 to {}, and got {}", kMaxElements / axis.size(), block);
  }
  return Access::cyclic_shard(axis, block);
}

}  // namespace meshfuse
