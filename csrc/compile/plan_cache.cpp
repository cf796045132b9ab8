#include "compile/plan_cache.h"

#include <fmt/format.h>

#include <algorithm>

#include "compile/rank_position.h"
#include "support/check.h"
#include "support/fork.h"

namespace meshfuse::compile {
namespace {

[[noreturn]] void refuse_local_shape(const Program& program, size_t index, const ir::Tensor& tensor,
                                     const Signature& signature, std::span<const int64_t> expected,
                                     int rank) {
  const Argument& argument = program.arguments()[index];
  const Bindings sizes = program.bindings(signature.values);
  std::vector<std::string> extents;
  for (const Expr& extent : tensor.shape) {
    extents.push_back(extent.constant() ? to_string(extent)
                                        : fmt::format("{} = {}", to_string(extent), evaluate(extent, sizes)));
  }
  const bool is_sharded = tensor.sharding && tensor.sharding->mesh;
  fail("{} has the shape [{}], but rank {} must hold [{}] of its global shape [{}]{}{}", argument.label(),
       fmt::join(signature.extents(argument), ", "), rank, fmt::join(expected, ", "),
       fmt::join(extents, ", "),
       is_sharded ? " under the sharding " + layout::to_string(*tensor.sharding) : "",
       program.allocation_steps(index).empty() ? "" : ", with a dim for each axis of its allocation");
}

const ir::Tensor& tensor_of_argument(const Program& program, const Distribution& distribution, size_t index) {
  const ir::Graph& graph = program.graph();
  if (index < graph.inputs.size()) return graph[graph.inputs[index].tensor];
  return distribution.graph[distribution.graph.outputs[index - graph.inputs.size()].tensor];
}

}  // namespace

PlanCache::PlanCache(const Program& program, const Target& target, int rank, sharding::NodeOfRank node_of,
                     const PlanObserver* observer, VariantChoice choose_variant)
    : program_(program),
      target_(target),
      rank_(rank),
      node_of_(std::move(node_of)),
      choose_variant_(std::move(choose_variant)),
      observer_(observer) {}

CallPlan PlanCache::plan_call(const Signature& signature, PeerUse peer_use) {
  DistributionPlans& known = plans_for(signature, peer_use);
  check_views(known, signature);
  for (const auto& plan : known.plans) {
    if (const auto values = plan->match(program_, signature)) return evaluate(plan, signature, *values);
  }
  auto plan = new_plan(*known.distribution, signature, 0);
  if (const int variant = choose_variant_ ? choose_variant_(plan->plan) : 0; variant != 0) {
    plan = new_plan(*known.distribution, signature, variant);
  }
  CallPlan call = evaluate(plan, signature, plan->expressions.evaluate(signature.values));
  const ForkDelay delay;
  known.plans.push_back(plan);
  return call;
}

CallPlan PlanCache::plan_variant(const CallPlan& call, int variant, PeerUse peer_use) {
  // Plan as the call's own plan was, so that a later process finds the tuning record by the same kernels.
  Signature as_planned = call.signature;
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    const auto& output = call.reusable->outputs[i];
    if (output && !output->supplied) as_planned.values[program_.outputs()[i].given_index()] = 0;
  }
  const Distribution& distribution = *plans_for(call.signature, peer_use).distribution;
  auto plan = new_plan(distribution, as_planned, variant);
  if (!plan->match(program_, call.signature)) plan = new_plan(distribution, call.signature, variant);
  return evaluate(plan, call.signature, plan->expressions.evaluate(call.signature.values));
}

void PlanCache::prefer(const CallPlan& call, PeerUse peer_use) {
  DistributionPlans& known = plans_for(call.signature, peer_use);
  const ForkDelay delay;
  known.plans.push_front(call.reusable);
}

void PlanCache::forget(const std::shared_ptr<const ReusablePlan>& plan) {
  const ForkDelay delay;
  for (DistributionPlans& known : distributions_) std::erase(known.plans, plan);
}

PlanCache::DistributionPlans& PlanCache::plans_for(const Signature& signature, PeerUse peer_use) {
  auto distribution = program_.distribution(signature.values, peer_use);
  const auto found = std::ranges::find(distributions_, distribution, &DistributionPlans::distribution);
  if (found != distributions_.end()) return *found;

  const Bindings coordinates = coordinates_of_rank(rank_, distribution->graph);
  std::vector<std::optional<layout::Shape>> shapes(program_.arguments().size());
  std::vector<Expr> extents;
  for (size_t i = 0; i < shapes.size(); ++i) {
    const ir::Tensor& tensor = tensor_of_argument(program_, *distribution, i);
    if (!rank_holds(rank_, tensor)) continue;
    const layout::Shape& shape =
        shapes[i].emplace(tensor.layout({.steps = program_.allocation_steps(i)}).stored_extents());
    extents.insert(extents.end(), shape.begin(), shape.end());
  }
  DistributionPlans added{std::move(distribution), std::move(shapes),
                          ExpressionTable(program_.dims(), coordinates, extents)};
  const ForkDelay delay;
  return distributions_.emplace_back(std::move(added));
}

void PlanCache::check_views(const DistributionPlans& known, const Signature& signature) const {
  const ExpressionTable::Values values = known.extents.evaluate(signature.values);
  for (size_t i = 0; i < known.local_shapes.size(); ++i) {
    const Argument& argument = program_.arguments()[i];
    const auto& shape = known.local_shapes[i];
    if (!shape || !signature.given(argument)) continue;
    const MemoryView view{signature.extents(argument), signature.strides(argument), argument.element_bytes};
    if (!std::ranges::equal(view.extents, *shape, {}, {}, std::cref(values))) {
      refuse_local_shape(program_, i, tensor_of_argument(program_, *known.distribution, i), signature,
                         values(*shape), rank_);
    }
    try {
      view.span();
    } catch (const Error& error) {
      fail("{}: {}", argument.label(), error.what());
    }
    if (argument.is_output && view.overlaps_itself()) {
      const std::string message = fmt::format(
          "{} cannot be written to {}, whose elements overlap: shape [{}], strides [{}]", argument.label(),
          argument.into ? program_.inputs()[*argument.into].label() : "the given view",
          fmt::join(view.extents, ", "), fmt::join(view.strides, ", "));
      fail("{}", ir::located(program_.graph().outputs[i - program_.inputs().size()].origin, message));
    }
  }
}

std::shared_ptr<const ReusablePlan> PlanCache::new_plan(const Distribution& distribution,
                                                        const Signature& signature, int variant) {
  const Features& features = program_.options().features;
  PipelineOptions options{.target = features.applied_to(target_), .rank = rank_, .features = features};
  options.keep_intermediate_text = observer_ != nullptr && observer_->wants_intermediate_text();
  options.variant = variant;
  auto plan = make_plan(program_, distribution, signature, options);
  ++plan_count_;
  if (observer_ != nullptr) observer_->saw_plan(*plan, target_);
  return plan;
}

CallPlan PlanCache::evaluate(const std::shared_ptr<const ReusablePlan>& plan, const Signature& signature,
                             const ExpressionTable::Values& values) const {
  CallPlan call = evaluate_plan(program_, plan, signature, values, rank_, node_of_);
  if (observer_ != nullptr) observer_->saw_call(call);
  return call;
}

}  // namespace meshfuse::compile
