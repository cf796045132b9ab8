#include "fuse/seams.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "support/integers.h"

namespace meshfuse::fuse {
namespace {

using dataflow::KernelProblem;
using dataflow::WrittenOut;

/// Each copy adds to the time that a kernel takes to compile, and in a reduction to its registers.
constexpr int64_t kMaxCopies = 32, kMaxCopiesOfARow = 4, kMaxCopiesOfABroadcast = 16;
constexpr int64_t kRowsOfAConvolution = 4;
/// Shorter runs leave sectors partly written, unless several of them move as one.
constexpr int64_t kVectorBytes = 16, kSectorBytes = 32, kLineBytes = 128;
/// A kernel that selects among more operands runs out of registers, however short their runs are.
constexpr size_t kMaxSelectedLoads = 8;
/// The caches serve the repeated reads of a smaller tensor.
constexpr int64_t kLargeElements = 1 << 20;

/// The constants that `e` divides the root by, for a quotient or for a remainder.
std::vector<Expr> divisors_of(const layout::Axis& root, const Expr& e, Expr::Kind kind) {
  std::vector<Expr> divisors;
  for (const Expr& part : parts_of(e)) {
    if (part.kind() == kind && depends_on(part.operands()[0], root.index) && part.operands()[1].is_uniform())
      divisors.push_back(part.operands()[1]);
  }
  return divisors;
}

/// The elements of the frame in one step of a root.
Expr elements_inside(const KernelProblem& problem, int root) {
  Expr elements = 1;
  for (int inner = root + 1; inner < problem.domain.root_count(); ++inner)
    elements = elements * problem.domain[inner].extent;
  return elements;
}

bool is_outermost(const KernelProblem& problem, int root) {
  return elements_inside(problem, -1) == elements_inside(problem, root - 1);
}

bool has_window(const KernelProblem& problem, int root) {
  return std::ranges::count(problem.segment.windows, root, &dataflow::Window::root) > 0;
}

int64_t stored_element_bytes(const KernelProblem& problem) { return size_of(problem.store_access(0).dtype); }

/// The largest size that all operands are multiples of, where that is known.
std::optional<Expr> common_size(const dataflow::Dataflow::Seams& seams) {
  const Expr unit = seams.ends.front().constant() ? Expr(1) : seams.ends.front();
  int64_t multiple = 0;
  for (const Expr& end : seams.ends) {
    const auto units = (end / unit).constant();
    if (!units || unit * *units != end) return std::nullopt;
    multiple = std::gcd(multiple, *units);
  }
  return multiple > 0 ? std::optional(unit * multiple) : std::nullopt;
}

class FactorFinder {
 public:
  FactorFinder(const KernelProblem& problem, Guards& guards) : problem_(problem), guards_(guards) {
    for (const WrittenOut& factor : problem.segment.written_out) copies_ *= factor.ways;
  }

  std::optional<WrittenOut> between_seams() {
    // One load with a mask costs little, so a pad is not worth short runs that span sectors.
    const int64_t most_bytes =
        problem_.loads_behind(problem_.all_stores()).size() > 1 ? kLineBytes : kVectorBytes;
    for (const dataflow::Dataflow::Seams& seams : problem_.flow.seams()) {
      const std::optional<Expr> size = common_size(seams);
      for (int root = 0; size && root < problem_.domain.root_count(); ++root) {
        const layout::Axis& axis = problem_.domain[root];
        for (const Expr& inner : distances_along(axis, seams.coordinate, *size)) {
          for (const Expr& ways : {seams.ends.back() / *size, axis.extent / inner}) {
            WrittenOut factor{root, ways.constant().value_or(0), inner};
            if (fits(factor, kMaxCopies) && settles(factor, seams) && has_good_runs(factor, most_bytes))
              return factor;
          }
        }
      }
    }
    return std::nullopt;
  }

  std::optional<WrittenOut> of_broadcast() {
    const std::vector<dataflow::Access> loads = large_loads();
    if (loads.empty() || !problem_.reductions.empty()) return std::nullopt;
    for (int root = problem_.domain.root_count(); root-- > 0;) {
      const layout::Axis& axis = problem_.domain[root];
      std::vector<Expr> inners = divisors_of(axis, loads.front().offset, Expr::Kind::Mod);
      std::vector<Expr> periods = divisors_of(axis, loads.front().offset, Expr::Kind::Div);
      inners.emplace_back(1);
      periods.push_back(axis.extent);
      for (const Expr& inner : inners) {
        for (const Expr& period : periods) {
          WrittenOut factor{root, ways_for((period / inner).constant().value_or(0)), inner};
          if (fits(factor, kMaxCopiesOfABroadcast) && shares(factor, loads) &&
              has_good_runs(factor, kSectorBytes))
            return factor;
        }
      }
    }
    return std::nullopt;
  }

  /// Four rows of a convolution with four taps need 7 loads, not 16.
  std::optional<WrittenOut> of_taps() {
    if (copies_ > 1 || !problem_.reductions.empty()) return std::nullopt;
    for (int root = 0; root < problem_.domain.root_count(); ++root) {
      WrittenOut factor{root, kRowsOfAConvolution, 1};
      const Expr& extent = problem_.domain[root].extent;
      // Beside a halo, each copy's loads have masks of their own, and none is shared.
      const bool is_cut = std::ranges::count(problem_.graph[problem_.iterated].shape, extent) == 0;
      if (is_cut || extent.range().max < factor.ways || has_window(problem_, root) || !halves_loads(factor))
        continue;
      const Expr has_long_rows =
          le(kLineBytes, elements_inside(problem_, root) * stored_element_bytes(problem_));
      if (guards_.holds(both(has_long_rows, le(kLargeElements, elements_inside(problem_, -1)))) &&
          guards_.holds(eq(extent % factor.ways, 0)))
        return factor;
    }
    return std::nullopt;
  }

 private:
  /// The largest tensor's first. Those of far smaller ones, such as a table of shifts, come from the caches.
  std::vector<dataflow::Access> large_loads() const {
    std::vector<dataflow::Access> loads = problem_.accesses;
    std::erase_if(loads, [](const dataflow::Access& access) { return access.is_store; });
    const auto elements = [&](const dataflow::Access& load) {
      return guards_.hint(problem_.graph[load.tensor].layout().element_count());
    };
    std::ranges::stable_sort(loads, std::greater(), elements);
    while (!loads.empty() && kMaxCopies * elements(loads.back()) < elements(loads.front())) loads.pop_back();
    return loads;
  }

  /// Whether the copies together make at most half as many loads of some tensor as they would apart.
  bool halves_loads(const WrittenOut& factor) const {
    const Expr& index = problem_.domain[factor.root].index;
    const Expr first =
        Expr::variable("part", problem_.domain[factor.root].extent / factor.ways) * factor.ways;
    std::map<ir::TensorId, std::pair<size_t, std::vector<std::pair<Expr, Expr>>>> apart_and_together;
    for (const dataflow::Access& load : problem_.accesses) {
      if (load.is_store || !depends_on(load.offset, index)) continue;
      auto& [apart, together] = apart_and_together[load.tensor];
      apart += factor.ways;
      for (int64_t way = 0; way < factor.ways; ++way) {
        const Substitution in_copy{{index, first + way}};
        const std::pair place(substitute(load.offset, in_copy), substitute(load.mask, in_copy));
        if (std::ranges::count(together, place) == 0) together.push_back(place);
      }
    }
    return std::ranges::any_of(apart_and_together, [](const auto& entry) {
      return 2 * entry.second.second.size() <= entry.second.first;
    });
  }

  /// Many repeats of a large tensor are written out in part.
  int64_t ways_for(int64_t repeats) {
    int64_t ways = std::min(repeats, kMaxCopiesOfABroadcast / copies_);
    if (ways == repeats || ways == 0) return ways;
    while (repeats % ways != 0) --ways;
    return guards_.holds(le(kLargeElements * repeats, elements_inside(problem_, -1))) ? ways : 0;
  }

  bool fits(const WrittenOut& factor, int64_t most_copies) const {
    const layout::Axis& axis = problem_.domain[factor.root];
    if (!problem_.reductions.empty()) {
      // Several rows in one thread would leave less room for each.
      if (problem_.segment.frame.reduces_innermost() && (axis.roots & problem_.reduced) == 0) return false;
      most_copies = kMaxCopiesOfARow;
    }
    return factor.ways > 1 && factor.ways <= most_copies / copies_ && !has_window(problem_, factor.root) &&
           factor.inner != 0 &&
           axis.extent / factor.inner / factor.ways * factor.ways * factor.inner == axis.extent;
  }

  /// `e` in each copy.
  std::vector<Expr> in_copies(const WrittenOut& factor, const Expr& e) const {
    const layout::Axis& axis = problem_.domain[factor.root];
    const auto variable = [](const Expr& extent) { return extent == 1 ? 0 : Expr::variable("part", extent); };
    const Expr first = variable(axis.extent / factor.inner / factor.ways) * factor.ways * factor.inner +
                       variable(factor.inner);
    std::vector<Expr> copies;
    for (int64_t way = 0; way < factor.ways; ++way)
      copies.push_back(substitute(e, {{axis.index, first + way * factor.inner}}));
    return copies;
  }

  bool settles(const WrittenOut& factor, const dataflow::Dataflow::Seams& seams) const {
    return std::ranges::all_of(in_copies(factor, seams.coordinate), [&](const Expr& coordinate) {
      return std::all_of(seams.ends.begin(), seams.ends.end() - 1,
                         [&](const Expr& end) { return lt(coordinate, end).constant().has_value(); });
    });
  }

  bool shares(const WrittenOut& factor, std::span<const dataflow::Access> loads) const {
    return std::ranges::all_of(loads, [&](const dataflow::Access& load) {
      const std::vector<Expr> offsets = in_copies(factor, load.offset);
      return load.mask == 1 && std::ranges::count(offsets, offsets.front()) == factor.ways;
    });
  }

  /// Short runs interleave, and a thread then moves at most `most_bytes` of them for each lane.
  bool has_good_runs(const WrittenOut& factor, int64_t most_bytes) {
    const Expr run = factor.inner * elements_inside(problem_, factor.root) * stored_element_bytes(problem_);
    const bool is_one_run = is_outermost(problem_, factor.root) &&
                            factor.inner * factor.ways == problem_.domain[factor.root].extent;
    if (is_one_run || guards_.holds(le(kSectorBytes, run))) return true;
    return run.constant() && is_power_of_two(run.value()) && run.value() * factor.ways <= most_bytes;
  }

  const KernelProblem& problem_;
  Guards& guards_;
  int64_t copies_ = 1;
};

/// Where the seams cut a root, with its two ends, by their places in the call at hand.
std::map<int64_t, Expr> cuts_of(const KernelProblem& problem, int root, const Guards& guards) {
  const layout::Axis& axis = problem.domain[root];
  const int64_t extent = guards.hint(axis.extent);
  std::map<int64_t, Expr> cuts{{0, 0}, {extent, axis.extent}};
  for (const dataflow::Dataflow::Seams& seams : problem.flow.seams()) {
    Substitution origin;
    for (const Expr& symbol : symbols_of(seams.coordinate)) {
      if (!symbol.is_uniform()) origin[symbol] = 0;
    }
    const Expr first = substitute(seams.coordinate, origin);
    for (const Expr& end : std::span(seams.ends).first(seams.ends.size() - 1)) {
      for (const Expr& cut : distances_along(axis, seams.coordinate, end - first)) {
        const auto is_past_in = [&](const Expr& start, const Expr& length) {
          return le(end,
                    substitute(seams.coordinate, {{axis.index, start + Expr::variable("part", length)}}));
        };
        const int64_t place = guards.hint(cut);
        if (0 < place && place < extent && is_past_in(0, cut) == 0 && is_past_in(cut, axis.extent - cut) == 1)
          cuts.emplace(place, cut);
      }
    }
  }
  return cuts;
}

bool windows_do_better(const KernelProblem& whole, std::span<const dataflow::Window> windows,
                       Guards& guards) {
  const size_t loads = whole.loads_behind(whole.all_stores()).size();
  const int root = windows.front().root;
  const Expr step_bytes = elements_inside(whole, root) * stored_element_bytes(whole);
  size_t most_loads = 0;
  Expr has_long_runs = 1, cuts_no_vector = 1;
  for (const dataflow::Window& window : windows) {
    dataflow::KernelSegment segment = whole.segment;
    segment.windows.push_back(window);
    const KernelProblem part(whole.graph, whole.memory, segment);
    if (part.stores.size() < whole.stores.size()) return true;  // in place, it need not be written
    most_loads = std::max(most_loads, part.loads_behind(part.all_stores()).size());
    has_long_runs = both(has_long_runs, le(kLineBytes, window.extent * step_bytes));
    cuts_no_vector = both(cuts_no_vector, eq(window.start * step_bytes % kSectorBytes, 0));
  }
  const bool spares_loads = 3 * most_loads <= 2 * loads && loads > 1;
  if (spares_loads && loads > kMaxSelectedLoads) return true;
  if (is_outermost(whole, root))
    return spares_loads || (loads > 0 && guards.holds(both(le(kLargeElements, elements_inside(whole, -1)),
                                                           negation(cuts_no_vector))));
  return spares_loads && guards.holds(has_long_runs);
}

}  // namespace

std::vector<Expr> distances_along(const layout::Axis& root, const Expr& coordinate, const Expr& distance) {
  if (root.index.constant() || !depends_on(coordinate, root.index)) return {};
  std::vector<Expr> distances{distance};
  for (const Expr& divisor : divisors_of(root, coordinate, Expr::Kind::Div))
    distances.push_back(distance * divisor);
  for (const Expr& part : parts_of(coordinate)) {
    for (const Term& term : part.kind() == Expr::Kind::Sum ? part.terms() : std::vector<Term>{}) {
      if (term.monomial == root.index && term.coefficient > 1 && distance % term.coefficient == 0)
        distances.push_back(distance / term.coefficient);
    }
  }
  return distances;
}

std::optional<WrittenOut> factor_to_write_out(const KernelProblem& problem, Guards& guards) {
  if (problem.stores.empty()) return std::nullopt;
  FactorFinder finder(problem, guards);
  const auto factor = problem.flow.seams().empty() ? finder.of_broadcast() : finder.between_seams();
  return factor ? factor : finder.of_taps();
}

std::vector<dataflow::Window> windows_between_seams(const KernelProblem& problem, Guards& guards) {
  if (problem.stores.empty() || !problem.reductions.empty()) return {};
  for (int root = 0; root < problem.domain.root_count(); ++root) {
    const std::map<int64_t, Expr> cuts = cuts_of(problem, root, guards);
    if (cuts.size() <= 2 || has_window(problem, root)) continue;
    std::vector<dataflow::Window> windows;
    for (auto start = cuts.begin(), end = std::next(start); end != cuts.end(); start = end++)
      windows.push_back({root, start->second, end->second - start->second});
    if (!windows_do_better(problem, windows, guards)) continue;
    // They stay in this order at every size that reuses the plan.
    for (const dataflow::Window& window : windows) guards.holds(le(0, window.extent));
    return windows;
  }
  return {};
}

}  // namespace meshfuse::fuse
