#include "ops/call.h"
#include "ops/limits.h"
#include "ops/primitives.h"

namespace meshfuse {
namespace {

using namespace ops;
using StepKind = ir::ScheduleStep::Kind;

const ir::Tensor& node_of(const Tensor& x) { return Access::builder(x)[Access::id(x)]; }

int loop_count(const Tensor& x) {
  int loops = x.rank();
  for (const ir::ScheduleStep& step : node_of(x).hand_schedule) {
    if (step.kind == StepKind::Split || step.kind == StepKind::OuterSplit) ++loops;
    if (step.kind == StepKind::Merge) --loops;
  }
  return loops;
}

const Tensor& add_schedule_step(Call call, const Tensor& x, ir::ScheduleStep step) {
  Builder& b = call.builder();
  ir::Tensor& node = b.graph[call.tensor(x)];
  if (node.as<ir::Input>())
    b.refuse("no kernel computes an input; schedule a result, or clone({})", node.name);
  if (node.hand_schedule.size() == kMaxScheduleSteps)
    b.refuse("the schedule is past the limit of {} steps", kMaxScheduleSteps);
  const int loops = loop_count(x);
  if (step.kind == StepKind::Reorder) {
    step.order = wrap_permutation(b, "the order", std::move(step.order), loops);
  } else if (step.axis < -loops || step.axis >= loops) {
    b.refuse("axis {} is out of range for {} loops", step.axis, loops);
  }
  if (step.axis < 0) step.axis += loops;
  if (step.kind == StepKind::Merge && step.axis == loops - 1)
    b.refuse("axis {} is the last, and has no next one", step.axis);
  const bool splits = step.kind == StepKind::Split || step.kind == StepKind::OuterSplit;
  if (splits && (step.factor < 1 || step.factor > kMaxElements))
    b.refuse("needs a factor from 1 to 2^56, and got {}", step.factor);
  step.origin = b.origin;
  node.hand_schedule.push_back(std::move(step));
  call.record(Statement::Kind::Method, 0);
  return x;  // NOLINT(bugprone-return-const-ref-from-parameter): always *this
}

}  // namespace

DType Tensor::dtype() const { return node_of(*this).dtype; }
std::vector<Size> Tensor::shape() const {
  return Access::sizes(Access::builder(*this), node_of(*this).shape);
}
int Tensor::rank() const { return node_of(*this).rank(); }
bool Tensor::is_number() const { return node_of(*this).is_number; }
std::optional<Number> Tensor::constant() const { return constant_of(Access::builder(*this), id_); }

const Tensor& Tensor::named(std::string name) const {
  Builder& b = Access::builder(*this);
  b.op_name = "named";
  b.check_name(name);
  if (b[id_].name.empty()) b.graph[id_].name = std::move(name);
  return *this;
}

const Tensor& Tensor::split(int axis, int64_t factor) const {
  return add_schedule_step(Call("split", {*this, axis, factor}), *this, {StepKind::Split, axis, factor});
}

const Tensor& Tensor::outer_split(int axis, int64_t factor) const {
  return add_schedule_step(Call("outer_split", {*this, axis, factor}), *this,
                           {StepKind::OuterSplit, axis, factor});
}

const Tensor& Tensor::merge(int axis) const {
  return add_schedule_step(Call("merge", {*this, axis}), *this, {StepKind::Merge, axis});
}

const Tensor& Tensor::reorder(const std::vector<int>& order) const {
  return add_schedule_step(Call("reorder", {*this, order}), *this,
                           {.kind = StepKind::Reorder, .order = order});
}

const Tensor& Tensor::parallelize(int axis, ParallelType type) const {
  return add_schedule_step(Call("parallelize", {*this, axis, type}), *this,
                           {.kind = StepKind::Parallelize, .axis = axis, .parallel = type});
}

}  // namespace meshfuse
