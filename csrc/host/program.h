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
};

/// Its kernel is given the address of each buffer, whatever the region's offset.
struct Launch {
  dataflow::KernelSegment segment;
  std::string why_apart;            ///< from the kernels before it
  codegen::GeneratedKernel kernel;  ///< once the passes that may change its memory have run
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

/// Runs the LibraryCall op that defines `tensor`. Its operands start at the step's reads, in order, and its
/// results at the writes.
struct LibraryCall {
  ir::TensorId tensor = 0;
  std::variant<MatrixProduct> function;
};

/// Runs the Communicate op that defines `tensor`, from the step's read to its write. Every rank of the world
/// has this step, in the same order; a rank outside the mesh of an end lacks that region.
struct Collective {
  ir::TensorId tensor = 0;
  layout::Allocation source, target;
};

struct Step {
  std::variant<Launch, LibraryCall, Collective> work;
  std::vector<Region> reads, writes;  ///< the only statement of its effects
  int stream = 0;                     ///< 0 is the caller's
  std::vector<StepId> after;          ///< the steps on other streams that it waits for

  template <typename T>
  const T* as() const {
    return std::get_if<T>(&work);
  }
};

struct Program {
  int rank = 0;
  ir::Graph
      graph;  ///< with the copies and states that the steps need; an output names the tensor that fills it
  dataflow::MemoryMap memory;
  std::vector<Step> steps;     ///< in the order of their launch
  std::string tensor_domains;  ///< for the `fusion_ir` dump, and filled only where asked for

  const std::vector<dataflow::PlanBuffer>& buffers() const { return memory.buffers(); }
  /// Whether the rank is in the tensor's mesh.
  bool holds(ir::TensorId id) const { return !graph[id].sharding || graph[id].sharding->includes(rank); }
  /// All of a tensor that has a buffer.
  Region region_of(ir::TensorId id) const;
  /// "kernel", or the name of the op.
  std::string_view kind_of(StepId step) const;
  /// Such as "step 3 (all_gather of y)".
  std::string label_of(StepId step) const;
  std::vector<std::pair<StepId, const codegen::GeneratedKernel*>> kernels() const;
};

}  // namespace meshfuse::host
