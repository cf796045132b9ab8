#include "support/target.h"

#include "support/check.h"

namespace meshfuse {

Target Target::named(std::string_view arch) {
  struct Known {
    int capability, multiprocessors, shared_kib;
  };
  static constexpr std::array<Known, 11> kKnown{{{75, 40, 64},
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
  std::string names;
  for (const Known& known : kKnown) {
    const Target target{.compute_capability = known.capability,
                        .multiprocessors = known.multiprocessors,
                        .max_shared_bytes = known.shared_kib * 1024,
                        .max_vector_bytes = known.capability >= 100 ? 32 : 16};
    if (target.arch() == arch) return target;
    names += " " + target.arch();
  }
  fail("unknown architecture '{}'; the known ones are{}", arch, names);
}

}  // namespace meshfuse
