#include "device/compile_in_parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>

#include "support/interrupt.h"

namespace meshfuse {

std::vector<std::shared_ptr<const Kernel>> compile_in_parallel(
    std::span<const KernelSource> sources,
    const std::function<std::shared_ptr<const Kernel>(const KernelSource&)>& compile) {
  std::vector<std::shared_ptr<const Kernel>> kernels(sources.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < sources.size(); i = next++) {
      check_interrupt();
      kernels[i] = compile(sources[i]);
    }
  };
  cpu_set_t cores{};  // launchers bind each rank to a few
  sched_getaffinity(0, sizeof cores, &cores);
  HelperThreads helpers;
  for (size_t i = 1; i < std::min<size_t>(sources.size(), CPU_COUNT(&cores)); ++i) helpers.start(work);
  work();
  helpers.join();
  return kernels;
}

}  // namespace meshfuse
