#pragma once

#include <cstddef>

#include "runtime/size_inference.h"

namespace meshfuse {

/// One call's tensors and sizes, in the program's own order.
struct CallArguments {
  compile::Signature signature;
  std::vector<std::byte*> addresses;  ///< by argument: of its first element
};

/// Checks a caller's tensors against the program's declarations, and finds the sizes. Local shapes
/// are checked later, once for each signature.
class ArgumentReader {
 public:
  ArgumentReader(const compile::Program& program, int rank, const Device& device);

  /// Allocates nothing when `call` has been read into before.
  void read(const TensorArguments& inputs, const TensorArguments& outputs, const SizeValues& sizes,
            CallArguments& call) const;
  bool holds_input(int position) const { return holds_input_[position]; }

 private:
  void read_tensors(std::span<const NamedTensor> tensors, bool are_outputs, CallArguments& call) const;
  void check_type(const compile::Argument& argument, const DLTensor& tensor) const;

  const compile::Program& program_;
  int rank_;
  DLDevice device_;
  std::vector<bool> holds_input_;
  SizeInference size_inference_;
};

}  // namespace meshfuse
