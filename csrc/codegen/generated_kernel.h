#pragma once

#include <array>
#include <string>
#include <vector>

#include "lower/kernel_parameter.h"
#include "vectorize/access_width.h"

namespace meshfuse::codegen {

/// A verified kernel, and how to launch it.
struct GeneratedKernel {
  std::string name;  ///< of the function
  /// The portable prelude and the function. A device puts its own intrinsics in front.
  std::string source;
  size_t function_start = 0;  ///< where in `source` the prelude ends
  bool synchronizes = false;  ///< has barriers or shuffles, so its threads cannot run one after another
  std::array<Expr, 3> grid;   ///< nothing is launched if one is 0
  std::array<int, 3> block{};
  int shared_bytes = 0;
  std::vector<lower::KernelParameter> parameters;
  std::vector<vectorize::AccessWidth> accesses;  ///< of global memory, in the main body
  std::vector<ir::TensorId> computes;            ///< every tensor that it evaluates, stored or not
  std::string scheduler;                         ///< such as "pointwise"
  std::vector<std::string> decisions;   ///< why each scheduler took or declined it, and its parameters
  std::string loop_domains, kernel_ir;  ///< filled only where asked for
};

}  // namespace meshfuse::codegen
