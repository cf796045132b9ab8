#pragma once

#include "layout/local_layout.h"
#include "symbolic/guards.h"

namespace meshfuse::sharding {

/// Counts elements for the choice between shardings. Symbolic dims take nominal values, so that one
/// choice serves many sizes.
class Traffic {
 public:
  Traffic(Guards& guards, Bindings nominal_sizes) : guards_(&guards), nominal_(std::move(nominal_sizes)) {}

  Guards& guards() const { return *guards_; }
  double elements(const layout::Shape& shape) const;
  double largest_piece(const layout::Shape& shape, const layout::Sharding& sharding) const;
  /// The most elements that a device of `to` lacks. Large meshes are sampled.
  double most_lacking(const layout::Shape& shape, const layout::Sharding& from,
                      const layout::Sharding& to) const;
  /// Whether every device of `to` has its piece under `from`. This is no estimate: it holds for all
  /// sizes that the guards admit.
  bool moves_nothing(const layout::Shape& shape, const layout::Sharding& from,
                     const layout::Sharding& to) const;

 private:
  layout::Shape nominal(const layout::Shape& shape) const;

  Guards* guards_;
  Bindings nominal_;
};

}  // namespace meshfuse::sharding
