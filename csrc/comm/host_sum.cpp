#include "comm/host_sum.h"

#include <cstdint>

#include "device/half.h"
#include "support/check.h"

namespace meshfuse {
namespace {

template <typename Element, typename Sum = Element>
void add_up(std::span<const std::byte* const> addends, std::byte* target, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    auto sum = static_cast<Sum>(reinterpret_cast<const Element*>(addends[0])[i]);
    for (const std::byte* addend : addends.subspan(1)) {
      sum += static_cast<Sum>(reinterpret_cast<const Element*>(addend)[i]);
    }
    reinterpret_cast<Element*>(target)[i] = static_cast<Element>(sum);
  }
}

}  // namespace

void check_summable(DType dtype) {
  if (size_of(dtype) < (is_floating(dtype) ? 2 : 4)) internal_error("no collective sums {}", name_of(dtype));
}

void host_sum(std::span<const std::byte* const> addends, std::byte* target, std::size_t count, DType dtype) {
  check_summable(dtype);
  switch (dtype) {
    case DType::F64: return add_up<double>(addends, target, count);
    case DType::F32: return add_up<float>(addends, target, count);
    case DType::F16: return add_up<Half, float>(addends, target, count);
    case DType::BF16: return add_up<BFloat16, float>(addends, target, count);
    case DType::I64: return add_up<std::uint64_t>(addends, target, count);  // unsigned, to wrap around
    default: return add_up<std::uint32_t>(addends, target, count);
  }
}

}  // namespace meshfuse
