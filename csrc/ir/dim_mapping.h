#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ir/graph.h"

namespace meshfuse::ir {

/// How some dims of one operand become dims of the result. Sharding propagation and indexing (and
/// through it the projection of extents) know ops only by these.
struct DimLink {
  enum class Kind : std::uint8_t {
    Same,       ///< one dim to one dim, index for index
    Regrouped,  ///< several dims to several, with the same row-major position
    Resized,    ///< one to one: the operand's index is the result's * step + offset, where that is in range
    Fixed,      ///< an operand dim that is always read at `offset`, as one of extent 1 is
    Indexed,    ///< through the values of an index tensor
    Rowwise,    ///< one to one, where an element may come from any index, as in a scan
    Reduced,    ///< an operand dim that is combined away, or a matmul's K
    Fields,     ///< the dim that holds the fields of a reduction's state
  };
  Kind kind = Kind::Same;
  std::vector<int> operand_dims;
  std::vector<int> result_dims;
  Expr offset;
  int64_t step = 1;
};

using Links = std::vector<DimLink>;

DimLink same(int operand_dim, int result_dim);
Links identity(int rank);
Links identity_but(int rank, int dim, DimLink::Kind kind, const Expr& offset = 0, int64_t step = 1);
/// Cuts both shapes wherever their leading products agree: [b, s, 512] to [b, s, 8, 64] gives
/// b to b, s to s, and 512 to (8, 64).
Links reshape_links(const layout::Shape& from, const layout::Shape& to);

/// Every dim of operand number `position` is in exactly one link. The operand does not vary along
/// result dims that are in none.
std::vector<DimLink> dim_links(const Graph& graph, TensorId result, int position);

/// The element of operand number `position` that the result's element `at` comes from. Dims that are reduced
/// or indexed are left at 0.
std::vector<Expr> operand_coordinates(const Graph& graph, TensorId id, int position,
                                      std::span<const Expr> at);

std::vector<Expr> entries_at(std::span<const Expr> all, std::span<const int> positions);
/// The dims below `rank` that are not in `dims`, ascending.
std::vector<int> other_dims(int rank, std::span<const int> dims = {});

}  // namespace meshfuse::ir
