#pragma once

#include <array>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "codegen/kernel_body.h"
#include "layout/peer_group.h"
#include "lower/kernel_parameter.h"
#include "lower/memory_accesses.h"
#include "vectorize/access_width.h"

namespace meshfuse::codegen {

/// A verified kernel, and how to launch it.
struct GeneratedKernel {
  std::string name;      ///< for people, as in "step3_rows"
  std::string function;  ///< in `source`
  /// The portable prelude and the function. A device puts its own intrinsics in front. It holds no name of a
  /// tensor or step, so equal kernels have one text and compile once.
  std::string source;
  /// Those names, by the identifiers that stand in for them.
  std::unordered_map<std::string, std::string> readable_names;
  size_t function_start = 0;  ///< where in `source` the prelude ends
  bool synchronizes = false;  ///< has barriers or shuffles, so its threads cannot run one after another
  bool has_clusters = false;  ///< its text says which blocks run together, so it needs a grid of its own
  std::array<Expr, 3> grid;   ///< nothing is launched if one is 0
  std::array<int, 3> block{};
  int shared_bytes = 0;
  /// Those that it exchanges with, through its parameter of kind Peers. It then needs a launch of its own.
  std::optional<layout::PeerGroup> peers;
  Expr exchanges;  ///< with them, that each block passes
  std::vector<lower::KernelParameter> parameters;
  std::vector<vectorize::AccessWidth> accesses;  ///< of global memory, in the main body
  lower::MemoryAccesses memory_accesses;
  std::vector<ir::TensorId> computes;   ///< every tensor that it evaluates, stored or not
  std::string scheduler;                ///< such as "pointwise"
  std::vector<std::string> decisions;   ///< why each scheduler took or declined it, and its parameters
  std::string loop_domains, kernel_ir;  ///< filled only where asked for
  /// Null in a batch, which has a word of a table for each of its `parameters`, and leaves accesses and
  /// decisions to its parts.
  std::shared_ptr<const KernelBody> body;
  /// Set in a *twin*, which runs that kernel's body on other tensors. A twin has no text or memory accesses
  /// of its own, so it can only be a part of a batch.
  std::shared_ptr<const GeneratedKernel> original;

  bool takes_table() const { return body == nullptr; }
  int threads() const { return block[0] * block[1] * block[2]; }
  /// Whether its threads need a block to themselves.
  bool needs_whole_block() const { return body->has_barriers || shared_bytes > 0; }
  /// Makes `source` of the function's text and the part of the prelude that it needs.
  void set_source(const std::string& function_text);
  /// Names it after a step. An index out of range then reports `error_number`.
  void move_to_step(int step, int error_number);

  /// The function alone, with the program's names and its own: what dumps and `emit` show.
  std::string readable_function() const;
  /// The same after its prelude.
  std::string readable_source() const { return source.substr(0, function_start) + readable_function(); }
};

/// Its parameters, accesses and tensors are still those of the original.
GeneratedKernel twin_of(const std::shared_ptr<const GeneratedKernel>& original);

}  // namespace meshfuse::codegen
