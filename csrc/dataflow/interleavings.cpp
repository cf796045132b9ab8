#include "dataflow/interleavings.h"

#include <algorithm>

#include "support/integers.h"

namespace meshfuse::dataflow {
namespace {

/// A run of this many bytes is a full vector by itself.
constexpr int64_t kLongRunBytes = 16;

bool differ_by_a_constant(const Access& a, const Access& b) {
  return a.tensor == b.tensor && a.is_store == b.is_store && a.mask == b.mask &&
         (a.offset - b.offset).constant().has_value();
}

/// How many accesses like this one fit between two of its runs along a root, itself included. Where the root
/// is a single run, the next one lies along the root outside it.
int64_t ways_along(const Access& access, int64_t run, const layout::Domain& domain, layout::AxisId root) {
  const layout::Axis& axis = domain[root];
  const auto at = [&](const layout::Axis& along, int64_t index) {
    return substitute(access.offset, {{along.index, index}});
  };
  if (axis.index.constant() || at(axis, run - 1) - at(axis, 0) != run - 1) return 0;
  const bool is_one_run = axis.extent == run && root > 0 && !domain[root - 1].index.constant();
  const Expr period =
      is_one_run ? at(domain[root - 1], 1) - at(domain[root - 1], 0) : at(axis, run) - at(axis, 0);
  return period.constant() && period.value() % run == 0 ? period.value() / run : 0;
}

}  // namespace

// Accesses that differ by constants are sorted by those. x[4 i], x[4 i + 1], x[4 i + 2] and x[4 i + 3] start
// 1 apart, so a run is 1, and a step along i passes 4 runs. All 4 are there, so they interleave. The first
// two alone would leave gaps, and do not.
std::vector<Interleaving> find_interleavings(std::span<const Access> accesses, const layout::Domain& domain,
                                             const Dataflow& flow) {
  std::vector<Interleaving> found;
  std::vector<bool> seen(accesses.size());
  for (int first = 0; first < std::ssize(accesses); ++first) {
    std::vector<int> alike;
    for (int other = first; other < std::ssize(accesses) && !seen[first]; ++other) {
      if (other == first || differ_by_a_constant(accesses[first], accesses[other])) alike.push_back(other);
    }
    for (const int position : alike) seen[position] = true;
    if (alike.size() < 2 || !flow.bounded_in(accesses[first].offset + accesses[first].mask).empty()) continue;
    const auto start_of = [&](size_t i) { return accesses[alike[i]].offset.offset(); };
    std::ranges::sort(alike, {}, [&](int position) { return accesses[position].offset.offset(); });
    for (size_t i = 0; i + 1 < alike.size(); ++i) {
      const Access& lead = accesses[alike[i]];
      const int64_t run = start_of(i + 1) - start_of(i);
      if (!is_power_of_two(run) || run * size_of(lead.dtype) >= kLongRunBytes) continue;
      int64_t in_step = 2;
      while (i + in_step < alike.size() && start_of(i + in_step) == start_of(i) + in_step * run) ++in_step;
      for (layout::AxisId root = domain.root_count(); root-- > 0;) {
        const int64_t ways = ways_along(lead, run, domain, root);
        if (ways < 2 || ways > in_step) continue;
        const auto members = std::span(alike).subspan(i, ways);
        found.push_back({{members.begin(), members.end()}, run});
        i += ways - 1;
        break;
      }
    }
  }
  return found;
}

}  // namespace meshfuse::dataflow
