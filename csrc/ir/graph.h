#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ir/op.h"
#include "layout/local_layout.h"
#include "layout/sharding.h"
#include "meshfuse/parallel_type.h"

namespace meshfuse::ir {

/// A position in `Graph::tensors`.
using TensorId = int;

/// One call of a hand schedule. Axes are positions among the loops so far, and already in range.
struct ScheduleStep {
  enum class Kind : std::uint8_t { Split, OuterSplit, Merge, Reorder, Parallelize };
  Kind kind = Kind::Split;
  int axis = 0;
  int64_t factor = 0;
  std::vector<int> order;
  ParallelType parallel = ParallelType::Serial;
  std::string origin;
};

/// A value and the op that defines it.
struct Tensor {
  Op op;
  std::vector<TensorId> operands;
  DType dtype = DType::F32;
  layout::Shape shape;  ///< the logical domain: global extents
  /// Given for inputs and reshards; propagation gives the rest.
  std::optional<layout::Sharding> sharding;
  /// A rank-0 value that the host computes: a constant, scalar or size, or a pointwise op on those.
  bool is_number = false;
  std::string name;    ///< the user's, or empty; any text
  std::string origin;  ///< "FILE:LINE:COLUMN" of the statement that made it, or empty
  std::vector<ScheduleStep> hand_schedule;

  int rank() const { return static_cast<int>(shape.size()); }
  template <typename T>
  const T* as() const {
    return std::get_if<T>(&op);
  }
  /// What a device holds of it, once it has a sharding.
  layout::LocalLayout layout(const layout::Allocation& allocation = {}) const;
};

struct DimDeclaration {
  std::string name;
  Expr symbol;
  std::optional<int64_t> default_value;
};

struct ScalarDeclaration {
  std::string name;
  Number default_value;
};

/// The layout is what `plan` and the command assume; the executor takes whatever it is given.
struct InputDeclaration {
  std::string name;
  TensorId tensor = 0;
  std::vector<int> order;     ///< empty is row-major
  std::vector<Expr> strides;  ///< empty is dense in `order`
  Expr offset;                ///< in elements from a 256-byte-aligned base
};

/// A demanded sharding is a Reshard that defines `tensor`. Two outputs may name one tensor, or an input.
struct OutputDeclaration {
  std::string name;
  TensorId tensor = 0;
  std::vector<int> order;                    ///< empty leaves it to the compiler
  std::optional<int> into;                   ///< the position of the input that it overwrites
  std::shared_ptr<const layout::Mesh> mesh;  ///< set where only the mesh is demanded
  std::string origin;
};

/// A condition on sizes that the program needs, such as two extents being equal.
struct Requirement {
  Expr condition;
  std::string message;
};

/// A whole program. Operands come before their users.
struct Graph {
  std::vector<Tensor> tensors;
  std::vector<std::shared_ptr<const layout::Mesh>> meshes;
  std::vector<DimDeclaration> dims;
  std::vector<ScalarDeclaration> scalars;
  std::vector<InputDeclaration> inputs;
  std::vector<OutputDeclaration> outputs;
  std::vector<Requirement> requirements;

  TensorId add(Tensor tensor);
  const Tensor& operator[](TensorId id) const { return tensors[id]; }
  Tensor& operator[](TensorId id) { return tensors[id]; }
  TensorId size() const { return static_cast<TensorId>(tensors.size()); }
  /// The highest rank of any mesh, plus one.
  int world_size() const;
  /// The user's name, or "T12".
  std::string label(TensorId id) const;
  /// The same declarations with no tensors, for a pass to fill; it ends with `redirect`.
  Graph without_tensors() const;
  /// Points inputs and outputs at `new_ids[old id]`.
  void redirect(std::span<const TensorId> new_ids);
};

/// Whether a kernel can compute any one element of the tensor by itself.
bool can_be_inlined(const Tensor& tensor);

/// "FILE:LINE:COLUMN: error: message", or the bare message where there is no origin.
std::string located(const std::string& origin, const std::string& message);

}  // namespace meshfuse::ir
