#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "meshfuse/export.h"

namespace meshfuse {

namespace layout {
struct Mesh;
}
namespace ops {
struct Access;
}

class MESHFUSE_API MeshAxis {
 public:
  const std::string& name() const;
  std::int64_t size() const;

 private:
  friend struct ops::Access;
  MeshAxis(std::shared_ptr<const layout::Mesh> mesh, int position)
      : mesh_(std::move(mesh)), position_(position) {}
  std::shared_ptr<const layout::Mesh> mesh_;
  int position_;
};

/// Ranks arranged along named axes. `Fusion::mesh` makes one.
class MESHFUSE_API Mesh {
 public:
  MeshAxis operator[](std::string_view axis_name) const;
  std::vector<MeshAxis> axes() const;
  /// In row-major order.
  const std::vector<int>& devices() const;

 private:
  friend struct ops::Access;
  explicit Mesh(std::shared_ptr<const layout::Mesh> mesh) : mesh_(std::move(mesh)) {}
  std::shared_ptr<const layout::Mesh> mesh_;
};

/// How one dim of a tensor is cut over mesh axes.
class MESHFUSE_API Shard {
 public:
  /// Not cut.
  Shard() = default;
  /// An axis of size k cuts n elements into chunks of ceil(n / k); late chunks may be short or empty.
  Shard(const MeshAxis& axis) : cuts_{{axis, 0}} {}  // NOLINT(google-explicit-constructor)
  /// Each entry cuts again inside the pieces of the one before.
  Shard(std::initializer_list<Shard> nested) : Shard(std::vector<Shard>(nested)) {}
  explicit Shard(const std::vector<Shard>& nested);

 private:
  friend struct ops::Access;
  struct Cut {
    MeshAxis axis;
    std::int64_t cyclic_block;
  };
  std::vector<Cut> cuts_;
};

inline const Shard replicated;

/// Element i goes to coordinate (i / block) % axis.size().
MESHFUSE_API Shard cyclic(const MeshAxis& axis, std::int64_t block);

/// A mesh axis along which devices hold pieces that are still to be combined.
class Partial {
 public:
  /// The value is the sum of the pieces.
  Partial(MeshAxis axis) : axis_(std::move(axis)) {}  // NOLINT(google-explicit-constructor)

 private:
  friend struct ops::Access;
  MeshAxis axis_;
};

}  // namespace meshfuse
