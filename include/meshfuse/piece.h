#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "meshfuse/device_tensor.h"
#include "meshfuse/reference.h"

namespace meshfuse {

namespace layout {
struct Allocation;
}

/// How a tensor lies on its mesh. Axes are positions in `axes`.
struct Placement {
  struct Cut {
    int axis = 0;
    std::int64_t cyclic_block = 0;  ///< 0 cuts into one chunk a device
  };
  std::vector<std::pair<std::string, std::int64_t>> axes;  ///< names and sizes
  std::vector<int> devices;            ///< ranks in row-major order; empty is whole on every rank
  std::vector<std::vector<Cut>> dims;  ///< for each dim, outermost cut first
  std::vector<int> partial;            ///< axes along which the pieces add up to the value
  std::string text;                    ///< as in program files
};

struct IndexRange {
  std::int64_t begin = 0, end = 0;
  bool operator==(const IndexRange&) const = default;
};

/// What one rank holds of an input or output.
struct Piece {
  DType dtype = DType::F32;
  std::vector<std::int64_t> global_shape;
  Placement placement;
  bool held = false;  ///< false on a rank outside the mesh, and what follows is then empty
  std::vector<std::int64_t> shape;
  std::vector<std::vector<IndexRange>> indices;  ///< by dim: the global indices held, ascending
  bool first_replica = false;                    ///< at coordinate 0 of each axis that repeats it
  bool first_addend = false;                     ///< at coordinate 0 of each partial axis
  /// The shape in which executors take and return it. It is `shape`, unless `set_allocation` has split or
  /// merged its dims.
  std::vector<std::int64_t> stored_shape;
  std::shared_ptr<const layout::Allocation> allocation;  ///< opaque; null unless that is so
};

// Moving whole host tensors to and from ranks: for tools and tests, not for speed.

/// A partial tensor goes whole to its first addend, and as zeros to the others.
MESHFUSE_API HostTensor cut_piece(const HostTensor& whole, const Piece& piece);
/// The whole tensor from each rank's piece and its values, by rank. Partial pieces are summed.
MESHFUSE_API HostTensor join_pieces(std::span<const Piece> pieces, std::span<const HostTensor> values);
/// Rearranges values of the piece's `shape` into its `stored_shape`. Padding is zero.
MESHFUSE_API HostTensor to_allocation(HostTensor values, const Piece& piece);
/// The reverse.
MESHFUSE_API HostTensor from_allocation(HostTensor stored, const Piece& piece);

/// A copy on the device, with `strides` (empty is row-major) and `offset` elements past an aligned base.
MESHFUSE_API DeviceTensor upload(const Device& device, const HostTensor& tensor,
                                 std::vector<std::int64_t> strides = {}, std::int64_t offset = 0);
/// Follows the work on `stream`.
MESHFUSE_API HostTensor download(const Device& device, const DeviceTensor& tensor, Stream stream = nullptr);

}  // namespace meshfuse
