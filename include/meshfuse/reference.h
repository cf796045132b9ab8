#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "meshfuse/fusion.h"

// Plain unsharded evaluation on the host, to check results against.
namespace meshfuse {

/// A whole tensor in host memory, dense and row-major.
struct MESHFUSE_API HostTensor {
  DType dtype = DType::F32;
  std::vector<std::int64_t> shape;
  std::vector<std::byte> bytes;

  static HostTensor zeros(DType dtype, std::vector<std::int64_t> shape);
  std::int64_t element_count() const;
  /// By row-major position. Floats come as double, integers as int64_t.
  Number get(std::int64_t position) const;
  /// Converts as `cast` does.
  void set(std::int64_t position, Number value);
};

using HostTensors = std::map<std::string, HostTensor, std::less<>>;

/// Dims and scalars that are left out take their defaults.
struct ReferenceOptions {
  SizeValues sizes;
  ScalarValues scalars;
};

/// Repeatable data for every input. Inputs that are used as indices are in range.
MESHFUSE_API HostTensors random_inputs(const Fusion& fusion, std::uint64_t seed = 0,
                                       const ReferenceOptions& options = {});

/// Refuses missing and mismatched tensors, naming what was expected.
MESHFUSE_API void check_inputs(const Fusion& fusion, const HostTensors& inputs,
                               const ReferenceOptions& options = {});

/// The outputs by name. An index out of range is an Error.
MESHFUSE_API HostTensors evaluate_reference(const Fusion& fusion, const HostTensors& inputs,
                                            const ReferenceOptions& options = {});

/// How one output compares with the reference's.
struct Comparison {
  std::string name;
  bool exact = false;  ///< the program leaves this output no freedom, so every element must be equal
  std::int64_t elements = 0;
  std::int64_t mismatches = 0;
  double largest_error = 0;    ///< absolute, over the finite elements
  std::string first_mismatch;  ///< such as "[3, 7] is 0.5, expected 0.25"
};

/// One entry for each output. Sums in another order and approximate functions are allowed for.
MESHFUSE_API std::vector<Comparison> compare_with_reference(const Fusion& fusion, const HostTensors& inputs,
                                                            const HostTensors& outputs,
                                                            const ReferenceOptions& options = {});

}  // namespace meshfuse
