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
  const meshfuse::Fusion again = meshfuse::read_program(meshfuse::write_program(fusion));
  if (again.outputs().size() != fusion.outputs().size()) std::abort();
  return 0;
}
