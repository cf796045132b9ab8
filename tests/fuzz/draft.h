#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "harness/draws.h"
#include "meshfuse/dtype.h"

namespace meshfuse::fuzz {

struct Extent {
  std::int64_t value = 1;  ///< under the defaults
  std::string text = std::to_string(value);
};
using Extents = std::vector<Extent>;

/// What all right implementations agree on. It decides which ops may take a value, and how it is compared.
enum class Accuracy : std::uint8_t {
  Whole,    ///< the same everywhere and without a fraction, so that short sums are exact in any order
  Exact,    ///< the same everywhere
  Rounded,  ///< the last bits are free, so only continuous ops may take it
};

struct Contents {
  Accuracy accuracy = Accuracy::Whole;
  double bound = 1;     ///< on the finite magnitudes
  bool summed = false;  ///< it may be a pending sum, which rounds differently when it is scaled
};

/// A tensor or a number of the program.
struct Value : Contents {
  std::string name;
  DType dtype = DType::F32;
  Extents shape;
  bool used = false;
  bool has_allocation = false;
  bool overwritable = false;  ///< an input whose elements lie apart

  int rank() const { return static_cast<int>(shape.size()); }
};

struct DraftMesh {
  std::string name;
  std::vector<std::string> axes;
  std::vector<int> sizes;
};

/// A program as it is written, statement by statement.
struct Draft {
  harness::Draws draws;
  std::int64_t element_limit = 0;  ///< for any one tensor
  std::string text;
  std::vector<DraftMesh> meshes;
  std::vector<Value> tensors;
  int names = 0;
  bool has_infinities = false;
  bool is_differentiated = false;
  bool tangled = false;  ///< many values of one shape meet again, which is where grouping them is hard

  std::string fresh_name(char initial);
  /// A constant, or a new dim with that default.
  Extent extent(std::int64_t value);
  /// 0, 1, a prime, a power of two or one beside it, up to `limit`.
  Extent random_extent(std::int64_t limit);
  DType random_dtype();
  /// A literal or a run-time scalar.
  Value number(bool whole);

  Value input(DType dtype, const Extents& shape);
  Value index_input(const Extents& shape);
  /// Binds `expression` to a new name. Its dtype and shape are the reader's, whose refusal is thrown.
  Value define(const std::string& expression, Contents contents);
  /// The name of `value`, which now counts as used.
  std::string use(const Value& value);

 private:
  Value declare(char initial, DType dtype, const Extents& shape, Contents contents);
};

std::int64_t element_count(const Extents& shape);
bool same_extents(const Extents& a, const Extents& b);
/// The dtype holds every whole number up to this.
double whole_range(DType dtype);
/// Whether addends of `x` can be kept in its dtype without a rounding that the reference does not model.
bool may_be_partial(const Value& x);

std::string spelled(DType dtype);
std::string list_text(const std::vector<std::string>& items);
std::string list_text(const std::vector<int>& items);
std::string shape_text(const Extents& shape);
/// A braced list is evaluated left to right, so every compiler makes the same draws.
std::string call_text(const std::string& function, const std::vector<std::string>& arguments);

}  // namespace meshfuse::fuzz
