#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <array>

#include "comm/checked_call.h"
#include "harness/interruption.h"

// Whole programs that overlap and group their collectives, for every communicator of four ranks.
namespace meshfuse {

/// Weights are gathered a layer ahead, and the result crosses beside another product.
inline constexpr std::string_view kPrefetchedLayers = R"(
m = mesh(dp=4)
x = input(f32, [32, 64], shard=[dp, None])
w0 = input(f32, [64, 64])
w1 = input(f32, [64, 64], shard=[dp, None])
w2 = input(f32, [64, 64], shard=[dp, None])
g1 = reshard(w1, [None, None])
h0 = tanh(matmul(x, w0))
g2 = reshard(w2, [None, None])
h1 = tanh(matmul(h0, g1))
dw = reshard(matmul(transpose(x, 0, 1), h1), [dp, None])
y = matmul(h1, g2)
output(dw)
output(y)
)";

/// Small sums, two of them in a bucket, a gather and an uneven exchange, over three groupings of the ranks.
inline constexpr std::string_view kMixedCollectives = R"(
m = mesh(dp=2, tp=2)
a = input(f32, [3], partial=[dp])
b = input(f32, [4, 70], shard=[dp, None])
c = input(f32, [6, 5, 3], shard=[dp, None, None])
d = input(f32, [8, 6], partial=[tp])
e = input(bf16, [8, 16], shard=[tp, None])
f = input(f32, [5, 37], shard=[[dp, tp], None])
x = input(f32, [16, 16], shard=[dp, None])
w = input(f32, [16, 16])
ra = reshard(a, [None])
rb = reshard(sum(b, 0), [None])
rc = reshard(sum(c, 0), [None, None])
rd = reshard(d, [tp, None])
re = reshard(e, [None, None])
rf = reshard(f, [None, [dp, tp]])
y = matmul(x, w)
za = ra + 1
zb = rb + 1
zc = rc + 1
output(y)
output(za)
output(zb)
output(zc)
output(rd)
output(re)
output(rf)
)";

inline constexpr std::array kOverlappedPrograms{kPrefetchedLayers, kMixedCollectives};

inline bool uses_two_streams(const PlanDescription& plan) {
  return std::ranges::any_of(plan.steps, [](const StepDescription& step) { return step.stream != 0; });
}

/// A call of such a program.
struct OverlappedCall : CheckedCall {
  OverlappedCall(std::string_view program, const Communicator& communicator)
      : CheckedCall(program, communicator) {
    EXPECT_TRUE(uses_two_streams(call.describe())) << program;
  }
};

/// The executors take turns on the one communicator, with no wait in between.
inline void check_overlapped_programs(const Communicator& communicator) {
  OverlappedCall layers(kPrefetchedLayers, communicator), mixed(kMixedCollectives, communicator);
  const auto is_of_mixed_kinds = [](const StepDescription& step) {
    return step.kind == "exchange" && step.computes.size() > 1;
  };
  EXPECT_THAT(mixed.call.describe().steps, ::testing::Contains(::testing::Truly(is_of_mixed_kinds)));
  for (int turn = 0; turn < 3; ++turn) {
    layers.call.run();
    mixed.call.run();
  }
  layers.expect_right_outputs();
  mixed.expect_right_outputs();
}

/// On the emulator: rank 2 is stopped in the middle of a call, where the others need more of its collectives.
inline void check_failure_in_flight(const Communicator& communicator) {
  OverlappedCall layers(kPrefetchedLayers, communicator);
  const auto fails_matching = [](const std::string& pattern) {
    return ::testing::ThrowsMessage<Error>(::testing::ContainsRegex(pattern));
  };
  if (communicator.rank() == 2) {
    const ScopedInterruption interruption;  // which the first kernel, product or wait notices
    EXPECT_THROW(layers.call.run(), Interrupted);
  } else {
    EXPECT_THAT([&] { layers.call.run(); }, fails_matching("^rank ., step .*rank . gave up: .*interrupted"));
  }
  EXPECT_THAT([&] { layers.call.run(); }, fails_matching("interrupted"));
}

}  // namespace meshfuse
