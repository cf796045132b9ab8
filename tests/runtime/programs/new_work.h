#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "meshfuse/executor.h"
#include "meshfuse/program_text.h"

// Work that never repeats itself, for the test and the benchmark of a process's memory. It is meant for
// MESHFUSE_STAND_IN=noop,blank_cubins.
namespace meshfuse {

/// Hears how many shapes or kernels have run so far.
using Progress = std::function<void(int)>;

/// Two ranks run one program at `count` different sizes, which they compare. Gives rank 0's statistics.
inline CacheStatistics run_new_shapes(const Device& device, int count, const Progress& progress) {
  const Fusion fusion = read_program(R"(
m = mesh(d=2)
rows = dim(2)
columns = dim(64)
x = input(f32, [rows, columns], shard=[d, None])
y = softmax(x, 1)
output(y, shard=[d, None])
)");
  constexpr std::int64_t kWidths = 4, kNarrowest = 32;
  constexpr std::int64_t kHeights = 32749, kHeightStride = 7919;  // primes, so that heights come in disorder
  if (count > kWidths * kHeights)
    throw Error("there are only " + std::to_string(kWidths * kHeights) + " shapes");
  CacheStatistics statistics;
  const auto run_rank = [&](const Communicator& communicator) {
    const Executor executor(fusion, communicator);
    const HostTensor largest = HostTensor::zeros(DType::F32, {kHeights, kWidths * kNarrowest});
    DeviceTensor x = upload(device, largest), y = upload(device, largest);
    for (int i = 0; i < count; ++i) {
      const std::int64_t own_rows = 1 + i * kHeightStride % kHeights,
                         columns = (1 + i % kWidths) * kNarrowest;
      x.shape = y.shape = {own_rows, columns};
      x.strides = y.strides = {columns, 1};
      executor.run_into({{"x", x}}, {{"y", y}}, {.sizes = {{"rows", 2 * own_rows}}});
      if (communicator.rank() == 0) progress(i + 1);
    }
    if (communicator.rank() == 0) statistics = executor.statistics();
  };
  run_in_process(2, run_rank, {.device = device});
  return statistics;
}

/// Runs `count` programs once each, whose kernels differ in a constant.
inline void run_new_kernels(const Device& device, int count, const Progress& progress) {
  const DeviceTensor x = upload(device, HostTensor::zeros(DType::F32, {4}));
  for (int i = 0; i < count; ++i) {
    const std::string text = "x = input(f32, [4])\ny = x + " + std::to_string(i) + ".5\noutput(y, into=x)";
    Executor(read_program(text), device).run_into({{"x", x}}, {});
    progress(i + 1);
  }
}

}  // namespace meshfuse
