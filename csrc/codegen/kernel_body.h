#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "meshfuse/dtype.h"

namespace meshfuse::codegen {

/// A kernel's statements with holes where its indices have constants. Kernels that differ only in constant
/// sizes and offsets then have one pattern, and a batch holds one copy of it:
///
///   text                                               constants
///   if (i < 250) load<f32, 4>(r, 0, global0, i * 4);   {250, 4}
///   if (i < 768) load<f32, 4>(r, 0, global0, i * 4);   {768, 4}
///   if (i < _) load<f32, 4>(r, 0, global0, i * _);     the pattern of both
struct KernelBody {
  /// In text on its way to a pattern, such a mark precedes a constant. A divisor's call has its own mark.
  static constexpr char kConstant = '\1', kDivisor = '\2', kDivision = '\3';

  /// Takes the constants out of marked text.
  void set_statements(std::string_view marked);
  /// `tabled` names the value that stands for a constant, or is empty to keep the constant.
  std::string statements(const std::function<std::string(size_t constant)>& tabled = {}) const;
  /// Marked text as it reads with its constants.
  static std::string without_marks(std::string marked);

  struct Constant {
    std::int64_t value = 0;
    bool is_divisor = false;
  };
  struct Parameter {
    std::string type, identifier;
  };
  std::string pattern;
  std::vector<Constant> constants;
  std::vector<Parameter> parameters;
  /// What it calls blockIdx.x, y and z and threadIdx.x, y and z; empty for those that it does not use.
  std::array<std::string, 6> launch_indices;
  DType index_type = DType::I32;
  bool has_barriers = false;
  std::int64_t register_words = 0;  ///< of all the arrays that it declares
};

}  // namespace meshfuse::codegen
