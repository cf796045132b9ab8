// Memory traffic: the half of TileLowering that asks the vectorization helper for widths.
#include <algorithm>

#include "lower/stage_lowering.h"
#include "support/check.h"

namespace meshfuse::kir {

BufferRef TileLowering::global_buffer(ir::TensorId tensor) {
  if (const auto found = state_.globals.find(tensor); found != state_.globals.end()) return found->second;
  const Storage& storage = problem_.memory[tensor];
  const BufferId buffer = storage.buffer.value();
  const auto fills_it = [&](const Store& store) {
    return store.tensor == tensor && store.role != Member::Role::Scatter;
  };
  return state_.globals[tensor] =
             builder_.kernel().add_buffer({.name = problem_.memory.buffers()[buffer].name,
                                           .dtype = problem_.graph[tensor].dtype,
                                           .space = MemorySpace::Global,
                                           .shape = {problem_.graph[tensor].layout().element_count()},
                                           .address = storage.address,
                                           .plan_buffer = buffer,
                                           .fully_written = std::ranges::any_of(problem_.stores, fills_it)});
}

Access TileLowering::access_of(int store) const {
  Access access = problem_.store_access(store);
  if (problem_.block) access.offset = substitute(access.offset, {{*problem_.block, state_.schedule.block}});
  return access;
}

LaneAccess TileLowering::shared_access(int staging) const {
  const Staging& tile = state_.schedule.stagings[staging];
  return {.offset = nest_.indexing.resolve(tile.position),
          .predicate = 1,
          .element_bytes = size_of(problem_.flow[tile.value].dtype),
          .lane = nest_.lane};
}

int TileLowering::choose_width(const Access& access, const LaneAccess& lanes) {
  const bool scatters = access.is_store && problem_.stores[access.store].role == Member::Role::Scatter;
  const int width =
      scatters ? 1 : widest_safe(lanes, state_.context.target.max_vector_bytes, state_.context.guards);
  if (!stage_.is_edge && lanes.predicate != 0) {
    state_.widths.push_back(
        explain_width(state_.context, access, nest_.vectorized_roots, width, extent_of(nest_.lane).offset()));
  }
  return width;
}

void TileLowering::move(BufferRef memory, AccessMask mask, const LaneAccess& access, int width,
                        const Held& registers, const Access* gathers) {
  const size_t depth = builder_.depth();
  const Expr lane = registers.at.back();
  const Expr piece = width == 1 ? lane : loop_variable("piece", extent_of(lane) / width);
  const Expr member = loop_variable("member", width);
  const Substitution in_pieces{{lane, piece * width + member}};
  std::vector<Expr> at = registers.at;
  at.back() = piece * width + member;
  builder_.open_loop(piece, true);
  if (gathers != nullptr) bind_indices(*gathers);
  const Kernel& kernel = builder_.kernel();
  if (access.predicate != 0) {
    builder_.emit(
        {Move{kernel.pointer(memory, {substitute(access.offset, in_pieces)}, mask, width),
              kernel.pointer(registers.buffer, std::move(at),
                             mask == AccessMask::Read ? AccessMask::Write : AccessMask::Read, width),
              member, substitute(access.predicate, in_pieces)}});
  }
  close_to(depth);
}

// A root of at most one element vanishes from offsets, so no load is predicated on its being empty.
bool TileLowering::is_idle() const {
  if (problem_.reductions.empty()) return false;  // such a kernel is not launched
  const Frame& frame = problem_.segment.frame;
  const bool once_a_row =
      !stage_.stores.empty() && problem_.stores[stage_.stores.front()].role != Member::Role::Elements;
  return state_.context.guards.holds(eq(once_a_row ? frame.rows() : frame.elements(), 0));
}

void TileLowering::load(ValueId id) {
  const Access& access = problem_.load_access(id);
  LaneAccess lanes = project_access(problem_, access, nest_.indexing, nest_.lane);
  if (is_idle() || state_.context.guards.holds(eq(problem_.graph[access.tensor].layout().element_count(), 0)))
    lanes.predicate = 0;
  const BufferRef memory = global_buffer(access.tensor);
  const std::vector<Expr> tile =
      varies_everywhere_.contains(id) ? nest_.whole_tile() : nest_.tile_over(problem_.roots_of(id));
  const Held registers{
      builder_.declare_registers(builder_.kernel().buffers[memory].name + "_in", access.dtype, tile), tile};
  const size_t depth = builder_.depth();
  for (size_t i = 0; i + 1 < tile.size(); ++i) builder_.open_loop(tile[i], true);
  move(memory, AccessMask::Read, lanes, choose_width(access, lanes), registers, &access);
  close_to(depth);
  held_.emplace(id, registers);
}

void TileLowering::load_shared(int staging) {
  const ValueId id = state_.schedule.stagings[staging].value;
  const Held registers{builder_.declare_registers("staged", problem_.flow[id].dtype, nest_.whole_tile()),
                       nest_.whole_tile()};
  const size_t depth = builder_.depth();
  for (const Expr& variable : nest_.unrolled) builder_.open_loop(variable, true);
  const LaneAccess lanes = shared_access(staging);
  move(state_.stagings.at(staging), AccessMask::Read, lanes,
       widest_safe(lanes, kMaxSharedVectorBytes, state_.context.guards), registers);
  close_to(depth);
  held_.emplace(id, registers);
}

/// Registers that will hold the current vector of a value. Those of a load already do.
TileLowering::Held TileLowering::result_registers(ValueId id, const std::string& name) {
  const auto held = held_.find(id);
  const bool was_moved = problem_.flow[id].kind == Value::Kind::Load && !used_stagings_.contains(id);
  const bool is_shared = used_stagings_.contains(id) &&
                         state_.schedule.stagings[used_stagings_[id]].space == MemorySpace::Shared;
  if ((was_moved || is_shared) && held->second.at.back() == nest_.lane) return held->second;
  results_.emplace_back(
      id, Held{builder_.declare_registers(name, problem_.flow[id].dtype, {nest_.lane}), {nest_.lane}});
  return results_.back().second;
}

void TileLowering::run() {
  for (const ValueId id : needed_) {
    const auto staging = used_stagings_.find(id);
    if (staging == used_stagings_.end()) {
      if (problem_.flow[id].kind == Value::Kind::Load) load(id);
    } else if (state_.schedule.stagings[staging->second].space == MemorySpace::Shared) {
      load_shared(staging->second);
    } else {
      held_.emplace(id, Held{state_.stagings.at(staging->second), nest_.all_unrolled()});
    }
  }
  hoist_from(nest_.whole_tile());
  const size_t depth = builder_.depth();
  for (const Expr& variable : nest_.unrolled) builder_.open_loop(variable, true);
  run_vector();
  close_to(depth);
}

void TileLowering::run_vector() {
  const Dataflow& flow = problem_.flow;
  std::vector<std::pair<int, Held>> to_shared;
  for (const int staging : stage_.fills) {
    const Staging& kept = state_.schedule.stagings[staging];
    if (kept.space == MemorySpace::Shared) {
      to_shared.emplace_back(staging, result_registers(kept.value, "to_stage"));
    } else {
      results_.emplace_back(kept.value, Held{state_.stagings.at(staging), nest_.all_unrolled()});
    }
  }
  // Only pointwise nests have lanes that differ in being in range; each of their stores then checks.
  const Expr in_range = nest_.indexing.in_range();
  const bool lanes_agree = !depends_on(in_range, nest_.lane);
  MESHFUSE_ASSERT(lanes_agree || stage_.reductions.empty());
  const size_t outside = builder_.depth();
  builder_.open_if(lanes_agree ? in_range : 1);
  const size_t inside = builder_.depth();

  std::vector<std::pair<Access, Held>> to_global;
  std::vector<Access> scatters;
  for (const int store : stage_.stores) {
    const Access access = access_of(store);
    const std::string name = builder_.kernel().buffers[global_buffer(access.tensor)].name;
    if (problem_.stores[store].role == Member::Role::Scatter) {
      scatters.push_back(access);
    } else {
      to_global.emplace_back(access, result_registers(problem_.stores[store].value, name + "_out"));
    }
  }
  std::unordered_map<ValueId, BufferRef> whole_vectors;
  for (const ValueId id : stage_.reductions) {
    const bool reduces_lanes =
        !nest_.lane.constant() && (nest_.covers.at(nest_.lane) & flow[id].reduced) != 0;
    if (!reduces_lanes || !state_.reductions.at(id).takes_whole_vectors()) continue;
    whole_vectors[id] = builder_.declare_registers("lanes", flow[id].dtype, {nest_.lane});
    results_.emplace_back(flow[id].operands[0], Held{whole_vectors[id], {nest_.lane}});
  }

  hoist_from({&nest_.lane, 1});
  builder_.open_loop(nest_.lane, true);
  for (const auto& [id, registers] : results_) builder_.write(registers.buffer, registers.at, value(id));
  for (const ValueId id : stage_.reductions) {
    if (whole_vectors.contains(id)) continue;
    std::vector<ValueRef> operands(flow[id].operands.size());
    std::ranges::transform(flow[id].operands, operands.begin(),
                           [&](ValueId operand) { return value(operand); });
    state_.reductions.at(id).add(builder_, std::move(operands));
  }
  for (const Access& access : scatters) {
    const LaneAccess lanes = project_access(problem_, access, nest_.indexing, nest_.lane);
    choose_width(access, lanes);
    for (const Expr& coordinate : access.at) {
      for (const ValueId index : flow.bounded_in(coordinate)) value(index);
    }
    const ValueRef addend = value(problem_.stores[access.store].value);
    builder_.emit({AtomicAdd{
        builder_.kernel().pointer(global_buffer(access.tensor), {lanes.offset}, AccessMask::ReadWrite),
        addend, lanes.predicate}});
  }
  close_to(inside);

  for (const ValueId id : stage_.reductions) {
    if (whole_vectors.contains(id)) state_.reductions.at(id).add_lanes(builder_, whole_vectors[id]);
  }
  for (const auto& [access, registers] : to_global) {
    LaneAccess lanes = project_access(problem_, access, nest_.indexing, nest_.lane);
    const int width = choose_width(access, lanes);
    if (lanes_agree) lanes.predicate = 1;
    move(global_buffer(access.tensor), AccessMask::Write, lanes, width, registers);
  }
  close_to(outside);
  // Out of range too, so that later stages never read shared memory that nobody wrote.
  for (const auto& [staging, registers] : to_shared) {
    const LaneAccess lanes = shared_access(staging);
    move(state_.stagings.at(staging), AccessMask::Write, lanes,
         widest_safe(lanes, kMaxSharedVectorBytes, state_.context.guards), registers);
  }
}

}  // namespace meshfuse::kir
