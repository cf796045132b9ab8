#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ir/graph.h"

// The memory that a rank's steps work on: the caller's, and workspace.
namespace meshfuse::dataflow {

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

/// A position in `MemoryMap::buffers`.
using BufferId = int;

/// Memory that steps read and write. An output written `into` an input is a buffer of its own, at
/// the input's address.
struct PlanBuffer {
  enum class Role : std::uint8_t { Input, Output, Workspace };
  Role role = Role::Workspace;
  int position = 0;  ///< among the inputs or outputs
  ir::TensorId tensor = 0;
  std::string name;
  int first_use = 0, last_use = -1;  ///< steps, between which workspace must be kept
  /// A buffer that dies in the kernel that first writes this one. The kernel is right if the two start at one
  /// address.
  std::optional<BufferId> may_replace;
};

}  // namespace meshfuse::dataflow
