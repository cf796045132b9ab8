#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "meshfuse/export.h"

namespace meshfuse {

namespace ops {
class Builder;
struct Access;
struct SymbolicSize;
}  // namespace ops

/// Values for a fusion's dims, by name.
using SizeValues = std::map<std::string, std::int64_t, std::less<>>;

/// An extent, stride or offset: a constant, or arithmetic on the dims of one fusion.
class MESHFUSE_API Size {
 public:
  Size() = default;
  template <std::integral T>
  Size(T value) : constant_(static_cast<std::int64_t>(value)) {}  // NOLINT(google-explicit-constructor)

  /// Nothing if it depends on a dim.
  std::optional<std::int64_t> constant() const { return symbolic_ ? std::nullopt : std::optional(constant_); }
  /// Dims missing from `sizes` take their defaults.
  std::int64_t evaluate(const SizeValues& sizes = {}) const;
  std::string to_string() const;

 private:
  friend struct ops::Access;
  std::shared_ptr<const ops::SymbolicSize> symbolic_;
  std::int64_t constant_ = 0;
};

MESHFUSE_API Size operator+(const Size& a, const Size& b);
MESHFUSE_API Size operator-(const Size& a, const Size& b);
MESHFUSE_API Size operator-(const Size& a);
MESHFUSE_API Size operator*(const Size& a, const Size& b);
/// Python's `//` and `%`. For a fraction, use `div`.
MESHFUSE_API Size operator/(const Size& a, const Size& b);
MESHFUSE_API Size operator%(const Size& a, const Size& b);
MESHFUSE_API Size smaller(const Size& a, const Size& b);
MESHFUSE_API Size larger(const Size& a, const Size& b);

}  // namespace meshfuse
