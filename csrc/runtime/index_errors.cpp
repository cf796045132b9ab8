#include "runtime/index_errors.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "support/check.h"
#include "support/thread_number.h"

namespace meshfuse {
namespace {

// A thread's kernels may still be running after it has ended, so its flag does not pass to the very next one.
constexpr int kMostFlagsOfEndedThreads = 64;

std::weak_ptr<void> this_thread_lives() {
  thread_local const auto life = std::make_shared<char>();
  return life;
}

bool checks_an_index(const codegen::GeneratedKernel& kernel) {
  return std::ranges::count(kernel.parameters, lower::KernelParameter::Kind::ErrorFlag,
                            &lower::KernelParameter::kind) > 0;
}

std::string index_message(const ir::Graph& graph, const codegen::GeneratedKernel& kernel,
                          std::string_view step, int rank) {
  // By statement. One that the compiler has made several ops of is known by the table that it names.
  std::map<std::string, std::set<std::string>> named, unnamed;
  for (const ir::TensorId id : kernel.computes) {
    const ir::Tensor& tensor = graph[id];
    if (!tensor.as<ir::Gather>() && !tensor.as<ir::Scatter>()) continue;
    const ir::TensorId table = tensor.operands[0];
    (graph[table].name.empty() ? unnamed : named)[tensor.origin].insert(graph.label(table));
  }
  named.merge(unnamed);
  std::set<std::string> tables;
  for (const auto& [origin, labels] : named) tables.insert(labels.begin(), labels.end());
  std::string message = fmt::format("an index{}{} is out of range, in {} on rank {}",
                                    tables.empty() ? "" : " into ", fmt::join(tables, " or "), step, rank);
  if (named.size() == 1) return ir::located(named.begin()->first, message);
  // The kernel has one flag for all its indices.
  for (const auto& [origin, labels] : named) {
    if (!origin.empty()) message += fmt::format("\n  {} is indexed by {}", fmt::join(labels, " or "), origin);
  }
  return message;
}

}  // namespace

void IndexErrors::add_plan(const compile::ReusablePlan& reusable) {
  const compile::Plan& plan = reusable.plan;
  for (const auto& [position, kernel] : plan.kernels()) {
    const std::span<const host::Launch> parts = plan.steps[position].as<host::Launch>()->parts();
    for (size_t part = 0; part < parts.size(); ++part) {
      if (!checks_an_index(parts[part].kernel)) continue;
      std::string message =
          index_message(plan.graph, parts[part].kernel, reusable.step_origins[position].label, rank_);
      const std::scoped_lock lock(mutex_);
      messages_[plan.error_number(position, part)].insert(std::move(message));
      are_possible_ = true;
    }
  }
}

const ErrorFlag& IndexErrors::flag_of_this_thread(LastLookup& last) {
  const std::uint64_t thread = this_thread_number();
  if (last.thread == thread) return *last.flag;
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(flags_, thread, &ThreadFlag::thread);
  ThreadFlag& own = found != flags_.end() ? *found : unused_flag();
  if (own.thread != thread) {
    own.thread = thread;
    own.thread_lives = this_thread_lives();
  }
  last = {thread, &own.flag};
  return own.flag;
}

IndexErrors::ThreadFlag& IndexErrors::unused_flag() {
  const auto has_ended = [](const ThreadFlag& flag) { return flag.thread_lives.expired(); };
  if (std::ranges::count_if(flags_, has_ended) < kMostFlagsOfEndedThreads) {
    return flags_.emplace_back(ThreadFlag{device_.create_error_flag()});
  }
  flags_.splice(flags_.end(), flags_, std::ranges::find_if(flags_, has_ended));
  if (const int value = flags_.back().flag.take(); value != 0) unclaimed_ = value;
  return flags_.back();
}

void IndexErrors::raise_after_synchronizing() {
  if (!are_possible()) return;
  if (const int value = take_after_synchronizing(); value != 0) refuse(value - 1);
}

int IndexErrors::take_after_synchronizing() {
  const std::scoped_lock lock(mutex_);
  const auto own = std::ranges::find(flags_, this_thread_number(), &ThreadFlag::thread);
  const bool has_run = own != flags_.end();
  if (const int value = has_run ? own->flag.take() : 0; value != 0) return value;
  for (const ThreadFlag& other : flags_) {
    if (has_run && !other.thread_lives.expired()) continue;
    if (const int value = other.flag.take(); value != 0) return value;
  }
  return std::exchange(unclaimed_, 0);
}

void IndexErrors::refuse(int step_id) {
  const std::scoped_lock lock(mutex_);
  const auto found = messages_.find(step_id);
  MESHFUSE_ASSERT(found != messages_.end());
  fail("{}", fmt::join(found->second, "\nor, if the call was of other sizes or strides:\n"));
}

}  // namespace meshfuse
