// The time and memory that one rank needs to plan a transformer block on 16,384 devices, and a
// stack of blocks. The target for one block is 1 s and 200 MB.
//
//   planning_at_scale [BLOCKS]

#include <fmt/core.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <string>

#include "meshfuse/ops.h"
#include "meshfuse/planner.h"

namespace {

using namespace meshfuse;

constexpr std::int64_t kBatch = 2048, kSequence = 8192, kHeads = 64, kHeadSize = 128, kInner = 28672;
constexpr std::int64_t kHidden = kHeads * kHeadSize;

/// Llama-70B's sizes, with tensor and sequence parallelism over tp and weights sharded over dp too.
Fusion transformer(int blocks) {
  Fusion f;
  const Mesh mesh = f.mesh({{"dp", kBatch}, {"tp", 8}});
  const MeshAxis dp = mesh["dp"];
  const MeshAxis tp = mesh["tp"];
  int inputs = 0;
  const auto input = [&](const std::vector<Size>& shape, const std::vector<Shard>& shard) {
    return f.input(fmt::format("input{}", inputs++), DType::BF16, shape, {.shard = shard});
  };
  const auto widen = [&](const Tensor& x, std::int64_t size) {
    return linear(x, input({size, kHidden}, {tp, dp}));
  };
  const auto narrow = [&](const Tensor& x, std::int64_t size) {
    return linear(x, input({kHidden, size}, {dp, tp}));
  };
  const auto normed = [&](const Tensor& x) { return rms_norm(x, input({kHidden}, {}), 1e-5); };
  const auto heads = [&](const Tensor& x) {
    return transpose(reshape(widen(x, kHidden), {kBatch, kSequence, kHeads, kHeadSize}), 1, 2);
  };

  Tensor x = input({kBatch, kSequence, kHidden}, {dp, tp, replicated});
  for (int block = 0; block < blocks; ++block) {
    const Tensor n = normed(x);
    const Tensor queries = heads(n);
    const Tensor weights = softmax(matmul(queries, transpose(heads(n), 2, 3)) * 0.088, 3);
    const Tensor attention =
        reshape(transpose(matmul(weights, heads(n)), 1, 2), {kBatch, kSequence, kHidden});
    x = x + narrow(attention, kHidden);
    const Tensor h = normed(x);
    const Tensor gate = silu(widen(h, kInner));
    x = x + narrow(gate * widen(h, kInner), kInner);
  }
  f.output("y", x, {.shard = {dp, tp, replicated}});
  return f;
}

}  // namespace

int main(int argc, char** argv) {
  const int blocks = argc > 1 ? std::max(std::atoi(argv[1]), 1) : 1;
  const auto start = std::chrono::steady_clock::now();
  const PlanDescription plan = Planner(transformer(blocks)).describe({.rank = 12345});
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  fmt::print("{} block(s) on 16384 devices: {} steps in {:.3f} s, peak memory {} MB\n", blocks,
             plan.steps.size(), elapsed.count(), usage.ru_maxrss / 1000);
}
