#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <numeric>
#include <random>
#include <string>
#include <vector>

namespace meshfuse::harness {

/// Seeded choices for property tests, the same with every standard library.
class Draws {
 public:
  explicit Draws(std::uint64_t seed) : engine_(seed) {}

  /// Both ends included.
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(engine_() % static_cast<std::uint64_t>(high - low + 1));
  }
  int index(std::size_t count) { return static_cast<int>(engine_() % count); }
  bool chance(int percent) { return index(100) < percent; }
  template <typename T>
  T one_of(std::initializer_list<T> choices) {
    return *(choices.begin() + index(choices.size()));
  }
  std::vector<int> permutation(std::size_t count) {
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    for (std::size_t i = count; i > 1; --i) std::swap(order[i - 1], order[index(i)]);
    return order;
  }

 private:
  std::mt19937_64 engine_;
};

/// How many cases a property test runs: MESHFUSE_TEST_CASES, else its quick default.
inline int case_count(int quick) {
  const char* wanted = std::getenv("MESHFUSE_TEST_CASES");
  return wanted != nullptr ? std::stoi(wanted) : quick;
}

}  // namespace meshfuse::harness
