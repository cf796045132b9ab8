#include "compile/signature.h"

#include <algorithm>

#include "support/check.h"

namespace meshfuse::compile {

void Signature::set_view(const Argument& a, const int64_t* extents, const int64_t* strides) {
  values[a.given_index()] = 1;
  int64_t dense = 1;
  for (int dim = a.rank - 1; dim >= 0; --dim) {
    values[a.extent_index(dim)] = extents[dim];
    values[a.stride_index(dim)] = strides != nullptr ? strides[dim] : dense;
    if (extents[dim] < 0) fail("{} has the negative extent {}", a.label(), extents[dim]);
    if (__builtin_mul_overflow(dense, std::max<int64_t>(extents[dim], 1), &dense)) {
      fail("the size of {} overflows 64 bits", a.label());
    }
  }
}

void Signature::set_address(const Argument& a, std::uintptr_t address) {
  const auto misalignment = static_cast<int64_t>(address % kWidestAccess);
  if ((misalignment & (a.element_bytes - 1)) != 0) {
    fail("{} is at address {:#x}, but its {} elements must be aligned to {} bytes", a.label(), address,
         name_of(a.dtype), a.element_bytes);
  }
  values[a.misalignment_index()] = misalignment;
}

void Signature::copy_argument(const Argument& from, const Argument& to) {
  std::copy_n(values.begin() + from.first_value, from.value_count(), values.begin() + to.first_value);
}

}  // namespace meshfuse::compile
