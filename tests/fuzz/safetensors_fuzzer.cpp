#include <cstdint>
#include <sstream>

#include "safetensors.h"

/// Any bytes are refused with an Error, or else give tensors whose every element can be read.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, size_t size) {
  std::istringstream file(std::string(reinterpret_cast<const char*>(data), size));
  meshfuse::HostTensors tensors;
  try {
    tensors = meshfuse::command::read_safetensors(file, std::vector<std::string>{"x", "y"});
  } catch (const meshfuse::Error&) {
    return 0;
  }
  for (const auto& [name, tensor] : tensors) {
    for (std::int64_t i = 0; i < tensor.element_count(); ++i) tensor.get(i);
  }
  return 0;
}
