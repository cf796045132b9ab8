#pragma once

#include <gmock/gmock.h>

#include <array>
#include <functional>

#include "comm/overlap_checks.h"
#include "comm/peer_checks.h"
#include "harness/scoped_variable.h"
#include "meshfuse/profiling.h"
#include "runtime/fixtures.h"

// One of four ranks goes wrong after a sound call, for every communicator and every way to communicate.
namespace meshfuse {

inline constexpr int kFaultyRank = 2;
/// For the checks that wait for it. Kernels must have been compiled beforehand.
inline constexpr Seconds kShortTimeout{6};
inline constexpr const char* kForcedPeerUses = "fused_collectives,chunked_matmuls";

/// A program with a dim `t` and a `tanh`, in both halves of which every rank needs every other.
struct Workload {
  std::string_view name, program;
  bool peer_memory;
  std::string_view step_kind;  ///< that its plan must have
};

inline constexpr std::array kWorkloads{Workload{"overlapped", R"(
m = mesh(d=4)
t = dim(32)
x = input(f32, [t, 64], shard=[d, None])
w0 = input(f32, [64, 64])
w1 = input(f32, [64, 64], shard=[d, None])
gain = input(f32, [64], shard=[d])
whole_w1 = reshard(w1, [None, None])
whole_gain = reshard(gain, [None])
h = matmul(tanh(matmul(x, w0)), whole_w1) * whole_gain
dw = reshard(matmul(transpose(x, 0, 1), h), [d, None])
y = matmul(h, w0)
output(dw)
output(y)
)",
                                                false, "all_gather"},
                                       Workload{"fused", R"(
m = mesh(d=4)
t = dim(32)
x = input(f32, [t, 16], partial=[d])
up = input(f32, [16, 16], shard=[d, None])
down = input(f32, [16, 16], shard=[None, d])
h = reshard(tanh(x), [None, None])
y = tanh(linear(linear(h, up), down))
output(y, shard=[None, None])
)",
                                                true, "kernel"},
                                       Workload{"chunked", R"(
m = mesh(d=4)
t = dim(32)
x = input(f32, [t, 16], shard=[d, None])
up = input(f32, [64, 16], shard=[d, None])
down = input(f32, [16, 64], shard=[None, d])
hidden = reshard(tanh(linear(x, up)), [None, d])
y = linear(hidden, down)
output(y, shard=[d, None])
)",
                                                true, "copy"}};

/// A rank's call of a workload, which has run once and given the right results.
class RunningWorkload {
 public:
  RunningWorkload(const Workload& workload, const Communicator& communicator)
      : workload_(workload),
        communicator_(communicator),
        checked_(workload.program, communicator, {.peer_memory = workload.peer_memory}) {
    const PlanDescription plan = checked_.call.describe();
    EXPECT_THAT(plan.steps,
                ::testing::Contains(::testing::Field(&StepDescription::kind, workload.step_kind)));
    if (workload.peer_memory) {
      EXPECT_FALSE(uses_the_library(plan));
    } else {
      EXPECT_TRUE(uses_two_streams(plan));
      EXPECT_THAT(plan.steps,
                  ::testing::Contains(::testing::Field(&StepDescription::parts, ::testing::SizeIs(2))));
    }
    middle_step_ = static_cast<int>(plan.steps.size() / 2);
    expect_sound_call();
  }

  /// Each difference is refused on every rank, and the first call then goes on working.
  void check_mismatches(bool has_own_environment) {
    const bool differs = is_faulty();
    const auto expect_refusal = [&](const std::function<void()>& call, const std::string& pattern) {
      EXPECT_THAT(error_of(call), ::testing::ContainsRegex("the ranks disagree on " + pattern));
      expect_sound_call();
    };
    const auto run_anew = [&](std::string_view program, ExecutorOptions options) {
      options.peer_memory = workload_.peer_memory;
      run_at(Executor(read_program(program), communicator_, options), 32);
    };
    std::string edited(workload_.program);
    if (differs) edited.replace(edited.find("tanh"), 4, "sin");

    expect_refusal([&] { run_at(checked_.executor, differs ? 48 : 40); },
                   "a size: rank 0 has `t = 40` where rank 2 has `t = 48`");
    expect_refusal([&] { run_anew(edited, {}); }, "the program: .*tanh.* where rank 2 has .*sin");
    expect_refusal([&] { run_anew(workload_.program, {.overlap_budget = differs ? 0 : 4096}); },
                   "an option: .* where rank 2 has `overlap_budget = 0`");
    if (!has_own_environment) return;
    const ScopedVariable disabled("MESHFUSE_DISABLE", differs ? "overlap" : "");
    expect_refusal([&] { run_anew(workload_.program, {}); },
                   "an option: .* where rank 2 has `MESHFUSE_DISABLE=overlap`");
  }

  /// The faulty rank calls `fault` between two steps, once those before have run. Gives this rank's error.
  std::string error_after_fault_in_call(const std::function<void()>& fault) {
    FaultAtStep observer(middle_step_, [&] {
      communicator_.device().synchronize(checked_.stream());
      fault();
    });
    observe_steps(is_faulty() ? &observer : nullptr);
    std::string error = error_of_further_calls();
    observe_steps(nullptr);
    return error;
  }

  /// The faulty rank goes on to a new size, and the others repeat their call, which compares nothing.
  std::string error_after_one_strays() {
    return is_faulty() ? error_of([&] { run_at(checked_.executor, 64); }) : error_of_further_calls();
  }

  bool is_faulty() const { return communicator_.rank() == kFaultyRank; }

 private:
  class FaultAtStep final : public StepObserver {
   public:
    FaultAtStep(int step, std::function<void()> fault) : steps_left_(step), fault_(std::move(fault)) {}
    void begin_step(const char* /*title*/) noexcept override {
      if (steps_left_-- == 0) fault_();
    }
    void end_step() noexcept override {}

   private:
    int steps_left_;
    std::function<void()> fault_;
  };

  void expect_sound_call() {
    checked_.spoil_outputs();
    checked_.call.run();
    checked_.expect_right_outputs();
  }

  void run_at(const Executor& executor, std::int64_t rows) const {
    const SizeValues sizes{{"t", rows}};
    const HostTensors whole = random_inputs(executor.planner().fusion(), 0, {.sizes = sizes});
    executor.run(executor.scatter(whole, sizes), {.sizes = sizes, .stream = checked_.stream()});
  }

  /// A rank that has all it needs for one call fails in the next. After that, every call fails.
  std::string error_of_further_calls() {
    const auto call = [&] {
      checked_.call.run();
      checked_.executor.synchronize(checked_.stream());
    };
    std::string error = error_of([&] {
      while (true) call();
    });
    EXPECT_THROW(call(), Error);
    return error;
  }

  const Workload& workload_;
  Communicator communicator_;
  CheckedCall checked_;
  int middle_step_ = 0;
};

/// The error of a rank that has waited in vain. NCCL does not tell which rank is missing.
inline auto names_the_wait(const Communicator& communicator, const Workload& workload) {
  const bool knows_who = workload.peer_memory || !communicator.description().starts_with("NCCL");
  return ::testing::AllOf(
      ::testing::ContainsRegex("step [0-9]+ \\(|the check that all ranks run"),
      ::testing::ContainsRegex(knows_who ? "timed out after 6 s waiting for [a-z0-9 ]*rank 2"
                                         : "timed out after 6 s"));
}

/// `meet` is a barrier that does not use the communicator. The stalled rank sleeps in it until the others
/// have failed, and then fails too.
inline void check_stall(const Workload& workload, const Communicator& communicator,
                        const std::function<void()>& meet) {
  RunningWorkload running(workload, communicator);
  const std::string error = running.error_after_fault_in_call(meet);
  if (!running.is_faulty()) meet();
  EXPECT_THAT(error, names_the_wait(communicator, workload)) << "on rank " << communicator.rank();
  meet();
}

/// Whichever side tires first tells the other.
inline void check_stray(const Workload& workload, const Communicator& communicator,
                        const std::function<void()>& meet) {
  const std::string error = RunningWorkload(workload, communicator).error_after_one_strays();
  EXPECT_THAT(error, ::testing::AnyOf(names_the_wait(communicator, workload),
                                      ::testing::ContainsRegex("the sizes .t = 64.: timed out after 6 s")))
      << "on rank " << communicator.rank();
  meet();
}

}  // namespace meshfuse
