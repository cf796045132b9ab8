#include "support/dtype.h"

#include <array>

namespace meshfuse {
namespace {

struct DTypeFacts {
  std::string_view name;
  int bytes;
};

constexpr std::array<DTypeFacts, 12> kDTypes{{{"f64", 8},
                                              {"f32", 4},
                                              {"f16", 2},
                                              {"bf16", 2},
                                              {"f8e4m3", 1},
                                              {"f8e5m2", 1},
                                              {"i64", 8},
                                              {"i32", 4},
                                              {"i16", 2},
                                              {"i8", 1},
                                              {"u8", 1},
                                              {"bool", 1}}};

}  // namespace

std::string_view name_of(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).name; }

std::optional<DType> dtype_named(std::string_view name) {
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    if (kDTypes[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

int size_of(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).bytes; }

bool is_floating(DType dtype) { return dtype <= DType::F8E5M2; }

}  // namespace meshfuse
