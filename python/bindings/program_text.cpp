#include "meshfuse/program_text.h"

#include <nanobind/stl/filesystem.h>

#include "bindings.h"

namespace meshfuse::python {

void bind_program_text(nb::module_& m) {
  using ExternalOps = std::vector<ExternalOp>;
  m.def(
      "read_program",
      [](std::string_view text, const ScalarValues& defaults, const std::string& file_name,
         const ExternalOps& ops) { return read_program(text, {file_name, defaults, ops}); },
      "text"_a, "defaults"_a = ScalarValues(), "file_name"_a = ReadOptions().file_name,
      "external_ops"_a = nb::tuple(), WithoutGil());
  m.def(
      "read_program_file",
      [](const std::filesystem::path& path, const ScalarValues& defaults, const ExternalOps& ops) {
        return read_program_file(path, defaults, ops);
      },
      "path"_a, "defaults"_a = ScalarValues(), "external_ops"_a = nb::tuple(), WithoutGil());
  m.def("write_program", &write_program, "fusion"_a);
}

}  // namespace meshfuse::python
