// A box gives each variable a range. Interval arithmetic then bounds an expression over the whole box, and
// where that is too loose to answer, the box is cut in two along the variable that widens the bound most.
//
// Is `256 * block + thread` below 1,000 wherever it is tested to be, for 4 blocks of 256 threads?
//
//   block 0-3, thread 0-255   index 0-1023     too loose; `block` adds the most, so cut that
//   block 0-1, then block 2   index 0-767      inside
//   block 3, thread 0-255     index 768-1023   too loose; cut `thread`, and so on to:
//   block 3, thread 0-231     inside           block 3, thread 232-255: the test fails throughout
//
// Only the boxes on the border are cut, so the work grows with the logarithm of the sizes.
#include "symbolic/box_search.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <numbers>

#include "symbolic/interval.h"

namespace meshfuse {
namespace {

using Kind = Expr::Kind;
using Box = std::vector<Interval>;  ///< by variable

constexpr int kBoxesInProof = 600;
constexpr int kBoxesInCount = 160;
constexpr int kSamples = 512;
/// A share below this is told by so few of those samples that it may be off by half, so more are taken.
constexpr double kRareShare = 0.2;
constexpr int kSamplesOfRareShare = 8192;

double length_of(Interval range) { return static_cast<double>(range.max) - static_cast<double>(range.min); }

double volume_of(const Box& box) {
  double volume = 1;
  for (const Interval& range : box) volume *= std::max(length_of(range) + 1, 0.0);
  return volume;
}

/// Expressions as a flat list of nodes, operands first, with the call's sizes filled in.
class BoxProgram {
 public:
  BoxProgram(const UniformValue& value_of, std::span<const Expr> shortened)
      : value_of_(value_of), shortened_(shortened) {}

  int add(const Expr& e) {
    if (const auto found = nodes_by_expr_.find(e); found != nodes_by_expr_.end()) return found->second;
    Node node{e.kind()};
    if (e.is_uniform()) {
      node = {Kind::Constant, value_of_(e)};
    } else if (e.kind() == Kind::Symbol) {
      node.number = std::ssize(whole_);
      whole_.push_back({0, value_of_(e.extent()) - 1 - std::ranges::count(shortened_, e)});
    } else if (e.kind() == Kind::Sum) {
      node.number = e.offset();
      for (const Term& term : e.terms()) node.operands.push_back({add(term.monomial), term.coefficient});
    } else {
      for (const Expr& operand : e.operands()) node.operands.push_back({add(operand), 1});
    }
    nodes_.push_back(std::move(node));
    ranges_.emplace_back();
    return nodes_by_expr_[e] = static_cast<int>(nodes_.size()) - 1;
  }

  const Box& whole() const { return whole_; }
  void run(const Box& box) {
    for (size_t i = 0; i < nodes_.size(); ++i) ranges_[i] = range_of(nodes_[i], box);
  }
  /// In the box of the last run.
  Interval operator[](int node) const { return ranges_[node]; }

  /// The two halves of that box, for a node that has more than one value in it.
  std::pair<Box, Box> cut(const Box& box, int node) const {
    while (nodes_[node].kind != Kind::Symbol) {
      node = std::ranges::max(nodes_[node].operands, {}, [&](const Operand& operand) {
               return length_of(ranges_[operand.node]) * std::fabs(static_cast<double>(operand.coefficient));
             }).node;
    }
    const int64_t variable = nodes_[node].number;
    std::pair halves{box, box};
    halves.first[variable].max = box[variable].min + (box[variable].max - box[variable].min) / 2;
    halves.second[variable].min = halves.first[variable].max + 1;
    return halves;
  }

 private:
  struct Operand {
    int node;
    int64_t coefficient;
  };
  struct Node {
    Kind kind;
    int64_t number = 0;  ///< a constant, a variable's place in the box, or a sum's offset
    std::vector<Operand> operands;
  };

  static Interval remainder(Interval a, Interval d) {
    const bool in_one_period = d.min == d.max && !is_unbounded(a.min) && !is_unbounded(a.max) &&
                               floor_div(a.min, d.min) == floor_div(a.max, d.min);
    return in_one_period ? Interval{floor_mod(a.min, d.min), floor_mod(a.max, d.min)}
                         : range_of_remainder(a, d);
  }

  Interval range_of(const Node& node, const Box& box) const {
    const auto operand = [&](size_t i) { return ranges_[node.operands[i].node]; };
    const auto truth = [](bool always, bool ever) { return Interval{always ? 1 : 0, ever ? 1 : 0}; };
    Interval total{node.number, node.number};
    switch (node.kind) {
      case Kind::Constant: break;
      case Kind::Symbol: return box[node.number];
      case Kind::Sum:
        for (const Operand& term : node.operands)
          total = range_with_term(total, ranges_[term.node], term.coefficient);
        break;
      case Kind::Product:
        total = {1, 1};
        for (const Operand& factor : node.operands) total = range_of_product(total, ranges_[factor.node]);
        break;
      case Kind::Div: return range_of_quotient(operand(0), operand(1));
      case Kind::Mod: return remainder(operand(0), operand(1));
      case Kind::Min:
        return {std::min(operand(0).min, operand(1).min), std::min(operand(0).max, operand(1).max)};
      case Kind::Max:
        return {std::max(operand(0).min, operand(1).min), std::max(operand(0).max, operand(1).max)};
      case Kind::NonNegative: return truth(operand(0).min >= 0, operand(0).max >= 0);
      case Kind::Zero:
        return truth(operand(0).min == 0 && operand(0).max == 0, operand(0).min <= 0 && operand(0).max >= 0);
    }
    return total;
  }

  const UniformValue& value_of_;
  std::span<const Expr> shortened_;
  std::vector<Node> nodes_;
  std::unordered_map<Expr, int> nodes_by_expr_;
  Box whole_;
  std::vector<Interval> ranges_;
};

/// The share of the boxes' points at which a node holds. Multiples of an irrational number spread evenly over
/// the boxes, and over the period of any pattern in them.
double sampled_share(BoxProgram& program, int condition, const std::deque<Box>& boxes, int most_samples) {
  std::vector<double> ends;
  for (const Box& box : boxes) ends.push_back(volume_of(box) + (ends.empty() ? 0 : ends.back()));
  const bool takes_all = ends.back() <= most_samples;
  const int samples = takes_all ? static_cast<int>(ends.back()) : most_samples;
  int held = 0;
  Box point;
  for (int i = 0; i < samples; ++i) {
    const double position =
        takes_all ? i : std::floor(std::fmod((i + 0.5) * std::numbers::phi, 1.0) * ends.back());
    const size_t box =
        std::min<size_t>(std::ranges::upper_bound(ends, position) - ends.begin(), boxes.size() - 1);
    double rest = position - (box == 0 ? 0 : ends[box - 1]);
    point = boxes[box];
    for (Interval& range : point) {
      const double length = length_of(range) + 1;
      range.min = range.max = range.min + static_cast<int64_t>(std::fmod(rest, length));
      rest = std::floor(rest / length);
    }
    program.run(point);
    held += static_cast<int>(program[condition].min);
  }
  return static_cast<double>(held) / samples;
}

double share_of_one(const Expr& condition, const UniformValue& value_of, std::span<const Expr> shortened) {
  BoxProgram program(value_of, shortened);
  const int holds = program.add(condition);
  const double whole = volume_of(program.whole());
  if (whole == 0) return 0;
  double held = 0;
  std::deque<Box> open{program.whole()};
  for (int budget = kBoxesInCount; budget > 0 && !open.empty(); --budget, open.pop_front()) {
    program.run(open.front());
    if (program[holds].min == 1) {
      held += volume_of(open.front());
    } else if (program[holds].max == 1) {
      auto [low, high] = program.cut(open.front(), holds);
      open.push_back(std::move(low));
      open.push_back(std::move(high));
    }
  }
  double undecided = 0;
  for (const Box& box : open) undecided += volume_of(box);
  double share = open.empty() ? 0 : sampled_share(program, holds, open, kSamples);
  if (0 < share && share < kRareShare) share = sampled_share(program, holds, open, kSamplesOfRareShare);
  return (held + (undecided * share)) / whole;
}

}  // namespace

RangeVerdict check_range(const Expr& e, const Expr& condition, Interval allowed,
                         const UniformValue& value_of) {
  BoxProgram program(value_of, {});
  const int value = program.add(e), wanted = program.add(condition);
  if (volume_of(program.whole()) == 0) return {.proved = true};
  std::vector<Box> open{program.whole()};
  for (int budget = kBoxesInProof; !open.empty(); --budget) {
    if (budget == 0) return {};
    const Box box = std::move(open.back());
    open.pop_back();
    program.run(box);
    const Interval range = program[value];
    if (program[wanted].max == 0 || (allowed.min <= range.min && range.max <= allowed.max)) continue;
    const bool all_outside = range.max < allowed.min || range.min > allowed.max;
    if (all_outside && program[wanted].min == 1) {
      Box corner = box;
      for (Interval& variable : corner) variable.max = variable.min;
      program.run(corner);
      return {.counterexample = program[value].min};
    }
    auto [low, high] = program.cut(box, all_outside ? wanted : value);
    open.push_back(std::move(low));
    open.push_back(std::move(high));
  }
  return {.proved = true};
}

double share_where(const Expr& condition, const UniformValue& value_of, std::span<const Expr> shortened) {
  // Conjuncts that share no variable are independent, and each has a far shorter border than all together.
  struct Part {
    Expr condition;
    std::vector<Expr> variables;
  };
  std::vector<Part> parts;
  for (const Expr& conjunct : conjuncts_of(condition)) {
    Part joined{conjunct, symbols_of(conjunct)};
    std::erase_if(joined.variables, [](const Expr& symbol) { return symbol.is_uniform(); });
    std::erase_if(parts, [&](const Part& other) {
      if (std::ranges::find_first_of(joined.variables, other.variables) == joined.variables.end())
        return false;
      joined.condition = both(joined.condition, other.condition);
      joined.variables.insert(joined.variables.end(), other.variables.begin(), other.variables.end());
      return true;
    });
    parts.push_back(std::move(joined));
  }
  double share = 1;
  for (const Part& part : parts) share *= share_of_one(part.condition, value_of, shortened);
  return share;
}

}  // namespace meshfuse
