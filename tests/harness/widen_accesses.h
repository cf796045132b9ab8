#pragma once

#include <string_view>

#include "lower/kernel_ir.h"
#include "symbolic/linearize.h"

namespace meshfuse::harness {

/// Gives the accesses of a tensor that loop over lanes the width that a mistaken helper would have. Returns
/// whether there were any.
inline bool widen_accesses(lower::Kernel& kernel, std::string_view tensor, int64_t width) {
  bool found = false;
  lower::walk(kernel.body, [&](lower::Statement& statement) {
    auto* loop = statement.as<lower::Loop>();
    auto* move = loop != nullptr ? loop->body.back().as<lower::Move>() : nullptr;
    if (move == nullptr || kernel.buffers[move->memory.buffer()].name != tensor || move->width() >= width)
      return;
    const int64_t before = move->width(), joined = width / before;
    const Expr piece = Expr::variable("piece", loop->extent / joined),
               member = Expr::variable("member", width);
    Substitution wider{{loop->variable, piece * joined + member / before}};
    if (before > 1) wider.emplace(move->member, member % before);
    for (Expr* index : loop->body.back().indices()) *index = recombine(substitute(*index, wider));
    move->member = member;
    move->memory = kernel.pointer(move->memory.buffer(), move->memory.base(), move->memory.mask(), width);
    move->registers =
        kernel.pointer(move->registers.buffer(), move->registers.base(), move->registers.mask(), width);
    loop->variable = piece;
    loop->extent = piece.extent();
    found = true;
  });
  return found;
}

}  // namespace meshfuse::harness
