#include <map>
#include <unordered_set>

#include "lower/lane_proof.h"
#include "lower/passes.h"
#include "lower/verify_exchanges.h"
#include "support/check.h"
#include "support/integers.h"

namespace meshfuse::lower {
namespace {

std::string abbreviated(const Expr& index) {
  return parts_of(index).size() <= 40 ? to_string(index) : "a long index";
}

void verify_move(const Kernel& kernel, const Move& move, const Target& target, LaneProver& prover) {
  const Buffer& buffer = kernel.buffers[move.memory.buffer()];
  const int64_t width = move.width();
  // The bytes of the values that move, whatever type indexes them.
  const int64_t bytes = width * size_of(move.memory.dtype());
  const auto reject = [&](std::string_view why) {
    internal_error("the verifier rejects an access of {} x {} to {} at {}: {}", width, name_of(buffer.dtype),
                   buffer.name, abbreviated(move.memory.range(kernel.buffers).start), why);
  };
  if (move.registers.dtype() != move.memory.dtype() || product(move.registers.extent()) != width)
    reject("its two ends differ");
  if (bytes >
          (buffer.space == schedule::MemorySpace::Shared ? kMaxSharedVectorBytes : target.max_vector_bytes) ||
      !is_power_of_two(bytes)) {
    reject("the target has no access of that many bytes");
  }
  if (kernel.buffers[move.registers.buffer()].space == schedule::MemorySpace::Shared &&
      (!target.has_async_copies || !move.loads() || bytes < 4 || bytes > kMaxSharedVectorBytes))
    reject("the target has no such asynchronous copy");
  if (width > 1 && (move.member.constant() || move.member.extent() != width))
    reject("it does not say where each lane is");

  const Expr index = prover.lift_member(move.memory.range(kernel.buffers).start, move.member);
  const Expr first = index - move.member;
  if (depends_on(first, move.member)) reject("its lanes are not adjacent");
  if (prover.known_residue(buffer.address + first * size_of(buffer.dtype), bytes) != 0)
    reject("it is not aligned");
  if (depends_on(prover.lift_member(move.predicate, move.member), move.member))
    reject("its lanes are not under one predicate, " + abbreviated(move.predicate));
  if (depends_on(prover.lift_member(move.peer, move.member), move.member))
    reject("its lanes go to different peers");
}

void verify_launch(const Kernel& kernel, const Target& target, Guards& guards) {
  static constexpr std::string_view kAxes = "xyz";
  Expr threads = 1;
  for (size_t d = 0; d < 3; ++d) {
    const Expr& blocks = kernel.launch.at(d).extent;
    const Expr& side = kernel.launch.at(d + 3).extent;
    threads = threads * side;
    if (!guards.holds(le(blocks, target.max_grid.at(d)))) {
      fail("a kernel needs {} blocks along {}, and the limit is {}", guards.hint(blocks), kAxes[d],
           target.max_grid.at(d));
    }
    if (!guards.holds(le(side, target.max_block.at(d)))) {
      fail("a kernel needs {} threads along {}, and the limit is {}", guards.hint(side), kAxes[d],
           target.max_block.at(d));
    }
  }
  if (!guards.holds(le(threads, target.max_threads)))
    fail("a kernel needs {} threads in a block, and the limit is {}", guards.hint(threads),
         target.max_threads);
  if (const int64_t blocks = kernel.cluster[0] * kernel.cluster[1] * kernel.cluster[2];
      blocks > target.max_cluster_blocks)
    fail("a kernel needs {} blocks in a cluster, and the limit on {} is {}", blocks, target.arch(),
         target.max_cluster_blocks);
  if (kernel.shared_bytes > target.max_shared_bytes) {
    fail("a kernel needs {} bytes of shared memory, and the limit on {} is {}", kernel.shared_bytes,
         target.arch(), target.max_shared_bytes);
  }
  int64_t local_bytes = 0;
  for (const Buffer& buffer : kernel.buffers) {
    if (buffer.space == schedule::MemorySpace::Registers)
      local_bytes += product(buffer.shape).value() * size_of(buffer.dtype);
  }
  if (local_bytes > target.max_local_bytes) {
    fail("a kernel needs {} bytes of local memory in a thread, and the limit is {}", local_bytes,
         target.max_local_bytes);
  }
}

/// `defined` holds the symbols that are in scope, and the indices that are known to use only those.
void verify_defined(const Expr& e, std::unordered_set<Expr>& defined, std::vector<Expr>& added) {
  if (e.constant() || defined.contains(e)) return;
  if (e.kind() == Expr::Kind::Symbol)
    internal_error("the verifier rejects an index: {} is not in scope", e.name());
  for (const Expr& operand : e.operands()) verify_defined(operand, defined, added);
  added.push_back(*defined.insert(e).first);
}

/// No index is hoisted above a variable that it needs, and no size is left unbound.
void verify_scopes(const Block& block, std::unordered_set<Expr>& defined) {
  std::vector<Expr> added;
  for (const Statement& statement : block) {
    for (const Expr& index : statement.computed_indices()) verify_defined(index, defined, added);
    const auto* bind = statement.as<BindIndex>();
    if (bind != nullptr && defined.insert(bind->variable).second) added.push_back(bind->variable);
    const auto* loop = statement.as<Loop>();
    const bool opens = loop != nullptr && defined.insert(loop->variable).second;
    if (const Block* body = statement.body()) verify_scopes(*body, defined);
    if (opens) defined.erase(loop->variable);
  }
  for (const Expr& e : added) defined.erase(e);
}

/// Shared buffers lie inside the arena, and apart from those that are in use at the same time.
void verify_arena(const Kernel& kernel) {
  std::map<BufferRef, Interval> uses;
  int64_t time = 0;
  walk(kernel.body, [&](const Statement& statement) {
    ++time;
    for (const AccessPointer* pointer : statement.pointers()) {
      if (kernel.buffers[pointer->buffer()].space == schedule::MemorySpace::Shared)
        uses.try_emplace(pointer->buffer(), Interval{time}).first->second.max = time;
    }
  });
  const auto bytes_of = [&](const Buffer& buffer) {
    const int64_t first = buffer.element_offset.value() * size_of(buffer.dtype);
    return Interval{first, first + product(buffer.shape).value() * size_of(buffer.dtype) - 1};
  };
  const auto meet = [](Interval a, Interval b) { return a.min <= b.max && b.min <= a.max; };
  for (const auto& [one, when] : uses) {
    const Buffer& buffer = kernel.buffers[one];
    if (bytes_of(buffer).max >= kernel.shared_bytes)
      internal_error("the verifier rejects {}: it ends outside the shared arena", buffer.name);
    for (const auto& [other, other_when] : uses) {
      if (other < one && meet(when, other_when) && meet(bytes_of(buffer), bytes_of(kernel.buffers[other]))) {
        internal_error("the verifier rejects {}: it overlaps {} while both are live", buffer.name,
                       kernel.buffers[other].name);
      }
    }
  }
}

}  // namespace

MemoryAccesses verify(const Kernel& kernel, const Target& target, Guards& guards) {
  verify_launch(kernel, target, guards);
  std::unordered_set<Expr> defined;
  for (const LaunchDimension& dimension : kernel.launch) defined.insert(dimension.variable);
  for (const auto& [argument, size] : kernel.size_arguments) defined.insert(argument);
  verify_scopes(kernel.body, defined);
  LaneProver prover({kernel.size_arguments.begin(), kernel.size_arguments.end()}, guards);
  walk(kernel.body, [&](const Statement& statement) {
    for (const AccessPointer* pointer : statement.pointers()) {
      const Buffer& buffer = kernel.buffers[pointer->buffer()];
      if (pointer->dtype() != buffer.dtype)
        internal_error("the verifier rejects an access of {} to {}", name_of(pointer->dtype()), buffer.name);
    }
    if (const auto* move = statement.as<Move>()) verify_move(kernel, *move, target, prover);
  });
  verify_arena(kernel);
  verify_exchanges(kernel, target);
  MemoryAccesses accesses(kernel);
  accesses.prove_in_bounds(guards.call());
  return accesses;
}

}  // namespace meshfuse::lower
