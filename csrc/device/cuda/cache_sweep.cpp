#include "device/cuda/cache_sweep.h"

#include <array>

namespace meshfuse::cuda {
namespace {

// The L2 does not evict strictly by age, so reading just its size would leave some of its lines.
constexpr int kCacheSizesToRead = 4;
constexpr std::int64_t kBytesPerBlock = std::int64_t{256} * 16;

// It reads, because the lines that a memset leaves dirty would be written back during the timed work. The
// store never happens, since `store` is 0, but the compiler cannot know that and so keeps the load.
constexpr const char* kSweepText = R"(struct alignas(16) Words { u32 a, b, c, d; };
KERNEL(256) void sweep_cache(Global<u32> scratch, u32 store) {
  const i64 at = 4 * (256 * i64(blockIdx.x) + threadIdx.x);
  const Words words = load_global<Words>(scratch, at);
  if (((words.a ^ words.b ^ words.c ^ words.d) & store) != 0) store_global(scratch, at, store);
}
)";

}  // namespace

void sweep_cache(DeviceImpl& device, std::int64_t cache_bytes, int passes, Stream stream) {
  const KernelSource source{.name = "sweep_cache", .text = kSweepText, .block = {256, 1, 1}};
  const auto kernel = device.compile({&source, 1})[0];
  const std::int64_t blocks = kCacheSizesToRead * cache_bytes / kBytesPerBlock;
  void* scratch = device.allocate(blocks * kBytesPerBlock, stream);
  std::uint32_t store = 0;
  std::array<void*, 2> arguments{static_cast<void*>(&scratch), &store};
  for (int pass = 0; pass < passes; ++pass) kernel->launch({blocks, 1, 1}, arguments.data(), stream, {});
  device.free(scratch, stream);
}

}  // namespace meshfuse::cuda
