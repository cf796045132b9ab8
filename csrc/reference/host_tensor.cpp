#include <cstring>

#include "meshfuse/reference.h"
#include "ops/narrow_float.h"
#include "ops/number_evaluation.h"
#include "support/check.h"

namespace meshfuse {
namespace {

template <typename T>
T load_element(const HostTensor& tensor, int64_t position) {
  T value;
  std::memcpy(&value, tensor.bytes.data() + (position * sizeof(T)), sizeof(T));
  return value;
}

template <typename T, typename Wide>
void store_element(HostTensor& tensor, int64_t position, Wide wide) {
  const auto value = static_cast<T>(wide);
  std::memcpy(tensor.bytes.data() + (position * sizeof(T)), &value, sizeof(T));
}

void check_position(const HostTensor& tensor, int64_t position) {
  if (position < 0 || position >= std::ssize(tensor.bytes) ||
      (position + 1) * size_of(tensor.dtype) > std::ssize(tensor.bytes)) {
    fail("position {} is outside a host tensor of {} bytes", position, tensor.bytes.size());
  }
}

}  // namespace

HostTensor HostTensor::zeros(DType dtype, std::vector<int64_t> shape) {
  HostTensor tensor{dtype, std::move(shape), {}};
  tensor.bytes.resize(tensor.element_count() * size_of(dtype));
  return tensor;
}

int64_t HostTensor::element_count() const {
  int64_t count = 1;
  for (const int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(count, extent, &count) || count > INT64_MAX / 8) {
      fail("a host tensor cannot have an extent of {}", extent);
    }
  }
  return count;
}

Number HostTensor::get(int64_t position) const {
  check_position(*this, position);
  switch (dtype) {
    case DType::F64: return load_element<double>(*this, position);
    case DType::F32: return double{load_element<float>(*this, position)};
    case DType::F16:
    case DType::BF16: return double{ops::decode_narrow(load_element<std::uint16_t>(*this, position), dtype)};
    case DType::F8E4M3:
    case DType::F8E5M2: return double{ops::decode_narrow(load_element<std::uint8_t>(*this, position), dtype)};
    case DType::I64: return load_element<int64_t>(*this, position);
    case DType::I32: return int64_t{load_element<std::int32_t>(*this, position)};
    case DType::I16: return int64_t{load_element<std::int16_t>(*this, position)};
    case DType::I8: return int64_t{load_element<std::int8_t>(*this, position)};
    case DType::U8: return int64_t{load_element<std::uint8_t>(*this, position)};
    case DType::Bool: return load_element<std::uint8_t>(*this, position) != 0;
  }
  internal_error("unknown dtype");
}

void HostTensor::set(int64_t position, Number value) {
  check_position(*this, position);
  const auto real = [&](DType type) { return std::get<double>(ops::convert_number(value, type)); };
  const auto narrow = [&] { return ops::encode_narrow(static_cast<float>(real(DType::F32)), dtype); };
  const auto integer = [&] { return std::get<int64_t>(ops::convert_number(value, dtype)); };
  switch (dtype) {
    case DType::F64: return store_element<double>(*this, position, real(dtype));
    case DType::F32: return store_element<float>(*this, position, real(dtype));
    case DType::F16:
    case DType::BF16: return store_element<std::uint16_t>(*this, position, narrow());
    case DType::F8E4M3:
    case DType::F8E5M2: return store_element<std::uint8_t>(*this, position, narrow());
    case DType::I64: return store_element<int64_t>(*this, position, integer());
    case DType::I32: return store_element<std::int32_t>(*this, position, integer());
    case DType::I16: return store_element<std::int16_t>(*this, position, integer());
    case DType::I8:
    case DType::U8: return store_element<std::uint8_t>(*this, position, integer());
    case DType::Bool:
      return store_element<std::uint8_t>(*this, position, std::get<bool>(ops::convert_number(value, dtype)));
  }
}

}  // namespace meshfuse
