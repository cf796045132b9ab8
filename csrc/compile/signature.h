#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "meshfuse/device_tensor.h"

namespace meshfuse::compile {

using std::int64_t;

/// No access is wider, so a plan depends on an address only modulo this.
inline constexpr int64_t kWidestAccess = 32;
/// Of the buffers in the workspace, and of the base that a declared offset counts from.
inline constexpr int64_t kBufferAlignment = 256;

/// An input or output of a program.
struct Argument {
  std::string name;
  bool is_output = false;
  DType dtype = DType::F32;
  DLDataType dlpack_dtype{};
  int element_bytes = 0;
  int rank = 0;
  std::optional<int> into;            ///< the input that it overwrites
  int first_value = 0;                ///< where its part of a Signature starts
  std::optional<int> overwritten_by;  ///< the output that does so

  std::string label() const { return (is_output ? "output '" : "input '") + name + "'"; }
  int value_count() const { return 2 + 2 * rank; }
  int given_index() const { return first_value; }
  int misalignment_index() const { return first_value + 1; }
  int stride_index(int dim) const { return first_value + 2 + dim; }
  int extent_index(int dim) const { return first_value + 2 + rank + dim; }
};

/// All that a call's plan depends on, as one flat key: the program's sizes, then for each argument
/// whether the caller gave it, its address modulo kWidestAccess, its strides and its local extents.
struct Signature {
  std::vector<int64_t> values;

  bool given(const Argument& a) const { return values[a.given_index()] != 0; }
  int64_t misalignment(const Argument& a) const { return values[a.misalignment_index()]; }
  std::span<const int64_t> strides(const Argument& a) const {
    return std::span(values).subspan(a.stride_index(0), a.rank);
  }
  std::span<const int64_t> extents(const Argument& a) const {
    return std::span(values).subspan(a.extent_index(0), a.rank);
  }

  /// Null `strides` are row-major.
  void set_view(const Argument& a, const int64_t* extents, const int64_t* strides);
  /// Refuses an address that is no multiple of the element's size.
  void set_address(const Argument& a, std::uintptr_t address);
  void copy_argument(const Argument& from, const Argument& to);

  bool operator==(const Signature&) const = default;
  struct Hash {
    size_t operator()(const Signature& s) const {
      return std::hash<std::string_view>()(
          {reinterpret_cast<const char*>(s.values.data()), s.values.size() * sizeof(int64_t)});
    }
  };
};

}  // namespace meshfuse::compile
