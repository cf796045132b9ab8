#include "symbolic/expr_node.h"

#include <atomic>

#include "meshfuse/interrupt.h"
#include "support/fork.h"
#include "symbolic/integer.h"
#include "symbolic/interval.h"

namespace meshfuse {
namespace {

using Kind = Expr::Kind;

size_t mix(size_t seed, size_t value) {
  size_t h = (seed ^ value) * 0x9e3779b97f4a7c15ULL;
  h ^= h >> 29;
  return h * 0xbf58476d1ce4e5b9ULL + seed;
}

Interval range_of(const ExprNode& node) {
  const Interval a = node.operands.front().range();
  const Interval b = node.operands.back().range();
  switch (node.kind) {
    case Kind::Sum: {
      Interval total{node.offset, node.offset};
      for (size_t i = 0; i < node.operands.size(); ++i)
        total = range_with_term(total, node.operands[i].range(), node.coefficients[i]);
      return total;
    }
    case Kind::Product: {
      Interval total{1, 1};
      for (const Expr& factor : node.operands) total = range_of_product(total, factor.range());
      return total;
    }
    case Kind::Div: return range_of_quotient(a, b);
    case Kind::Mod: return range_of_remainder(a, b);
    case Kind::Min: return {std::min(a.min, b.min), std::min(a.max, b.max)};
    case Kind::Max: return {std::max(a.min, b.min), std::max(a.max, b.max)};
    default: return {0, 1};
  }
}

/// `hash` goes by the names of symbols, so it is the same for the indices of every kernel of one shape.
size_t table_key(const ExprNode& node) {
  size_t key = node.hash;
  for (const Expr& operand : node.operands)
    key = mix(key, operand.constant() ? 0 : ExprNode::of(operand)->serial);
  return key;
}

/// Holds nodes weakly, so that an expression dies with its last user.
class InternTable {
 public:
  /// Never destroyed: expressions in static storage may outlive any order of destruction.
  static InternTable& instance() {
    static auto* table = new InternTable;
    return *table;
  }

  std::shared_ptr<const ExprNode> find_or_add(ExprNode&& node) {
    const size_t key = table_key(node);
    const std::scoped_lock lock(mutex_);
    for (auto [it, end] = entries_.equal_range(key); it != end; ++it) {
      const ExprNode& other = *it->second.node;
      if (other.kind == node.kind && other.offset == node.offset && other.operands == node.operands &&
          other.coefficients == node.coefficients) {
        if (auto alive = it->second.owner.lock()) return alive;
      }
    }
    std::shared_ptr<const ExprNode> added(new ExprNode(std::move(node)), [](const ExprNode* dying) {
      instance().forget(dying);
      delete dying;
    });
    entries_.emplace(key, Entry{added.get(), added});
    return added;
  }

 private:
  struct Entry {
    const ExprNode* node;
    std::weak_ptr<const ExprNode> owner;
  };

  void forget(const ExprNode* node) {
    const std::scoped_lock lock(mutex_);
    auto it = entries_.equal_range(table_key(*node)).first;
    while (it->second.node != node) ++it;
    entries_.erase(it);
  }

  ForkSafeMutex mutex_;
  std::unordered_multimap<size_t, Entry> entries_;
};

// Made while the library loads, so that no fork finds a thread halfway through making it.
[[maybe_unused]] const InternTable& kTableAtLoad = InternTable::instance();

std::uint64_t next_serial() {
  static std::atomic<std::uint64_t> serial = 0;
  return ++serial;
}

}  // namespace

Expr ExprNode::intern(Kind kind, std::vector<Expr> operands, std::vector<int64_t> coefficients,
                      int64_t offset) {
  check_interrupt();  // every stage of planning comes through here, so few need a check of their own
  ExprNode node{.kind = kind,
                .operands = std::move(operands),
                .coefficients = std::move(coefficients),
                .offset = offset};
  node.range = range_of(node);
  if (node.range.min == node.range.max && !is_unbounded(node.range.min)) return node.range.min;
  node.hash = mix(static_cast<size_t>(kind), offset);
  for (const Expr& operand : node.operands) {
    node.hash = mix(node.hash, operand.hash());
    node.uniform = node.uniform && operand.is_uniform();
    if (!operand.node_) continue;
    node.symbol_bits |= operand.node_->symbol_bits;
    node.tree_size = static_cast<std::uint8_t>(std::min(node.tree_size + operand.node_->tree_size, 255));
  }
  for (const int64_t coefficient : node.coefficients) node.hash = mix(node.hash, coefficient);
  node.serial = next_serial();
  Expr result;
  result.node_ = InternTable::instance().find_or_add(std::move(node));
  return result;
}

Expr ExprNode::make_symbol(std::string name, Interval range, bool uniform, const Expr& extent) {
  ExprNode node{
      .name = std::move(name), .extent = extent, .range = range, .uniform = uniform, .serial = next_serial()};
  node.hash = mix(std::hash<std::string>{}(node.name), extent.hash());
  node.symbol_bits = std::uint64_t{1} << (node.serial % 64);
  Expr result;
  result.node_ = std::make_shared<const ExprNode>(std::move(node));
  return result;
}

bool precedes(const Expr& a, const Expr& b) {
  if (a.hash() != b.hash()) return a.hash() < b.hash();
  const auto serial = [](const Expr& e) { return e.constant() ? 0 : ExprNode::of(e)->serial; };
  return serial(a) < serial(b);
}

Expr Expr::parameter(std::string name, Interval range) {
  return ExprNode::make_symbol(std::move(name), range, true, 0);
}

Expr Expr::variable(std::string name, const Expr& extent) {
  const int64_t top = extent.range().max;
  const Interval range{0, is_unbounded(top) ? kUnbounded : std::max<int64_t>(top - 1, 0)};
  return ExprNode::make_symbol(std::move(name), range, false, extent);
}

Expr::Kind Expr::kind() const { return node_ ? node_->kind : Kind::Constant; }
bool Expr::is_uniform() const { return !node_ || node_->uniform; }
Interval Expr::range() const { return node_ ? node_->range : Interval{constant_, constant_}; }
const std::string& Expr::name() const { return node_->name; }
const Expr& Expr::extent() const { return node_->extent; }
std::span<const Expr> Expr::operands() const { return node_ ? node_->operands : std::span<const Expr>(); }
int64_t Expr::offset() const { return node_ ? node_->offset : constant_; }
int64_t Expr::value() const {
  if (node_) internal_error("{} is used as a constant", to_string(*this));
  return constant_;
}
size_t Expr::hash() const { return node_ ? node_->hash : mix(1, constant_); }

std::vector<Term> Expr::terms() const {
  if (!node_) return {};
  if (node_->kind != Kind::Sum) return {{1, *this}};
  std::vector<Term> terms;
  terms.reserve(node_->operands.size());
  for (size_t i = 0; i < node_->operands.size(); ++i)
    terms.push_back({node_->coefficients[i], node_->operands[i]});
  return terms;
}

}  // namespace meshfuse
