#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <variant>
#include <vector>

#include "layout/sharding.h"
#include "meshfuse/dtype.h"
#include "symbolic/expr.h"

// The primitive ops. Builders make promotion and broadcasting explicit, and spell composites out.
namespace meshfuse::ir {

// clang-format off
enum class PointwiseKind : std::uint8_t {
  Copy, Cast, Neg, Abs, Sign, Floor, Ceil, Round, Trunc, Exp, Exp2, Expm1, Log, Log2, Log1p, Sqrt, Rsqrt,
  Reciprocal, Sin, Cos, Tanh, Erf, Sigmoid, Relu, Silu, Gelu, IsNan, BitwiseNot, Bitcast,
  Add, Sub, Mul, Div, FloorDivide, Remainder, Fmod, Pow, Maximum, Minimum,
  Eq, Ne, Lt, Le, Gt, Ge, BitwiseAnd, BitwiseOr, BitwiseXor, LeftShift, RightShift,
  Where, Fma,
};
// clang-format on

/// A reduction is a state with init, combine and finish. The op yields the state; ordinary ops on
/// its fields finish it.
enum class ReduceKind : std::uint8_t {
  Sum,
  Max,        ///< keeps NaN
  Min,        ///< keeps NaN
  ArgMax,     ///< i64 fields: an opaque key, and the first row-major global position among the reduced dims
  Moments,    ///< fields: count, mean, and the sum of squared distances from the mean
  LogSumExp,  ///< fields: the maximum m, and the sum of exp(x - m), which is 0 where m is -inf
};

enum class CommunicationKind : std::uint8_t {
  AllGather,
  ReduceScatter,
  AllReduce,
  AllToAll,
  Broadcast,
  Exchange
};

/// `Graph::inputs[position]`.
struct Input {
  int position = 0;
  bool operator==(const Input&) const = default;
};

/// A number known when the program is built.
struct Constant {
  Number value;
  bool operator==(const Constant& other) const;  ///< by bits, so that NaN is itself and -0 is not 0
};

/// The run-time number `Graph::scalars[position]`.
struct ScalarParameter {
  int position = 0;
  bool operator==(const ScalarParameter&) const = default;
};

/// A size used as an i64 number.
struct SizeValue {
  Expr size;
  bool operator==(const SizeValue&) const = default;
};

/// Each operand is a number or has the result's shape. Apart from a Cast's operand and a Where's
/// condition, all have one compute type, which the op works in; the result is rounded once to its
/// dtype. Logical ops are the bitwise ones on bool. A Bitcast goes between a float and the integer of its
/// width.
struct Pointwise {
  PointwiseKind kind = PointwiseKind::Copy;
  bool approximate = false;  ///< part of an op or composite whose result is 16 bits or narrower
  bool operator==(const Pointwise&) const = default;
};

/// The i64 values 0, 1, 2, ... of a rank-1 result.
struct Iota {
  bool operator==(const Iota&) const = default;
};

/// Uniform f32 values from Philox. Operands: seed and stream, i64 of rank 0.
struct Random {
  bool operator==(const Random&) const = default;
};

/// Operand dim i becomes result dim `result_dims[i]` (ascending), stretched if its extent is the
/// constant 1. The result is repeated along all other dims. The operand may be a number.
struct Broadcast {
  std::vector<int> result_dims;
  bool operator==(const Broadcast&) const = default;
};

struct Reshape {
  bool operator==(const Reshape&) const = default;
};

/// Result dim i is operand dim `dims[i]`.
struct Permute {
  std::vector<int> dims;
  bool operator==(const Permute&) const = default;
};

/// Result index i reads `start + i * step`, always in range. The step is positive, or -1 for a flip of the
/// whole dim.
struct Slice {
  int dim = 0;
  Expr start;
  int64_t step = 1;
  bool operator==(const Slice&) const = default;
};

/// Operands of one dtype, end to end. A pad is a Concat with broadcast numbers.
struct Concat {
  int dim = 0;
  bool operator==(const Concat&) const = default;
};

/// Operands: x, and an i64 index of the result's shape, which is x's outside `dim`. Where `dim` of
/// x is sharded, a device yields -0 for the elements it lacks, so the result is partial.
struct Gather {
  int dim = 0;
  bool operator==(const Gather&) const = default;
};

/// Operands: x, an i64 index, and a source of the index's shape, which is x's outside `dim`. A device takes
/// the source elements it holds to the targets it holds.
struct Scatter {
  int dim = 0;
  /// To an f32, f64, i32 or i64 target. Otherwise it replaces the target, with any one of the elements that
  /// go there; each device then holds the source whole along `dim`.
  bool adds = true;
  /// If set, x may have any shape, and is indexed as if reshaped to the source's with this extent along
  /// `dim`. Only `scatter_through_reshapes` sets it.
  std::optional<Expr> reshaped_extent;
  bool operator==(const Scatter&) const = default;
};

/// Each device reduces what it holds. The operand is f32, f64, i32 or i64. The result has the kept
/// dims and then, for a state of several fields, a dim of `field_count(kind)` that is never sharded.
struct Reduce {
  ReduceKind kind = ReduceKind::Sum;
  std::vector<int> dims;       ///< ascending; may be empty
  bool merges_states = false;  ///< the operand holds states, with their dim of fields if there are several
  bool per_block = false;      ///< the result has one more, leading, dim: a state for each block of threads
  bool operator==(const Reduce&) const = default;
};

/// Takes a reduction's state apart. It has a result for each field, without the dim of fields.
struct Fields {
  ReduceKind kind = ReduceKind::Sum;
  bool operator==(const Fields&) const = default;
};

/// Running sums along `dim`, of f32, f64 or i64. After `expand_scans`, each device holds that dim whole, and
/// it is short enough for one block.
struct Scan {
  int dim = 0;
  bool reversed = false;   ///< from the last element to the first
  bool exclusive = false;  ///< without the element itself
  bool operator==(const Scan&) const = default;
};

/// The first elements along `dim` in sorted order, as many as the result has. NaN is the largest value, the
/// two zeros are equal, and equal elements keep their order. Results: the values, and their i64 positions.
/// `expand_sorts` replaces it.
struct Sort {
  int dim = 0;
  bool descending = false;
  bool operator==(const Sort&) const = default;
};

/// Each device sorts what it holds along `dim`, which is short enough for one block, into ascending order. A
/// key has one or two i64 words, the most significant first, with an operand and a result for each. Only
/// `expand_sorts` makes these.
struct SortKeys {
  int dim = 0;
  /// The length is a power of two, and some rotation of the keys first rises and then falls. The last round
  /// of a sorting network is enough for that.
  bool is_bitonic = false;
  bool operator==(const SortKeys&) const = default;
};

/// Each device's piece along `dim`, cut off or filled up to the length of its piece of the result. A second
/// operand is the number to fill with; without one, no piece grows. Only `expand_scans` and `expand_sorts`
/// make these.
struct ResizePiece {
  int dim = 0;
  bool operator==(const ResizePiece&) const = default;
};

/// Operands: a [batch..., M, K]; b [batch..., K, N] or [K, N]; optionally a bias [N]. All have one
/// dtype of f64, f32, f16 and bf16; the result has that or, from the last two, f32.
struct Matmul {
  bool operator==(const Matmul&) const = default;
};

/// Operands: a [M, K] and b [K, N], each of either fp8 dtype; then their f32 scales, both of rank 0, or [M]
/// and [N]. The result is f32, f16 or bf16. Only `fit_scaled_matmuls` makes one without scales.
struct ScaledMatmul {
  bool operator==(const ScaledMatmul&) const = default;
};

/// Operands: q [B, H, M, D], k [B, G, N, D] and v [B, G, N, E] of one floating dtype, where G divides H, and
/// an f64 number that scales the scores. Results: the output [B, H, M, E], and the logsumexp of each query's
/// scaled scores [B, H, M] in the compute type.
struct Attention {
  bool causal = false;  ///< query i sees keys 0 to i
  bool operator==(const Attention&) const = default;
};

/// Operands: those of an Attention, its results, and the gradient of its output. Results: the gradients of q,
/// k and v.
struct AttentionGradients {
  bool causal = false;
  bool operator==(const AttentionGradients&) const = default;
};

struct ExternalFunction;

/// A function of the caller's. See ir/external_function.h.
struct External {
  std::shared_ptr<const ExternalFunction> function;
  bool operator==(const External& other) const;
};

/// A step of its own, in which a library works on strided memory. `Tensor::as` sees through to the function.
/// Each function but the matmuls is a FactoredCall. Its struct and its operands settle the shapes of its
/// results.
struct LibraryCall {
  std::variant<Matmul, ScaledMatmul, Attention, AttentionGradients, External> function;
  bool operator==(const LibraryCall&) const = default;
};

/// The operand's value under the result's sharding. Once shardings are propagated it moves no data:
/// each device keeps part of what it has, and along a newly partial axis all but coordinate 0 get -0.
struct Reshard {
  bool operator==(const Reshard&) const = default;
};

/// Each device's piece of the operand, which lies as `from`, is its piece of the result, which lies as `to`.
/// One of the two is replicated: that tensor is *local*, and each device has a value of its own for it. The
/// other has only even chunks.
struct SamePiece {
  layout::Sharding from, to;
  bool operator==(const SamePiece&) const = default;
};

/// A reshard that moves data. Only sharding propagation makes these.
struct Communicate {
  /// What it shares with the tensor before it, which is then a Communicate too, and not one that it needs.
  enum class Joins : std::uint8_t {
    Nothing,
    Launch,  ///< one launch of the communication library
    Bucket,  ///< one all-reduce in such a launch: the two lie side by side at both ends
  };
  CommunicationKind kind = CommunicationKind::Exchange;
  Joins joins = Joins::Nothing;
  bool operator==(const Communicate&) const = default;
};

/// Copy engines move rows between the members of a group, one peer's at a time, beside matmuls that are cut
/// into the same parts. Only `chunk_matmuls` makes these.
struct Ring {
  enum class Kind : std::uint8_t {
    Gather,   ///< as an all-gather does
    Scatter,  ///< the result has one more, leading, dim: each member's addend, by position
  };
  Kind kind = Kind::Gather;
  int dim = 0;              ///< of the operand, and never its last: the one that the group divides
  int matmuls = 1;          ///< how many are cut: the first that read a gather, or the one before a scatter
  int64_t round_bytes = 0;  ///< the most that crosses at once
  bool operator==(const Ring&) const = default;
};

/// A reshard on one mesh that a kernel does itself, through the memory of its peers. Only `fuse_collectives`
/// makes these, and it gives each to a PeerKernel.
struct PeerReshard {
  /// How the pieces combine along the axes that stop being partial. They do so in the order of the ranks.
  std::optional<ReduceKind> combines;
  /// Its kernel goes over the operand, and stores the result to memory. Otherwise the kernel goes over the
  /// result, and can use it.
  bool is_outgoing = false;
  /// Of an all-reduce: each element goes to one rank, which hands the sum round in a second exchange.
  bool two_shots = false;
  int exchange = 0;  ///< the one of its kernel's in which it crosses, or the first of two
  bool operator==(const PeerReshard&) const = default;
};

using Op =
    std::variant<Input, Constant, ScalarParameter, SizeValue, Pointwise, Iota, Random, Broadcast, Reshape,
                 Permute, Slice, Concat, Gather, Scatter, Reduce, Fields, Scan, Sort, SortKeys, ResizePiece,
                 LibraryCall, Ring, Reshard, SamePiece, Communicate, PeerReshard>;

/// Names in snake case, as in program files and reports.
std::string_view name_of(PointwiseKind kind);
std::string_view name_of(ReduceKind kind);
std::string_view name_of(CommunicationKind kind);

/// How the pending sums of its operands pass through a pointwise op.
enum class Linear : std::uint8_t {
  No,
  Moves,       ///< its one operand, perhaps negated
  Converts,    ///< its one operand, between floats
  Selects,     ///< its last two operands
  InBoth,      ///< together, as a sum is
  InEither,    ///< in one at a time, as a product is
  InDividend,  ///< of floats
};

struct PointwiseInfo {
  std::string_view name;
  int operands;
  Linear linear;
};
const PointwiseInfo& info_of(PointwiseKind kind);

int field_count(ReduceKind kind);

}  // namespace meshfuse::ir
