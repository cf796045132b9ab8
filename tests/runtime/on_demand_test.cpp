#include "meshfuse/on_demand.h"

#include <fmt/format.h>

#include "comm/overlap_checks.h"
#include "comm/peer_checks.h"
#include "harness/scribbled_blocks.h"
#include "meshfuse/ops.h"
#include "runtime/fixtures.h"

namespace meshfuse {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

/// One rank's on-demand call, which holds each run against the reference.
class ScribbledCall : public harness::ScribbledBlocks {
 public:
  ScribbledCall(const Executor& executor, const OnDemandCall::Delegates& delegates = {})
      : ScribbledBlocks(
            executor, OnDemandCall(executor, executor.scatter(random_inputs(executor.planner().fusion())), {},
                                   {}, delegates)) {}

  void run() {
    const Fusion& fusion = executor_.planner().fusion();
    const HostTensors whole = random_inputs(fusion);
    const Executor::Gathered gathered = executor_.gather(run_on(executor_.scatter(whole)));
    if (executor_.rank() != 0) return;
    for (const Comparison& comparison : compare_with_reference(fusion, whole, gathered.whole))
      EXPECT_EQ(comparison.mismatches, 0) << comparison.name << comparison.first_mismatch;
  }
};

std::vector<std::string> events_of(std::string_view program) {
  ScribbledCall scribbled(Executor(read_program(program), emulator()));
  scribbled.run();
  scribbled.run();
  return scribbled.events;
}

TEST(OnDemand, BlocksComeAndGoWithTheirSteps) {
  EXPECT_THAT(events_of(R"(
x = input(f32, [4, 4])
unused = input(f32, [4])
v = input(f32, [4, 8])
w = input(f32, [8, 2])
u = input(f32, [2, 2])
h = matmul(matmul(x, v), w)
y = matmul(h, u)
output(h)
output(y)
)"),
              ElementsAre("-unused", "+128", "-x", "-v", "+h", "-w", "-128", "+y", "-u"));
}

TEST(OnDemand, ADeadTemporaryIsReusedUnlessThatWouldRaiseThePeak) {
  EXPECT_THAT(events_of(R"(
x = input(f32, [4, 4])
y = matmul(matmul(matmul(matmul(matmul(x, x), x), x), x), x)
output(y)
)"),
              ElementsAre("+64", "+64", "-64", "+y", "-x", "-64"));
  EXPECT_THAT(
      events_of(R"(
x = input(f32, [4, 4])
v = input(f32, [4, 8])
w = input(f32, [8, 16])
u = input(f32, [16, 4])
y = matmul(matmul(matmul(matmul(matmul(x, x), v), w), u), x)
output(y)
)"),
      ElementsAre("+64", "+128", "-v", "-64", "+256", "-w", "-128", "+64", "-u", "-256", "+y", "-x", "-64"));
}

/// The blocks that kernels wrote over, in a program of the inputs x, u and w.
std::vector<std::string> replaced_in(std::string_view body) {
  std::vector<std::string> events = events_of(fmt::format(
      "x = input(f32, [96, 96])\nu = input(f32, [96, 96])\nw = input(f32, [96, 96])\n{}\noutput(y)", body));
  std::erase_if(events, [](const std::string& event) { return event[0] != '='; });
  return events;
}

TEST(OnDemand, AKernelWritesOverWhatItIsTheLastToRead) {
  EXPECT_THAT(replaced_in("y = softmax(x, 1)"), ElementsAre("=x"));
  EXPECT_THAT(replaced_in("y = reshape(exp(x), [48, 192])"), ElementsAre("=x"));
  EXPECT_THAT(replaced_in("y = matmul(tanh(matmul(tanh(matmul(x, w)), w)), x)"),
              ElementsAre("=36864", "=36864"));
  EXPECT_THAT(replaced_in("z = x + u\noutput(z)\ny = x * u"), ::testing::UnorderedElementsAre("=x", "=u"));

  const ScopedVariable disabled("MESHFUSE_DISABLE", "in_place");
  EXPECT_THAT(replaced_in("y = softmax(x, 1)"), ElementsAre());
}

TEST(OnDemand, WhatOtherThreadsOrLaterStepsReadIsNotWrittenOver) {
  for (const char* body :
       {"y = x + transpose(x, 0, 1)", "y = flip(x, [1])",
        "z = transpose(x, 0, 1)\noutput(z, order=[0, 1])\ny = sum(u)", "y = x - slice(x, 0, 0, 1)",
        "y = matmul(exp(x), x)", "y = cast(x, f16)",
        "y = x - gather(x, 1, cast(gt(slice(u, 1, 0, 1), 0), i64)) - sum(x, 1, keepdim=True)"})
    EXPECT_THAT(replaced_in(body), ElementsAre()) << body;
}

TEST(OnDemand, AnOverwrittenInputStays) {
  EXPECT_THAT(events_of(R"(
x = input(f32, [4, 4])
w = input(f32, [4, 4])
y = matmul(x, w)
output(y, into=x)
)"),
              ElementsAre("+64", "-w", "-64"));
}

TEST(OnDemand, BadArgumentsAreNamed) {
  const Executor executor(read_program("x = input(f32, [4, 4])\ny = matmul(x, x)\noutput(y)"), emulator());
  const DeviceTensor x = upload(executor.device(), counting({4, 4}));
  EXPECT_THAT(error_of([&] { OnDemandCall(executor, {{"x", x}}, {{"y", x}}); }),
              HasSubstr("only the layout of output 'y'"));

  struct Fixed : BlockSource {
    void* address = nullptr;
    void* acquire(int /*block*/) override { return address; }
    void release(int /*block*/) noexcept override {}
  } source;
  OnDemandCall call(executor, {{"x", x}});
  const auto error_with = [&](std::vector<const void*> inputs) {
    return error_of([&] { call.run(inputs, source); });
  };
  float* second = static_cast<float*>(x.data) + 1;
  EXPECT_THAT(error_with({}), HasSubstr("has 1 inputs, but was given 0"));
  EXPECT_THAT(error_with({nullptr}), HasSubstr("input 'x' has elements, but its data is null"));
  EXPECT_THAT(error_with({second}),
              HasSubstr("input 'x' was bound 0 bytes past a multiple of 32, and now lies 4"));
  EXPECT_THAT(error_with({x.data}), HasSubstr("has no memory for 64 bytes"));
  source.address = second;
  EXPECT_THAT(error_with({x.data}), HasSubstr("not aligned to 32 bytes"));
}

void check_on_demand_ranks(const std::string& program, const ExecutorOptions& options = {}) {
  for (int seed = 0; seed < 3; ++seed) {
    const ScopedVariable order("MESHFUSE_EMULATOR_SEED", std::to_string(seed));
    const auto run_rank = [&](const Communicator& communicator) {
      ScribbledCall scribbled(Executor(read_program(program), communicator, options));
      scribbled.run();
      scribbled.run();
    };
    run_in_process(4, run_rank, {.device = harness::test_device()});
  }
}

TEST(RanksOnDemand, BlocksOutlastTheCommunicationStreamsWork) {
  for (const std::string_view program : kOverlappedPrograms) check_on_demand_ranks(std::string(program));
}

TEST(RanksOnDemand, RingsAndKernelsReachTheirPeers) {
  const ScopedVariable forced("MESHFUSE_FORCE", "fused_collectives,chunked_matmuls");
  for (const std::string_view program : {kChunkedMlp, kSumThenNorm})
    check_on_demand_ranks(on_mesh(2, 2, program), {.peer_memory = true});
}

TEST(EmulatedRanksOnDemand, AllEndWhenOneIsOutOfMemory) {
  struct Exhausted : ScribbledCall {
    using ScribbledCall::ScribbledCall;
    bool is_short = false;
    void* acquire(int block) override {
      if (is_short && events.size() > 4) throw std::bad_alloc();
      return ScribbledCall::acquire(block);
    }
  };
  const auto run_rank = [](const Communicator& communicator) {
    Exhausted call(Executor(read_program(kPrefetchedLayers), communicator));
    call.is_short = communicator.rank() == 2;
    if (call.is_short) {
      EXPECT_THROW(call.run(), std::bad_alloc);
    } else {
      EXPECT_THAT(error_of([&] { call.run(); }), HasSubstr("bad_alloc"));
    }
  };
  run_in_process(4, run_rank, {.device = emulator()});
}

void scale_on_host(const float* x, double factor, float* y, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) y[i] = x[i] * static_cast<float>(factor);
}

TEST(EmulatedRanksOnDemand, ADelegatedStepMakesItsResultsBesideCollectives) {
  const auto scale = [](const ExternalCall& call) {
    const ExternalTensor& x = call.operands[0];
    scale_on_host(static_cast<float*>(x.data), std::get<double>(call.operands[1].number.value()),
                  static_cast<float*>(call.results[0].data), x.shape[0] * x.shape[1]);
  };
  const ExternalOp op({.name = "scale", .rule = "ab,->ab", .run = scale, .reference = scale});
  Fusion f;
  const Mesh mesh = f.mesh({{"d", 2}});
  const Tensor x = f.input("x", DType::F32, {8, 16}, {.shard = {mesh["d"], replicated}});
  const Tensor v = f.input("v", DType::F32, {16, 16}, {.shard = {mesh["d"], replicated}});
  const Tensor whole = reshard(v, {replicated, replicated});
  f.output("y", matmul(reshard(op({x, 3.0})[0], {replicated, replicated}), whole));
  f.output("z", op({v, 2.0})[0], {.into = v});

  struct Delegate : ScribbledCall {
    using ScribbledCall::ScribbledCall;
    void run_step(int position, std::span<const Number> numbers, std::span<void*> results) override {
      const DelegatedStep& step = call.delegated_steps()[position];
      const BlockView& operand = step.operands[0].value();
      results[0] = acquire(step.results[0].block);
      scale_on_host(static_cast<float*>(addresses[operand.block]) + operand.offset,
                    std::get<double>(numbers[0]), static_cast<float*>(results[0]),
                    operand.shape[0] * operand.shape[1]);
    }
  };
  const ScopedVariable written_order("MESHFUSE_DISABLE", "reordering,grouping");
  const auto run_rank = [&](const Communicator& communicator) {
    const Executor executor(f, communicator);
    EXPECT_TRUE(uses_two_streams(executor.planner().describe()));
    Delegate delegate(executor, [](const ExternalOpDefinition&) { return true; });
    EXPECT_EQ(delegate.call.delegated_steps().size(), 2);  // `z` goes by way of a temporary
    delegate.run();
  };
  run_in_process(2, run_rank, {.device = emulator()});
}

}  // namespace
}  // namespace meshfuse
