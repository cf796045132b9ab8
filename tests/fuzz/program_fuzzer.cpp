#include <cstdint>
#include <cstdlib>

#include "meshfuse/program_text.h"

/// Any text is refused with an Error, or else is a program that survives being written and read again.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, size_t size) {
  meshfuse::Fusion fusion;
  try {
    fusion = meshfuse::read_program({reinterpret_cast<const char*>(data), size});
  } catch (const meshfuse::Error&) {
    return 0;
  }
  const std::string written = meshfuse::write_program(fusion);
  const meshfuse::Fusion again = meshfuse::read_program(written);
  if (again.outputs().size() != fusion.outputs().size() || meshfuse::write_program(again) != written)
    std::abort();
  return 0;
}
