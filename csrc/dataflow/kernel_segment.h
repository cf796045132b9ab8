#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "layout/domain.h"

namespace meshfuse::dataflow {

/// The space that a kernel iterates over, as alternating runs of kept and reduced elements,
/// outermost first. A *row* is one choice of the kept indices; its elements are the *columns*.
/// A sum of [8, 4, 8, 10] over dims 0 and 3 has runs of 8 reduced, 32 kept and 10 reduced: 32 rows of 80
/// columns. A pointwise kernel has one kept run.
struct Frame {
  struct Run {
    Expr extent;
    bool reduced = false;
    bool operator==(const Run&) const = default;
  };
  std::vector<Run> runs;

  void append(const Expr& extent, bool reduced);
  Expr elements() const;
  Expr rows() const;
  Expr columns() const;
  /// The row of the element at a row-major position.
  Expr row_of(const Expr& position) const;
  /// Rows run along memory.
  bool reduces_innermost() const { return runs.empty() || runs.back().reduced; }
  /// With kept and reduced exchanged.
  Frame crossed() const;
  /// If `other` reduces across these rows, the number of batches of rows that it keeps apart. Over [8, 100,
  /// 64] in rows of 64, a sum along dim 1 has 8 batches, and one along dims 0 and 1 has one.
  std::optional<Expr> batches_crossed_by(const Frame& other) const;
  /// If the rows of `other` are runs of these rows, how many of them make one of these.
  std::optional<Expr> subrows_in(const Frame& other) const;
  layout::Shape extents() const;
  /// The axes, by position, that make up the reduced runs. No axis may lie in two runs.
  layout::RootSet reduced_among(const layout::Shape& axes) const;
  bool operator==(const Frame&) const = default;
};

/// Whether it does so for all sizes.
bool divides(const Expr& part, const Expr& whole);

/// The fewest axes of which both shapes are merges: [8, 6] and [2, 24] give [2, 4, 6]. Nothing if there are
/// none, as for [4, 6] and [3, 8].
std::optional<layout::Shape> common_axes(layout::Shape a, layout::Shape b);

/// How far apart the threads are whose states a reduction combines. No block waits for one outside its
/// cluster, so at Grid scope it stores a state for each of them, and a later kernel merges those. At Mesh
/// scope, a block exchanges states with one block of each peer.
enum class Scope : std::uint8_t { Lane, Warp, Block, Cluster, Grid, Mesh };

/// A materialized tensor's place in a kernel.
struct Member {
  enum class Role : std::uint8_t {
    Elements,        ///< one element for each element of the frame
    Rows,            ///< one element for each row
    RowReduction,    ///< reduces each row
    CrossReduction,  ///< reduces across rows, so always at Grid scope
    Merge,           ///< reduces a few states for each row, anew in each block that has a part of the row
    Scatter,         ///< the adds or stores of a Scatter, one for each element of the frame
    Delivery,        ///< only of a store: what an outgoing PeerReshard brings from the same tile of a peer
  };
  ir::TensorId tensor = 0;
  Role role = Role::Elements;
  /// The dims that it iterates over, outermost first. Row-major positions in this order are the frame's.
  std::vector<int> order;
  /// Its own rows, where those are not the kernel's: the columns that a cross reduction sums, or the
  /// *subrows* that a row reduction, or a tensor of Rows, divides each of the kernel's rows into.
  std::optional<Frame> frame;
  /// One of its dims counts as longer than it is, and the member sits out the rest. The best 8 of each sorted
  /// row of 128 thus stay in the threads that hold them.
  struct Padding {
    int dim = 0;
    Expr extent;
    bool operator==(const Padding&) const = default;
  };
  std::optional<Padding> padding;

  bool operator==(const Member&) const = default;
  bool reduces() const {
    return role == Role::RowReduction || role == Role::CrossReduction || role == Role::Merge;
  }
};

/// A factor of a root that gets no loop. The kernel's values are written out once for each of its `ways`, and
/// each such *copy* has constants where the others have a variable. A root of 256 with 2 ways and an `inner`
/// of 64 becomes one of 128, whose element `i` stands for `i / 64 * 128 + i % 64` and for 64 more than that.
struct WrittenOut {
  int root = 0;
  int64_t ways = 1;
  Expr inner;  ///< the product of the root's factors inside this one
  bool operator==(const WrittenOut&) const = default;
};

/// The part of a root that a kernel goes over, where other kernels go over the rest.
struct Window {
  int root = 0;
  Expr start, extent;
  bool operator==(const Window&) const = default;
};

struct KernelSegment {
  Frame frame;
  std::vector<Member> members;  ///< producers first
  std::vector<WrittenOut> written_out;
  std::vector<Window> windows;  ///< at most one for each root, and of no root that is written out
  /// Its reductions run in tiles, so its members may transpose, and may each have rows of any shape.
  bool reduces_in_tiles = false;
  std::shared_ptr<const ir::PeerKernel> peers;  ///< if it talks to any. All its members then go row-major.
  /// Some of its Elements are scans or sorts of the frame's rows. It then has no other frame, and no tiles.
  bool orders_rows = false;
  /// Tensors behind a `cat` that it must not load, since they may be computed later or never stored. The
  /// first 3 columns of `cat([a, b], 1)` need no `b` if `a` has 3. Fusion sees that, but the kernel's own
  /// indices may not: they can run on into padding, or be quotients of a merged index.
  std::vector<ir::TensorId> never_loaded;

  bool operator==(const KernelSegment&) const = default;
  const Frame& frame_of(const Member& member) const { return member.frame ? *member.frame : frame; }
  /// Null if the tensor is no member.
  const Member* member_for(ir::TensorId id) const;
  /// Whether it has Merge members. It then has no other reductions.
  bool merges() const;
  /// Those that its cross reductions keep apart.
  Expr batches() const;
  /// The one frame of all members that go by subrows, or of all cross reductions. A kernel has never both. In
  /// tiles, it is the first of any number.
  const Frame* second_frame() const;
};

/// The tensor whose elements a member goes over.
ir::TensorId iterated_tensor(const ir::Graph& graph, ir::TensorId id, bool scatters);

/// The local dims that a member iterates over: a reduction's are its operand's (less any dim of
/// fields), as are an outgoing PeerReshard's, and a scatter's are its source's.
std::vector<layout::LocalDim> iterated_dims(const ir::Graph& graph, ir::TensorId id, bool scatters);

/// Of those dims, in their own order.
Frame row_major_frame(const ir::Graph& graph, ir::TensorId id);
/// The frame's element, or row, at which the member computes its element `at`.
Expr position_in(const ir::Graph& graph, const Member& member, const std::vector<Expr>& at);

/// The dims of a member's tensor, outermost first, less any for blocks or fields.
std::vector<int> result_order(const ir::Graph& graph, const Member& member);

}  // namespace meshfuse::dataflow
