#pragma once

#include <string>
#include <variant>
#include <vector>

#include "codegen/generated_kernel.h"
#include "dataflow/kernel_segment.h"
#include "dataflow/memory_map.h"

// What one rank's host does in a call. Sizes are expressions over the program's dims, the mesh coordinates
// and the parameters of the call's ExternalViews.
namespace meshfuse::host {

/// A position in `Program::steps`. It is the same in the plan, a kernel's name, profiler ranges and errors.
using StepId = int;

/// The bytes of a buffer from the lowest that a step may touch to the highest.
struct Region {
  dataflow::BufferId buffer = 0;
  Expr offset, bytes;
  std::optional<int> part;  ///< set where a ring has cut the buffer up: different parts share no byte

  bool is_apart_from(const Region& other) const { return part && other.part && part != other.part; }
};

/// Its kernel is given the address of each buffer, whatever the region's offset.
struct Launch {
  dataflow::KernelSegment segment;
  std::string why_apart;            ///< from the kernels before it
  codegen::GeneratedKernel kernel;  ///< once the passes that may change its memory have run
  /// The tensor of which it fills a part. The steps that fill the other parts are its neighbours, and need no
  /// order.
  std::optional<ir::TensorId> part_of;
  /// The independent kernels that share it, if it is a batch. It then has no segment of its own.
  std::vector<Launch> batched;

  /// Those, or else itself.
  std::span<const Launch> parts() const { return batched.empty() ? std::span(this, 1) : std::span(batched); }
};

/// In elements. The row or the column stride is 1, and the other at least the extent that it steps over.
struct MatrixStrides {
  Expr row, column, batch;
};

/// result = a b + bias, for each of `batches`. With a bias, which is dense, the result is row-major. Any size
/// may be 0.
struct MatrixProduct {
  Expr batches, m, n, k;
  MatrixStrides a, b, result;

  /// All that a call has to evaluate.
  std::vector<Expr> sizes() const {
    return {batches, m,        n,       k,          a.row,         a.column,    a.batch,
            b.row,   b.column, b.batch, result.row, result.column, result.batch};
  }
};

/// The pieces that a factored call is given.
struct StridedCall {
  /// By dim. Strides are in elements, and `starts` is the index of its first element in the whole tensor.
  struct Piece {
    std::vector<Expr> extents, strides, starts, whole_extents;
  };
  std::vector<Piece> pieces;  ///< of the operands, and then of the results

  /// All that a call has to evaluate.
  std::vector<Expr> sizes() const;
};

/// Runs the LibraryCall op that has `tensor` as its first result. Those of its operands that are no numbers
/// start at the step's reads, in order, and its results at the writes.
struct LibraryCall {
  ir::TensorId tensor = 0;
  std::variant<MatrixProduct, StridedCall> function;
};

/// One launch of the communication library. Every rank of the world has these steps, in the same order and
/// with the same parts.
struct Collective {
  /// Runs the Communicate op that defines `tensor`.
  struct Part {
    ir::TensorId tensor = 0;
    layout::Allocation source, target;
    /// Positions among the step's reads and writes. A rank outside the mesh of an end lacks that region.
    std::optional<int> read, write;
    /// It is summed by the same call as the part before it, whose buffers its own follow in the workspace.
    bool continues_bucket = false;
  };
  std::vector<Part> parts;  ///< none reads what another writes

  bool is_in_bucket(size_t part) const {
    return parts[part].continues_bucket || (part + 1 < parts.size() && parts[part + 1].continues_bucket);
  }
};

/// One member's rows of the Ring op that defines `tensor`, moved by a copy engine to the step's write.
struct Copy {
  /// A rank *offers* the step's read by copying it to its own staging area, and takes what a peer has
  /// offered. A step without a read takes from the offers of an earlier one. All members of the group have
  /// these steps, in the same order, and agree on all but the positions.
  struct Crossing {
    layout::PeerGroup group;
    int own = 0, from = 0;  ///< the positions of this rank, and of the peer that it takes from
    Expr longest_bytes;     ///< that any member offers, which decides the number of rounds
    int64_t round_bytes = 0;
    int earlier_offers = 0;  ///< in its ring, before the one that it takes
    bool is_last = false;    ///< of its ring
  };
  ir::TensorId tensor = 0;
  std::optional<Crossing> crossing;  ///< nothing for the rank's own rows, which go straight from the read
};

inline constexpr int kCallersStream = 0, kCommunicationStream = 1;

struct Step {
  std::variant<Launch, LibraryCall, Collective, Copy> work;
  std::vector<Region> reads, writes;  ///< the only statement of its effects
  int stream = kCallersStream;
  std::vector<StepId> after;  ///< the steps on other streams that it waits for

  template <typename T>
  const T* as() const {
    return std::get_if<T>(&work);
  }
  /// Whether it only moves data, and so belongs on the communication stream.
  bool moves_data() const { return as<Collective>() != nullptr || as<Copy>() != nullptr; }
  /// The reads, then the writes.
  std::vector<Region> regions() const;
};

/// The other streams start where the caller's is when a call begins, and the caller's waits for them when it
/// ends.
struct Program {
  int rank = 0;
  /// With the copies and states that the steps need. An output names the tensor that fills it.
  ir::Graph graph;
  dataflow::MemoryMap memory;
  std::vector<Step> steps;     ///< in the order of their launch
  std::string tensor_domains;  ///< for the `fusion_ir` dump, and filled only where asked for

  const std::vector<dataflow::PlanBuffer>& buffers() const { return memory.buffers(); }
  /// Whether the rank is in the tensor's mesh.
  bool holds(ir::TensorId id) const { return !graph[id].sharding || graph[id].sharding->includes(rank); }
  /// All of a tensor that has a buffer.
  Region region_of(ir::TensorId id) const;
  /// What a step stores or sends on its way: a kernel's members, or the results of a library.
  std::vector<ir::TensorId> results_of(StepId step) const;
  /// The buffer of the input that an in-place output lies in; any other buffer stands for itself.
  dataflow::BufferId memory_of(dataflow::BufferId buffer) const;
  /// "kernel", "copy", "matmul", the name of the op, or "exchange" for collectives of several kinds.
  std::string_view kind_of(StepId step) const;
  /// Such as "step 3 (all_gather of y)".
  std::string label_of(StepId step) const;
  /// Those that are compiled and launched.
  std::vector<std::pair<StepId, const codegen::GeneratedKernel*>> kernels() const;
  /// What a part of a launch reports for an index out of range.
  int error_number(StepId step, size_t part) const { return step + static_cast<int>(part * steps.size()); }
};

}  // namespace meshfuse::host
