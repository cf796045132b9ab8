#include "meshfuse/passes.h"

#include "bindings.h"

namespace meshfuse::python {

void bind_passes(nb::module_& m) {
  nb::class_<ForwardAndBackward>(m, "ForwardAndBackward", "A program with `grad`, as two that can run apart.")
      .def_ro("forward", &ForwardAndBackward::forward)
      .def_ro("backward", &ForwardAndBackward::backward)
      .def_ro("saved", &ForwardAndBackward::saved)
      .def_ro("saved_bytes", &ForwardAndBackward::saved_bytes);
  m.def(
      "split_passes",
      [](const Fusion& fusion, std::optional<std::int64_t> saved_bytes, const SizeValues& sizes,
         const std::optional<LinkModel>& links) {
        return split_passes(fusion, {saved_bytes, sizes, links.value_or(LinkModel())});
      },
      "fusion"_a, nb::kw_only(), "saved_bytes"_a = nb::none(), "sizes"_a = SizeValues(),
      "links"_a = nb::none(), WithoutGil());
  m.def("restrict_backward", &restrict_backward, "backward"_a, "given"_a, "absent"_a);
}

}  // namespace meshfuse::python
