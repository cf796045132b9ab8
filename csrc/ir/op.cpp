#include "ir/op.h"

#include <array>
#include <bit>

namespace meshfuse::ir {

bool Constant::operator==(const Constant& other) const {
  const auto* mine = std::get_if<double>(&value);
  const auto* theirs = std::get_if<double>(&other.value);
  if (mine == nullptr || theirs == nullptr) return value == other.value;
  return std::bit_cast<int64_t>(*mine) == std::bit_cast<int64_t>(*theirs);
}

std::string_view name_of(PointwiseKind kind) {
  // clang-format off
  static constexpr std::array kNames{
      "clone", "cast", "neg", "abs", "sign", "floor", "ceil", "round", "trunc", "exp", "exp2", "expm1", "log",
      "log2", "log1p", "sqrt", "rsqrt", "reciprocal", "sin", "cos", "tanh", "erf", "sigmoid", "relu", "silu",
      "gelu", "isnan", "bitwise_not", "add", "sub", "mul", "div", "floor_divide", "remainder", "fmod", "pow",
      "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_or", "bitwise_xor",
      "where", "fma"};
  // clang-format on
  static_assert(kNames.size() == static_cast<size_t>(PointwiseKind::Fma) + 1);
  return kNames.at(static_cast<size_t>(kind));
}

std::string_view name_of(ReduceKind kind) {
  static constexpr std::array kNames{"sum", "amax", "amin", "argmax", "moments", "logsumexp"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string_view name_of(CommunicationKind kind) {
  static constexpr std::array kNames{"all_gather", "reduce_scatter", "all_reduce",
                                     "all_to_all", "broadcast",      "exchange"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string_view name_of(const Op& op) {
  if (const auto* pointwise = std::get_if<Pointwise>(&op)) return name_of(pointwise->kind);
  if (const auto* reduce = std::get_if<Reduce>(&op)) return name_of(reduce->kind);
  if (const auto* communicate = std::get_if<Communicate>(&op)) return name_of(communicate->kind);
  static constexpr std::array kNames{"input",  "constant",  "scalar",  "size",    "pointwise", "arange",
                                     "rand",   "expand",    "reshape", "permute", "slice",     "cat",
                                     "gather", "index_add", "reduce",  "matmul",  "reshard",   "communicate"};
  static_assert(kNames.size() == std::variant_size_v<Op>);
  return kNames.at(op.index());
}

int field_count(ReduceKind kind) {
  switch (kind) {
    case ReduceKind::Moments: return 3;
    case ReduceKind::ArgMax:
    case ReduceKind::LogSumExp: return 2;
    default: return 1;
  }
}

}  // namespace meshfuse::ir
