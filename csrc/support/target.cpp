#include "support/target.h"

#include <fmt/format.h>

#include "support/check.h"

namespace meshfuse {
namespace {

struct KnownGpu {
  int capability, multiprocessors, shared_kib;
};
constexpr std::array<KnownGpu, 11> kKnownGpus{{{75, 40, 64},
                                               {80, 108, 163},
                                               {86, 84, 99},
                                               {87, 16, 163},
                                               {89, 142, 99},
                                               {90, 132, 227},
                                               {100, 148, 227},
                                               {103, 148, 227},
                                               {110, 20, 227},
                                               {120, 170, 99},
                                               {121, 48, 99}}};

}  // namespace

Target Target::of(int compute_capability, int multiprocessors, int max_shared_bytes) {
  // Eight is the portable size, but a cluster must fit in one group of multiprocessors, and those of a small
  // GPU or a MIG slice may have fewer.
  const int cluster_blocks = multiprocessors >= 48 ? 8 : 2;
  return {.compute_capability = compute_capability,
          .multiprocessors = multiprocessors,
          .max_shared_bytes = max_shared_bytes,
          .max_vector_bytes = compute_capability >= 100 ? 32 : 16,
          .max_cluster_blocks = compute_capability >= 90 ? cluster_blocks : 1,
          .has_async_copies = compute_capability >= 80,
          .multiplies_fp8 = compute_capability >= 89,
          .scales_rows_of_products = compute_capability == 90};
}

Target Target::named(std::string_view arch) {
  for (const KnownGpu& known : kKnownGpus) {
    const Target target = of(known.capability, known.multiprocessors, known.shared_kib * 1024);
    if (target.arch() == arch) return target;
  }
  fail("unknown architecture '{}'; the known ones are {}", arch, fmt::join(names(), " "));
}

std::vector<std::string> Target::names() {
  std::vector<std::string> names;
  names.reserve(kKnownGpus.size());
  for (const KnownGpu& known : kKnownGpus)
    names.push_back(Target{.compute_capability = known.capability}.arch());
  return names;
}

}  // namespace meshfuse
