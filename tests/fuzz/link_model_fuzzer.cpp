#include <cstdint>
#include <cstdlib>

#include "meshfuse/error.h"
#include "meshfuse/link_model.h"

/// Any text is refused with an Error, or else is a model whose own text can be read again.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, size_t size) {
  meshfuse::LinkModel links;
  try {
    links = meshfuse::read_link_model({reinterpret_cast<const char*>(data), size});
  } catch (const meshfuse::Error&) {
    return 0;
  }
  const meshfuse::LinkModel again = meshfuse::read_link_model(meshfuse::write_link_model(links));
  if (again.collectives.size() != links.collectives.size() || again.matmul_flops != links.matmul_flops)
    std::abort();
  return 0;
}
