#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ir/graph.h"

// What segmentation is told about the caller's memory, and the steps other than kernels that it yields.
namespace meshfuse {

/// A tensor in the caller's memory, as parameters whose values the Guards know.
struct ExternalView {
  Expr address;               ///< of its first element, in bytes; only its value modulo 32 matters
  std::vector<Expr> strides;  ///< in elements
};

struct ExternalViews {
  std::vector<ExternalView> inputs;
  /// Nothing where the compiler picks the layout; that memory is then aligned to 256 bytes.
  std::vector<std::optional<ExternalView>> outputs;
};

/// A position in `Plan::buffers`.
using BufferId = int;

/// Memory that steps read and write. An output written `into` an input is a buffer of its own, at
/// the input's address.
struct PlanBuffer {
  enum class Role : std::uint8_t { Input, Output, Workspace };
  Role role = Role::Workspace;
  int position = 0;  ///< among the inputs or outputs
  ir::TensorId tensor = 0;
  std::string name;
  Expr bytes;  ///< of a workspace buffer, which must be aligned to 256 bytes
};

struct BufferPointer {
  BufferId buffer = 0;
  Expr byte_offset;
};

/// Strides are in elements. The row or the column stride is 1, and the other at least the extent
/// that it steps over.
struct MatrixView {
  BufferPointer start;
  Expr row_stride, column_stride, batch_stride;
};

/// result = a b + bias, for each of `batches`. With a bias the result is row-major. Any size may be 0.
struct MatmulStep {
  ir::TensorId tensor = 0;
  Expr batches, m, n, k;
  MatrixView a, b, result;
  std::optional<BufferPointer> bias;  ///< dense
};

/// Runs the Communicate op that defines `tensor`. Every rank of the world has this step, in the
/// same order; an end is missing on a rank outside that end's mesh.
struct CommunicationStep {
  ir::TensorId tensor = 0;
  std::optional<BufferPointer> source, target;
  ir::Allocation source_allocation, target_allocation;
};

}  // namespace meshfuse
