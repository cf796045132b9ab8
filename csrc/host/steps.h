#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "dataflow/buffers.h"

// The steps other than kernels.
namespace meshfuse::host {

struct BufferPointer {
  dataflow::BufferId buffer = 0;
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
  layout::Allocation source_allocation, target_allocation;
};

}  // namespace meshfuse::host
