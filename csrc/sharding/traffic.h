#pragma once

#include "ir/local_layout.h"
#include "symbolic/guards.h"

namespace meshfuse {

/// Counts elements for the choice between shardings. Symbolic dims take nominal values, so that one
/// choice serves many sizes.
class Traffic {
 public:
  Traffic(Guards& guards, Bindings nominal_sizes) : guards_(&guards), nominal_(std::move(nominal_sizes)) {}

  Guards& guards() const { return *guards_; }
  double elements(const ir::Shape& shape) const;
  double largest_piece(const ir::Shape& shape, const ir::Sharding& sharding) const;
  /// The most elements that a device of `to` lacks. Large meshes are sampled.
  double most_lacking(const ir::Shape& shape, const ir::Sharding& from, const ir::Sharding& to) const;
  /// Whether every device of `to` has its piece under `from`. This is no estimate: it holds for all
  /// sizes that the guards admit.
  bool moves_nothing(const ir::Shape& shape, const ir::Sharding& from, const ir::Sharding& to) const;

 private:
  ir::Shape nominal(const ir::Shape& shape) const;

  Guards* guards_;
  Bindings nominal_;
};

}  // namespace meshfuse
