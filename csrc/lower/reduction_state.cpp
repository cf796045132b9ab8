#include "lower/reduction_state.h"

#include <fmt/core.h>

#include <bit>
#include <limits>

#include "support/check.h"
#include "support/integers.h"

namespace meshfuse::lower {
namespace {

using ir::ReduceKind;

Number extreme_of(DType dtype, bool highest) {
  if (is_floating(dtype)) return (highest ? 1 : -1) * std::numeric_limits<double>::infinity();
  const int64_t top =
      dtype == DType::I32 ? std::numeric_limits<std::int32_t>::max() : std::numeric_limits<int64_t>::max();
  return highest ? top : -top - 1;
}

/// Addends that crossed devices may all be -0, and then so is their sum. A sum of elements starts from +0, as
/// PyTorch's does.
bool keeps_negative_zero(const ir::Reduce& op, DType dtype) {
  return op.kind == ReduceKind::Sum && op.merges_states && is_floating(dtype);
}

Number identity_of(const ir::Reduce& op, int field, DType dtype) {
  const ReduceKind kind = op.kind;
  if (keeps_negative_zero(op, dtype)) return -0.0;
  if (kind == ReduceKind::Min || (kind == ReduceKind::ArgMax && field == 1)) return extreme_of(dtype, true);
  if (kind != ReduceKind::Sum && kind != ReduceKind::Moments && field == 0) return extreme_of(dtype, false);
  return int64_t{0};
}

std::string procedure(std::string_view verb, const ir::Reduce& op) {
  return fmt::format("{}_{}", verb, ir::name_of(op.kind));
}

}  // namespace

ReductionState::ReductionState(Builder& builder, const ir::Reduce& op, DType dtype, std::vector<Expr> kept,
                               std::array<LaunchDimension, 6> launch)
    : op_(op),
      dtype_(dtype),
      fields_(ir::field_count(op.kind)),
      kept_(std::move(kept)),
      launch_(std::move(launch)) {
  std::vector<Expr> variables = kept_;
  variables.push_back(loop_variable("field", fields_));
  buffer_ = builder.declare_registers(std::string(ir::name_of(op.kind)), dtype, variables);
  const bool starts_as_zeros = op.kind == ReduceKind::Sum || op.kind == ReduceKind::Moments;
  if (starts_as_zeros && !keeps_negative_zero(op, dtype)) return;
  const size_t depth = open_states(builder);
  reset(builder);
  builder.close_to(depth);
}

std::vector<Expr> ReductionState::at(int64_t field) const {
  std::vector<Expr> coordinates = kept_;
  coordinates.emplace_back(field);
  return coordinates;
}

size_t ReductionState::open_states(Builder& builder) const {
  const size_t depth = builder.depth();
  for (const Expr& variable : kept_) builder.open_loop(variable, true);
  return depth;
}

void ReductionState::reset(Builder& builder) const {
  for (int field = 0; field < fields_; ++field)
    builder.write(buffer_, at(field), builder.let(dtype_, Literal{identity_of(op_, field, dtype_)}));
}

ValueRef ReductionState::field(Builder& builder, int64_t number) const {
  return builder.read(buffer_, at(number));
}

void ReductionState::combine(Builder& builder, std::vector<ValueRef> fields) const {
  builder.emit({Invoke{procedure("combine", op_),
                       {builder.kernel().pointer(buffer_, at(0), AccessMask::ReadWrite, fields_)},
                       std::move(fields)}});
}

bool ReductionState::takes_whole_vectors() const { return !op_.merges_states && combines_dearly(); }

void ReductionState::add(Builder& builder, std::vector<ValueRef> operands) const {
  const auto number = [&](int64_t value) { return builder.let(dtype_, Literal{value}); };
  if (!op_.merges_states && op_.kind == ReduceKind::Moments) {
    builder.emit({Invoke{procedure("add", op_),
                         {builder.kernel().pointer(buffer_, at(0), AccessMask::ReadWrite, fields_)},
                         std::move(operands)}});
    return;
  }
  if (!op_.merges_states) {
    if (op_.kind == ReduceKind::LogSumExp) operands.push_back(number(1));
    if (op_.kind == ReduceKind::ArgMax)
      operands[0] = builder.let(DType::I64, Call{"order_key"}, {operands[0]});
  }
  combine(builder, std::move(operands));
}

void ReductionState::add_lanes(Builder& builder, BufferRef lanes) const {
  const Kernel& kernel = builder.kernel();
  builder.emit(
      {Invoke{procedure("add_lanes", op_),
              {kernel.pointer(buffer_, at(0), AccessMask::ReadWrite, fields_),
               kernel.pointer(lanes, {0}, AccessMask::Read, kernel.buffers[lanes].shape[0].value())}}});
}

std::vector<Expr> ReductionState::in_mailbox(int field, const Expr& sender) const {
  std::vector<Expr> coordinates = at(field);
  coordinates.insert(coordinates.begin(), mailbox_->half);
  coordinates.insert(coordinates.end(), {sender, mailbox_->slot});
  return coordinates;
}

// In a block, the first lane of each warp writes its state. In a cluster, all threads along x agree by now,
// and the k-th of them writes the block's state into block k. Each block then reads only its own shared
// memory, so it may exit without a further barrier.
void ReductionState::send(Builder& builder, const schedule::Combination& round, const Expr& turn) {
  mailbox_.reset();
  if (round.scope == dataflow::Scope::Grid) return;  // a later kernel merges the blocks' states
  if (round.scope == dataflow::Scope::Mesh) return;  // the ranks' states were its elements
  const bool spans_blocks = round.scope == dataflow::Scope::Cluster;
  const size_t along = launch_position(spans_blocks ? ParallelType::TIDx : round.along);
  Expr stride = 1, slot = 0, slots = 1;
  for (size_t d = launch_position(ParallelType::TIDx); d < launch_.size(); ++d) {
    if (d < along) stride = stride * launch_.at(d).extent;
    if (d == along) continue;
    slot = slot + launch_.at(d).variable * slots;
    slots = slots * launch_.at(d).extent;
  }
  if (round.scope == dataflow::Scope::Warp) return combine_by_shuffles(builder, round.ways, stride.value());

  layout::Shape shape = builder.kernel().buffers[buffer_].shape;
  shape.insert(shape.begin(), turn.constant() ? 1 : 2);
  shape.insert(shape.end(), {round.ways, slots});
  mailbox_ = {builder.kernel().add_buffer({.name = spans_blocks ? "block_states" : "warp_states",
                                           .dtype = dtype_,
                                           .space = schedule::MemorySpace::Shared,
                                           .shape = std::move(shape),
                                           .alternates = !turn.constant()}),
              turn % 2, slot};
  const LaunchDimension& threads = launch_.at(along);
  MESHFUSE_ASSERT(threads.extent.value() >= round.ways);
  const Expr in_warp = threads.extent / round.ways;
  const Expr sender =
      spans_blocks ? launch_.at(launch_position(round.along)).variable : threads.variable / in_warp;
  const size_t depth = builder.depth();
  builder.open_if(spans_blocks ? lt(threads.variable, round.ways) : eq(threads.variable % in_warp, 0));
  open_states(builder);
  for (int number = 0; number < fields_; ++number) {
    builder.emit(
        {Write{builder.kernel().pointer(mailbox_->buffer, in_mailbox(number, sender), AccessMask::Write),
               field(builder, number), spans_blocks ? std::optional(threads.variable) : std::nullopt}});
  }
  builder.close_to(depth);
}

void ReductionState::receive(Builder& builder, const schedule::Combination& round,
                             const Expr& is_wanted) const {
  if (!mailbox_) return;
  const auto read_state = [&](const Expr& sender) {
    std::vector<ValueRef> fields(fields_);
    for (int number = 0; number < fields_; ++number)
      fields[number] = builder.read(mailbox_->buffer, in_mailbox(number, sender));
    return fields;
  };
  const size_t depth = builder.depth();
  // Where combining is dear and a warp has one row, its lanes take a state each and meet in a butterfly: 4
  // steps for 16 states, where a loop over them would have 16.
  const LaunchDimension threads = launch_.at(launch_position(ParallelType::TIDx));
  const bool by_butterfly = fields_ > 1 && round.ways > 2 && round.ways <= kWarpSize && mailbox_->slot == 0 &&
                            threads.extent.value() % kWarpSize == 0;
  builder.open_if(by_butterfly || is_one_state() ? 1 : is_wanted);
  const size_t around_states = open_states(builder);
  reset(builder);
  if (!by_butterfly) {
    // Each combination waits for the last of its own state, so those of several states go side by side.
    builder.close_to(around_states);
    const Expr sender = loop_variable(round.scope == dataflow::Scope::Cluster ? "peer" : "warp", round.ways);
    builder.open_loop(sender, !combines_dearly());
    open_states(builder);
    combine(builder, read_state(sender));
    return builder.close_to(depth);
  }
  const int64_t lanes = power_of_two_above(round.ways);
  builder.open_if(lt(threads.variable % lanes, round.ways));
  const std::vector<ValueRef> fields = read_state(threads.variable % lanes);
  for (int number = 0; number < fields_; ++number) builder.write(buffer_, at(number), fields[number]);
  builder.close_to(depth);
  combine_by_shuffles(builder, lanes, 1);
}

void ReductionState::combine_by_shuffles(Builder& builder, int64_t ways, int64_t stride) const {
  const size_t depth = open_states(builder);
  const Expr step = loop_variable("step", std::countr_zero(static_cast<std::uint64_t>(ways)));
  builder.open_loop(step, !combines_dearly());
  const ValueRef number_of_step = builder.let(DType::I32, IndexValue{step});
  std::vector<ValueRef> others(fields_);
  for (int number = 0; number < fields_; ++number)
    others[number] = builder.let(dtype_, Call{fmt::format("shuffle<{}>", ways / 2 * stride)},
                                 {field(builder, number), number_of_step});
  combine(builder, std::move(others));
  builder.close_to(depth);
}

}  // namespace meshfuse::lower
