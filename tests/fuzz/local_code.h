#pragma once

#include <string>

namespace meshfuse::fuzz {

/// The reference evaluator knows nothing of devices, so it refuses `to_local` and `from_local`. The generator
/// puts only code between them that means the same for the whole tensor. This is that program.
std::string without_local_tensors(std::string text);

}  // namespace meshfuse::fuzz
