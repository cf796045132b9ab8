#include "meshfuse/device_tensor.h"

#include <array>

#include "support/check.h"

namespace meshfuse {
namespace {

// DLPack's type codes, in the order of DType. Its 0.6 header lacks those of bool (6) and fp8 (10, 12).
constexpr auto kDLPackCodes = std::to_array<std::uint8_t>(
    {kDLFloat, kDLFloat, kDLFloat, kDLBfloat, 10, 12, kDLInt, kDLInt, kDLInt, kDLInt, kDLUInt, 6});
static_assert(kDLPackCodes.size() == static_cast<size_t>(DType::Bool) + 1);

}  // namespace

DLDataType to_dlpack(DType dtype) {
  return {kDLPackCodes[static_cast<size_t>(dtype)], static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

std::optional<DType> from_dlpack(DLDataType dtype) {
  for (size_t i = 0; i < kDLPackCodes.size(); ++i) {
    const auto candidate = static_cast<DType>(i);
    if (dtype.code == kDLPackCodes[i] && dtype.bits == 8 * size_of(candidate) && dtype.lanes == 1)
      return candidate;
  }
  return std::nullopt;
}

DLDevice to_dlpack(const Device& device) {
  return {device.kind() == DeviceKind::Cuda ? kDLCUDA : kDLCPU, device.ordinal()};
}

DeviceTensor::operator DLTensor() const {
  if (!strides.empty() && strides.size() != shape.size()) {
    fail("a tensor of {} dims has {} strides", shape.size(), strides.size());
  }
  return {.data = data,
          .device = device,
          .ndim = static_cast<int>(shape.size()),
          .dtype = to_dlpack(dtype),
          .shape = const_cast<std::int64_t*>(shape.data()),
          .strides = strides.empty() ? nullptr : const_cast<std::int64_t*>(strides.data()),
          .byte_offset = 0};
}

}  // namespace meshfuse
