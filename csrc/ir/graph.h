#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ir/op.h"
#include "ir/peer_kernel.h"
#include "layout/local_layout.h"
#include "layout/peer_group.h"
#include "layout/sharding.h"

namespace meshfuse::ir {

/// A position in `Graph::tensors`.
using TensorId = int;

/// Where a tensor stands in a training step.
enum class Pass : std::uint8_t {
  Forward,     ///< or the program has no `grad`
  Saved,       ///< a forward tensor that is kept in memory for the backward pass
  Backward,    ///< `grad` made it, or it needs a tensor that `grad` made
  Recomputed,  ///< a second copy of a forward tensor, made for the backward pass
};

/// A value and the op that defines it. An op with several results stands once for each, so a pass can drop,
/// shard or inline one of them without knowing of the others. Only those of a library call stay together.
struct Tensor {
  Op op;
  std::vector<TensorId> operands;
  DType dtype = DType::F32;
  layout::Shape shape;  ///< the logical domain: global extents
  /// Given for inputs, reshards and tensors with device axes; propagation gives the rest.
  std::optional<layout::Sharding> sharding;
  /// A rank-0 value that the host computes: a constant, scalar or size, or a pointwise op on those.
  bool is_number = false;
  std::string name;    ///< the user's, or empty; any text
  std::string origin;  ///< "FILE:LINE:COLUMN" of the statement that made it, or empty
  std::vector<layout::DomainStep> hand_schedule;         ///< over the dims that a device holds
  int result = 0;                                        ///< which of the op's results it is
  std::shared_ptr<const layout::Allocation> allocation;  ///< the program's wish, should a kernel store it
  /// How many launches of collectives have ended before it is computed, whether or not it needs their
  /// results. The memory that they sent from is free from then on.
  int launches_ended = 0;
  std::optional<InPeerKernel> in_peer_kernel;
  Pass pass = Pass::Forward;

  int rank() const { return static_cast<int>(shape.size()); }
  bool is_in_backward_pass() const { return pass == Pass::Backward || pass == Pass::Recomputed; }
  bool is_member_of_peer_kernel() const {
    return in_peer_kernel && in_peer_kernel->role != InPeerKernel::Role::Inlined;
  }
  template <typename T>
  const T* as() const {
    if constexpr (std::is_constructible_v<decltype(LibraryCall::function), T>) {
      const auto* call = std::get_if<LibraryCall>(&op);
      return call != nullptr ? std::get_if<T>(&call->function) : nullptr;
    } else {
      return std::get_if<T>(&op);
    }
  }
  /// What a device holds of it, once it has a sharding.
  layout::LocalLayout layout(const layout::Allocation& in = {}) const;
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
  std::vector<int> order;                 ///< empty is row-major
  std::vector<Expr> strides;              ///< empty is dense in `order`
  Expr offset;                            ///< in elements from a 256-byte-aligned base
  std::vector<layout::DomainStep> steps;  ///< to its stored axes, where those are not its dims
};

/// A demanded sharding is a Reshard that defines `tensor`. Two outputs may name one tensor, or an input.
struct OutputDeclaration {
  std::string name;
  TensorId tensor = 0;
  std::vector<int> order;                    ///< empty leaves it to the compiler
  std::optional<int> into;                   ///< the position of the input that it overwrites
  std::shared_ptr<const layout::Mesh> mesh;  ///< set where only the mesh is demanded
  std::string origin;
  std::vector<layout::DomainStep> steps;  ///< to its stored axes, where those are not its dims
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
  /// Those whose memory some step reaches, each once. Every rank lists them all, in one order.
  std::vector<layout::PeerGroup> peer_groups;
  /// Those of them between which copy engines move data. Their arenas need `peer::kStagingBytes`.
  std::vector<layout::PeerGroup> staged_groups;
  std::vector<std::string> notes;  ///< for the plan's reader: where a pass has had to take a slower way

  TensorId add(Tensor tensor);
  /// A clone that lies on the mesh as the tensor does, and has its name.
  TensorId add_copy(TensorId id);
  const Tensor& operator[](TensorId id) const { return tensors[id]; }
  Tensor& operator[](TensorId id) { return tensors[id]; }
  TensorId size() const { return static_cast<TensorId>(tensors.size()); }
  bool communicates() const;
  /// Of the whole tensors that exchanges and other collectives yield.
  Expr communicated_bytes() const;
  /// The highest rank of any mesh, plus one.
  int world_size() const;
  /// The user's name, or "T12".
  std::string label(TensorId id) const;
  /// The same declarations with no tensors, for a pass to fill; it ends with `redirect`.
  Graph without_tensors() const;
  /// Leaves it so, for a pass that moves the tensors and need not copy them.
  std::vector<Tensor> take_tensors();
  /// Points inputs and outputs at `new_ids[old id]`.
  void redirect(std::span<const TensorId> new_ids);
  /// All three steps of such a pass. `add_anew` gets each tensor in turn, with its operands already
  /// renumbered. It adds that tensor or others to this graph, and returns the one that its users are to read.
  void rewrite(const std::function<TensorId(Tensor)>& add_anew);
};

/// "FILE:LINE:COLUMN: error: message", or the bare message where there is no origin.
std::string located(const std::string& origin, const std::string& message);

}  // namespace meshfuse::ir
