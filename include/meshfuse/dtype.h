#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>

#include "meshfuse/export.h"

namespace meshfuse {

/// Element types. `F8E4M3` is PyTorch's `float8_e4m3fn`.
enum class DType : std::uint8_t { F64, F32, F16, BF16, F8E4M3, F8E5M2, I64, I32, I16, I8, U8, Bool };

/// A number as Python has them.
using Number = std::variant<bool, std::int64_t, double>;

/// The name that program files use, such as "bf16".
MESHFUSE_API std::string_view name_of(DType dtype);
MESHFUSE_API std::optional<DType> dtype_named(std::string_view name);
/// Bytes of one element.
MESHFUSE_API int size_of(DType dtype);
MESHFUSE_API bool is_floating(DType dtype);

}  // namespace meshfuse
