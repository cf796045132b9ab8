#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "lower/buffer.h"
#include "lower/kernel_parameter.h"

// What one thread runs: loops over scalar values, and moves between memory and arrays of registers.
namespace meshfuse::lower {

/// A position in `Kernel::value_types`. Each is defined once, by a Let.
using ValueRef = int;

struct Statement;
using Block = std::vector<Statement>;

struct Loop {
  Expr variable;
  Expr extent;
  bool unrolled = false;
  Block body;
  schedule::Prefetch prefetch;  ///< for `prefetch_loads` to carry out
};

struct If {
  Expr condition;
  Block body;
};

/// Brings registers into scope, as zeros.
struct Declare {
  BufferRef buffer;
};

/// The only vector access. Lane `member` is at `memory`'s base, which is a function of `member`, and
/// is wanted where `predicate` holds. It is one instruction, so that had better be the same for all.
/// A load from global memory whose `registers` lie in shared memory is an asynchronous copy.
struct Move {
  AccessPointer memory, registers;
  Expr member;  ///< a variable over the pointers' extent, or 0 if that is 1
  Expr predicate;
  Expr peer;  ///< of a store to a slab: the position of the rank whose slab it is

  /// The kernel computes only this of `e`; the verifier proves that the other lanes follow.
  Expr at_first_lane(const Expr& e) const { return member.constant() ? e : substitute(e, {{member, 0}}); }
  bool loads() const { return reads(memory.mask()); }
  int64_t width() const { return memory.extent().back().value(); }
};

struct Literal {
  Number value;
};
/// A number that the host computes.
struct NumberArgument {
  ir::TensorId tensor;
};
struct IndexValue {
  Expr value;
};
/// One element of registers or shared memory.
struct Read {
  AccessPointer from;
};
/// A function of the prelude.
struct Call {
  std::string function;
};

struct Let {
  ValueRef value;
  std::variant<ir::Pointwise, Literal, NumberArgument, IndexValue, Read, Call> operation;
  std::vector<ValueRef> operands;
};

struct Write {
  AccessPointer to;
  ValueRef value;
  std::optional<Expr> block;  ///< of the cluster, in whose shared memory `to` lies; else this one
};

/// A procedure of the prelude, on registers and values.
struct Invoke {
  std::string function;
  std::vector<AccessPointer> pointers;
  std::vector<ValueRef> values;
};

/// Gives `variable` a value in [0, limit); else `limit`, raising the error flag where `checked` holds.
struct BindIndex {
  Expr variable, limit, checked;
  ValueRef value;
};

struct AtomicAdd {
  AccessPointer to;
  ValueRef value;
  Expr predicate;
};

struct Barrier {
  enum class Kind : std::uint8_t {
    OfBlock,
    OfCluster,
    AnnounceStart,  ///< this and AwaitClusterStart are the halves of a barrier that orders no access
    AwaitClusterStart,
  };
  Kind kind = Kind::OfBlock;

  /// The intrinsic that does it.
  std::string_view function() const;
};

/// Signals the same block of every peer, and waits for each of them up to the group's deadline. What any of
/// their threads has stored to a slab before it, all threads may load after it, and until the next. It is
/// also a barrier of the block.
struct Exchange {};

/// Computes an index once, for the rest of the block.
struct NameIndex {
  Expr index;
};

struct Comment {
  std::string text;  ///< never a user's
};

struct Statement {
  std::variant<Loop, If, Declare, Move, Let, Write, Invoke, BindIndex, AtomicAdd, Barrier, Exchange,
               NameIndex, Comment>
      node;

  template <typename T>
  T* as() {
    return std::get_if<T>(&node);
  }
  template <typename T>
  const T* as() const {
    return std::get_if<T>(&node);
  }
  /// Null unless it is a Loop or an If.
  Block* body();
  const Block* body() const;
  /// Its own, not those of its body.
  std::vector<AccessPointer*> pointers();
  std::vector<const AccessPointer*> pointers() const;
  std::vector<ValueRef*> used_values();
  std::vector<Expr*> indices();
  /// Those as the kernel computes them: a vector's at its first lane.
  std::vector<Expr> computed_indices() const;
};

/// blockIdx.x, y, z, then threadIdx.x, y, z.
struct LaunchDimension {
  Expr extent = 1;
  Expr variable;
};

/// Its place in `Kernel::launch`.
inline size_t launch_position(ParallelType type) {
  return static_cast<size_t>(type) - static_cast<size_t>(ParallelType::BIDx);
}

/// What a kernel that exchanges has promised its peers.
struct Peers {
  layout::PeerGroup group;
  int64_t max_blocks = 1;
  std::vector<Expr> global_sizes;  ///< the only symbols that have one value on all ranks
  Expr exchanges;                  ///< that each block passes, over all of its turns
};

struct Kernel {
  std::vector<Buffer> buffers;
  std::vector<DType> value_types;
  Block body;
  std::array<LaunchDimension, 6> launch;
  std::array<int64_t, 3> cluster{1, 1, 1};  ///< in blocks
  int64_t shared_bytes = 0;
  std::optional<Peers> peers;
  DType index_type = DType::I64;
  /// What is left of sizes once they are bound, and the symbol that stands for each in `body`.
  std::vector<std::pair<Expr, Expr>> size_arguments;

  bool has_clusters() const { return cluster[0] * cluster[1] * cluster[2] > 1; }
  BufferRef add_buffer(Buffer buffer);
  ValueRef add_value(DType dtype);
  AccessPointer pointer(BufferRef buffer, std::vector<Expr> base, AccessMask mask, int64_t width = 1) const;
};

/// Every statement, parents first.
void walk(const Statement& root, const std::function<void(const Statement&)>& visit);
void walk(const Block& block, const std::function<void(const Statement&)>& visit);
void walk(Block& block, const std::function<void(Statement&)>& visit);

/// For the `kernel_ir` dump.
std::string to_string(const Kernel& kernel);

}  // namespace meshfuse::lower
