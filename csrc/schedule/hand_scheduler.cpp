#include <algorithm>

#include "schedule/give_scopes.h"
#include "schedule/schedulers.h"
#include "support/check.h"
#include "support/integers.h"
#include "vectorize/explanation.h"
#include "vectorize/proposal.h"

namespace meshfuse::schedule {
namespace {

using Step = layout::DomainStep;

constexpr int64_t kMaxUnrolledIterations = 4096;

template <typename... Args>
[[noreturn]] void refuse(const Step& step, fmt::format_string<Args...> message, Args&&... args) {
  throw Error(ir::located(step.origin, fmt::format(message, std::forward<Args>(args)...)));
}

class HandScheduler {
 public:
  explicit HandScheduler(const SchedulingContext& context)
      : context_(context),
        problem_(context.problem),
        name_(problem_.graph.label(problem_.by_hand->tensor)),
        domain_(problem_.domain) {
    if (problem_.reductions.empty()) {
      const std::vector<int>& order = problem_.reference->order;
      loops_.resize(order.size());
      for (int root = 0; root < std::ssize(order); ++root) loops_[order[root]] = root;
      return;
    }
    // The tensor's dims are those that its reduction keeps, give or take dims of one element.
    const std::vector<layout::AxisId> kept = problem_.roots(false);
    auto next = kept.begin();
    for (const Expr& extent : problem_.graph[problem_.by_hand->tensor].layout().extents())
      loops_.push_back(extent == 1 ? domain_.merge({}) : *next++);
  }

  KernelSchedule run() {
    for (const Step& step : problem_.graph[problem_.by_hand->tensor].hand_schedule) apply(step);
    int64_t unrolled = 1;
    for (const auto& [axis, step] : parallelized_) {
      const ParallelType type = domain_[axis].parallel;
      if (type == ParallelType::Serial || layout::is_block_index(type)) continue;
      const int64_t extent = context_.guards.value(domain_[axis].extent);
      domain_.fix_extent(axis, extent);
      if (type == ParallelType::Unroll)
        unrolled *= std::clamp<int64_t>(extent, 1, kMaxUnrolledIterations + 1);
      if (unrolled > kMaxUnrolledIterations)
        refuse(*step, "{} unrolls more than {} iterations", name_, kMaxUnrolledIterations);
    }
    KernelSchedule schedule{.domain = domain_, .notes = {"the program schedules " + name_}};
    if (problem_.stores.empty()) return schedule;  // it, or all that reads it, has no elements
    for (const auto& [axis, step] : parallelized_) {
      if (domain_[axis].parallel == ParallelType::Vectorize) check_vector(axis, *step);
    }
    if (context_.guards.holds(problem_.is_empty())) return schedule;
    schedule.stages.push_back(
        {.purpose = "as scheduled by hand", .loops = loops_, .stores = problem_.all_stores()});
    if (!problem_.reductions.empty()) reduce_inside(schedule);
    return schedule;
  }

 private:
  layout::AxisId serial_loop(const Step& step, int position) const {
    if (domain_[loops_[position]].parallel != ParallelType::Serial) {
      refuse(step, "loop {} of {} is already parallelized; split and merge it first", position, name_);
    }
    return loops_[position];
  }

  /// Within the loops as written, each thread goes over all that it reduces before it stores.
  void reduce_inside(KernelSchedule& schedule) const {
    Stage& storing = schedule.stages.front();
    Stage reducing{.purpose = "reduce, within the loops scheduled by hand",
                   .loops = loops_,
                   .reductions = problem_.reductions};
    reducing.loops.push_back(schedule.domain.merge(problem_.roots(true)));
    storing.shared_loops = static_cast<int>(std::ranges::count_if(loops_, [&](layout::AxisId loop) {
      return domain_[loop].parallel == ParallelType::Serial || domain_[loop].parallel == ParallelType::Unroll;
    }));
    storing.loops.push_back(
        schedule.domain.merge({}));  // one turn, so that unrolled loops stay around both stages
    schedule.stages.insert(schedule.stages.begin(), std::move(reducing));
    give_scopes(problem_, schedule);
  }

  void apply(const Step& step) {
    const auto split = [&](layout::AxisId /*axis*/) {
      const layout::AxisId axis = serial_loop(step, step.axis);
      if (step.kind == Step::Kind::OuterSplit) return domain_.outer_split(axis, step.factor);
      return domain_.split(axis, step.factor,
                           context_.guards.holds(eq(domain_[axis].extent % step.factor, 0)));
    };
    const auto merge = [&](layout::AxisId /*outer*/, layout::AxisId /*inner*/) {
      return domain_.merge(serial_loop(step, step.axis), serial_loop(step, step.axis + 1));
    };
    layout::apply_step(step, loops_, split, merge);
    if (step.kind != Step::Kind::Parallelize) return;
    const layout::AxisId axis = loops_[step.axis];
    const bool exclusive = step.parallel != ParallelType::Unroll && step.parallel != ParallelType::Serial;
    if (exclusive && std::ranges::any_of(loops_, [&](layout::AxisId loop) {
          return loop != axis && domain_[loop].parallel == step.parallel;
        }))
      refuse(step, "another loop of {} already has this parallel type", name_);
    parallelized_.emplace_back(domain_.parallelize(axis, step.parallel), &step);
  }

  /// `vectorize` is a demand on the scheduled tensor.
  void check_vector(layout::AxisId axis, const Step& step) const {
    const dataflow::Access& store = problem_.store_access(0);
    const int64_t lanes = domain_[axis].extent.value();
    if (lanes > context_.target.max_vector_bytes / size_of(store.dtype)) {
      refuse(step,
             "cannot vectorize {} by {}: that is {} bytes of {}, and the widest access on {} is {} bytes",
             name_, lanes, lanes * size_of(store.dtype), name_of(store.dtype), context_.target.arch(),
             context_.target.max_vector_bytes);
    }
    if (lanes <= 1 || context_.guards.holds(problem_.is_empty())) return;
    if (!is_power_of_two(lanes)) {
      refuse(step, "cannot vectorize {} by {}: an aligned vector has a power of two of elements", name_,
             lanes);
    }
    const Expr lane = Expr::variable("lane", lanes);
    std::vector<Expr> variables(loops_.size());
    std::ranges::transform(loops_, variables.begin(),
                           [&](layout::AxisId loop) { return loop == axis ? lane : domain_[loop].index; });
    const vectorize::LaneAccess access =
        vectorize::project_access(context_, store, domain_.index(loops_, variables), lane);
    const vectorize::Obstacle obstacle = vectorize::obstacle_to(access, lanes, context_.guards);
    if (obstacle == vectorize::Obstacle::None) return;
    const int width = vectorize::widest_safe(access, context_.target.max_vector_bytes, context_.guards);
    refuse(step, "cannot vectorize {} by {}: {}. {}", name_, lanes,
           obstacle == vectorize::Obstacle::NotAdjacent ? "the lanes are not adjacent (contiguous) in memory"
           : obstacle == vectorize::Obstacle::Misaligned
               ? "some vectors would be misaligned"
               : "a split leaves a remainder that is not aligned to whole vectors",
           vectorize::WidthExplainer(context_, domain_.roots_inside_out(axis))
               .explain(store, access, width)
               .reason);
  }

  const SchedulingContext& context_;
  const dataflow::KernelProblem& problem_;
  std::string name_;
  layout::Domain domain_;
  std::vector<layout::AxisId> loops_;
  std::vector<std::pair<layout::AxisId, const Step*>> parallelized_;
};

}  // namespace

Proposal schedule_by_hand(const SchedulingContext& context) {
  if (context.problem.by_hand == nullptr) return Declined{"no tensor of it has a hand schedule"};
  return HandScheduler(context).run();
}

}  // namespace meshfuse::schedule
