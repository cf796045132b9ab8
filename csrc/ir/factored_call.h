#pragma once

#include <cstdint>
#include <optional>
#include <ranges>
#include <span>
#include <vector>

#include "ir/op_info.h"

namespace meshfuse::ir {

/// The extents of what one device holds of a tensor, and the index in the whole tensor at which each starts.
struct PieceSizes {
  std::vector<double> extents, starts;
};

/// All that planning knows of a library function other than a matmul. Its work is a product of *factors*, as
/// an einsum's is of letters, and each dim of each operand and result belongs to one, or to none:
///
///   "bi., ij -> bj, bi"     operands {0, 1, kWhole}, {1, 2};  results {0, 2}, {0, 1}
///
/// Propagation chooses the mesh axes that cut each factor, once for the whole call. Where a factor is cut,
/// an operand that lacks it is replicated, and a result that lacks it is a pending sum. So above, with `i`
/// cut by `tp`, the first result is partial along `tp`. The function then sees only its device's pieces.
struct FactoredCall {
  /// In place of a factor: every device needs, or makes, all of this dim.
  static constexpr int kWhole = -1;

  enum class Strides : std::uint8_t {
    Any,        ///< that are not negative
    DenseRows,  ///< positive, and 1 along the last dim
    RowMajor,
  };

  /// An operand or a result. An operand may be a number, which has no dims.
  struct Argument {
    std::vector<int> factors;  ///< by dim; no factor twice
    /// An operand that lies in another way is copied. A result, moreover, never has gaps.
    Strides strides = Strides::RowMajor;
    /// In bytes, of its address. With DenseRows it also holds for each row, whose length must be a multiple.
    int alignment = 1;
    /// A dim with one index for each group of equally many in its factor, as attention's key heads have. It
    /// takes only the cuts that fall between groups, and is otherwise treated as lacking the factor.
    std::optional<int> grouped_dim;
    /// Of a result: an operand of its rank, whose order in memory it takes unless its users want another.
    std::optional<int> lies_like;
  };

  std::vector<Argument> operands, results;
  /// The factors of which a device must get one range of indices, and no cyclic blocks. A factor with a
  /// grouped dim is among them.
  std::vector<int> in_one_range;

  /// For the model of time, given the pieces of the operands. Null counts as none.
  double (*flops)(const Tensor& call, std::span<const PieceSizes> operands) = nullptr;
  double share_of_matmul_speed = 1;

  int factor_count() const;
};

inline bool is_factored_call(const Tensor& tensor) {
  return tensor.as<LibraryCall>() != nullptr && tensor.as<Matmul>() == nullptr &&
         tensor.as<ScaledMatmul>() == nullptr;
}

/// The same for each of the call's results.
FactoredCall factored_call_of(const Graph& graph, const Tensor& tensor);

/// The results of a factored call or a sort stand together in a graph, in order. They live or die together,
/// and take one placement. They are called each other's *fellows*.
inline bool has_fellows(const Tensor& tensor) {
  return is_factored_call(tensor) || tensor.as<Sort>() != nullptr;
}
/// Any other tensor is its only fellow.
inline auto fellow_results(const Graph& graph, TensorId id) {
  const Tensor& tensor = graph[id];
  if (!has_fellows(tensor)) return std::views::iota(id, id + 1);
  return std::views::iota(id - tensor.result, id - tensor.result + info_of(tensor).counts.results);
}
/// Whether it has fellows and is not the first, which stands for the op.
inline bool is_later_result(const Tensor& tensor) { return tensor.result > 0 && has_fellows(tensor); }

/// The `OpInfo::links` of every factored call.
Links links_by_factors(const Graph& graph, const Tensor& tensor, int position);

}  // namespace meshfuse::ir
