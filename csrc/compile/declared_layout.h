#pragma once

#include "compile/program.h"
#include "meshfuse/piece.h"

// What a rank holds of a program's inputs and outputs, going by the declarations alone.
namespace meshfuse::compile {

std::vector<int64_t> evaluate_each(std::span<const Expr> expressions, const Bindings& sizes);

Piece piece_of(const ir::Tensor& tensor, const std::vector<layout::DomainStep>& steps, int rank,
               const Bindings& sizes);

struct DeclaredView {
  std::vector<int64_t> shape, strides;
  int64_t offset = 0;  ///< in elements from an aligned base
};

/// Nothing on a rank that holds none of the input.
std::optional<DeclaredView> declared_view(const ir::Graph& graph, int input, int rank, const Bindings& sizes);

/// Of a call whose inputs lie as declared, and whose outputs are left to the compiler.
Signature declared_signature(const Program& program, int rank, const SizeValues& sizes);

}  // namespace meshfuse::compile
