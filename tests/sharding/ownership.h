#pragma once

#include <cstdint>
#include <memory>
#include <random>
#include <vector>

#include "ir/graph.h"

// Who holds what, by dealing out lists of indices as the manual describes. It shares no code with
// the library's closed forms.
namespace meshfuse::sharding_tests {

using Index = std::vector<int64_t>;

std::shared_ptr<const layout::Mesh> make_mesh(const std::vector<int64_t>& sizes,
                                              std::vector<int> devices = {});
Index extents_of(const ir::Tensor& tensor, const Bindings& sizes);
/// The indices of one dim that `rank` holds; none if it is outside the mesh.
Index held_indices(const ir::Tensor& tensor, size_t dim, int rank, const Bindings& sizes);
/// The coordinates of each element that `rank` holds, row-major.
std::vector<Index> held_elements(const ir::Tensor& tensor, int rank, const Bindings& sizes);

class Dice {
 public:
  explicit Dice(unsigned seed) : engine_(seed) {}
  /// In [0, count).
  int below(int64_t count) { return static_cast<int>(engine_() % count); }
  std::vector<int> permutation(int count);
  /// Of up to three axes and twelve devices, sometimes permuted, sometimes leaving ranks out.
  std::shared_ptr<const layout::Mesh> mesh();
  layout::Sharding sharding(const std::shared_ptr<const layout::Mesh>& mesh, size_t rank,
                            bool may_be_partial);

 private:
  std::mt19937 engine_;
};

}  // namespace meshfuse::sharding_tests
