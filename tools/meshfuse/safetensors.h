#pragma once

#include <iosfwd>
#include <span>
#include <string>

#include "meshfuse/reference.h"

namespace meshfuse::command {

/// Those of `names` that the file has. Its other tensors are not read, and may be of any dtype.
HostTensors read_safetensors(std::istream& file, std::span<const std::string> names);

/// A file, as the parts to write one after another. They point into `header` and `tensors`.
std::vector<std::string_view> safetensors_parts(const HostTensors& tensors, std::string& header);

}  // namespace meshfuse::command
