#include "lower/memory_accesses.h"

#include <algorithm>

#include "support/check.h"

namespace meshfuse::lower {

MemoryAccesses::MemoryAccesses(const Kernel& kernel)
    : size_arguments_(kernel.size_arguments.begin(), kernel.size_arguments.end()) {
  std::vector<Expr> loop_extents;
  for (const LaunchDimension& dimension : kernel.launch) loop_extents.push_back(dimension.extent);
  collect(kernel, kernel.body, 1, loop_extents);
}

void MemoryAccesses::collect(const Kernel& kernel, const Block& block, const Expr& condition,
                             std::vector<Expr>& loop_extents) {
  for (const Statement& statement : block) {
    if (const auto* branch = statement.as<If>()) {
      collect(kernel, branch->body, both(condition, branch->condition), loop_extents);
    } else if (const auto* loop = statement.as<Loop>()) {
      loop_extents.push_back(loop->extent);
      collect(kernel, loop->body, condition, loop_extents);
      loop_extents.pop_back();
    } else if (const auto* bind = statement.as<BindIndex>()) {
      if (std::ranges::count(gathered_, bind->variable) == 0) gathered_.push_back(bind->variable);
    }
    for (const AccessPointer* pointer : statement.pointers()) {
      const Buffer& buffer = kernel.buffers[pointer->buffer()];
      if (buffer.space == schedule::MemorySpace::Registers) continue;
      const bool is_global = buffer.space == schedule::MemorySpace::Global;
      const LinearRange range = pointer->range(kernel.buffers);
      const auto* move = statement.as<Move>();
      const auto* add = statement.as<AtomicAdd>();
      const Expr predicate = move != nullptr  ? move->at_first_lane(move->predicate)
                             : add != nullptr ? add->predicate
                                              : 1;
      accesses_.push_back(
          {.name = buffer.name,
           .buffer = is_global ? std::optional(buffer.plan_buffer) : std::nullopt,
           .mask = pointer->mask(),
           .first = move != nullptr ? move->at_first_lane(range.start) : range.start,
           .elements = range.span.value(),
           .element_bytes = size_of(buffer.dtype),
           .reach = is_global ? buffer.reach : layout::Reach{buffer.element_offset, product(buffer.shape)},
           .condition = both(condition, predicate),
           .loop_extents = loop_extents});
    }
  }
}

UniformValue MemoryAccesses::values_in(const Bindings& call) const {
  return [this, &call](const Expr& e) {
    return e.constant() ? e.value() : evaluate(substitute(e, size_arguments_), call);
  };
}

int MemoryAccesses::prove_in_bounds(const Bindings& call) const {
  const UniformValue value_of = values_in(call);
  int proved = 0;
  for (const Access& access : accesses_) {
    const int64_t first = value_of(access.reach.first), end = first + value_of(access.reach.count);
    const bool ever_runs =
        std::ranges::all_of(access.loop_extents, [&](const Expr& extent) { return value_of(extent) > 0; });
    const RangeVerdict verdict =
        ever_runs ? check_range(access.first, access.condition, {first, end - access.elements}, value_of)
                  : RangeVerdict{.proved = true};
    if (verdict.counterexample) {
      internal_error(
          "the verifier rejects an access of {} elements to {}: it is out of bounds at element {}, and the "
          "buffer is [{}, {})",
          access.elements, access.name, *verdict.counterexample, first, end);
    }
    proved += verdict.proved ? 1 : 0;
  }
  return proved;
}

std::vector<MemoryAccesses::Traffic> MemoryAccesses::traffic(const Bindings& call) const {
  const UniformValue value_of = values_in(call);
  std::unordered_map<Expr, double> shares;
  std::vector<Traffic> all;
  for (const Access& access : accesses_) {
    if (!access.buffer) continue;
    const auto [share, is_new] = shares.try_emplace(access.condition);
    if (is_new) share->second = share_where(access.condition, value_of, gathered_);
    double bytes = share->second * static_cast<double>(access.elements * access.element_bytes);
    for (const Expr& extent : access.loop_extents)
      bytes *= static_cast<double>(std::max<int64_t>(value_of(extent), 0));
    all.push_back(
        {*access.buffer, writes(access.mask), access.mask == AccessMask::ReadWrite ? 2 * bytes : bytes});
  }
  return all;
}

}  // namespace meshfuse::lower
