#include "meshfuse/planner.h"

#include "bindings.h"

namespace meshfuse::python {

void bind_planner(nb::module_& m) {
  nb::enum_<EmitFormat>(m, "EmitFormat")
      .value("Cuda", EmitFormat::Cuda)
      .value("Ptx", EmitFormat::Ptx)
      .value("Cubin", EmitFormat::Cubin);
  nb::class_<EmittedKernel>(m, "EmittedKernel")
      .def_ro("name", &EmittedKernel::name)
      .def_prop_ro("code", [](const EmittedKernel& k) { return nb::bytes(k.code.data(), k.code.size()); });

  const auto rank_argument = "rank"_a = 0;
  const auto arch_argument = "arch"_a = PlanOptions().arch;
  const auto sizes_argument = "sizes"_a = SizeValues();
  nb::class_<Planner>(m, "Planner", "Answers questions about a fusion with no device, data or other rank.")
      .def(
          "__init__",
          [](Planner* self, const Fusion& fusion, bool strict, const std::optional<LinkModel>& links,
             std::optional<std::int64_t> overlap_budget, bool peer_memory,
             std::optional<std::int64_t> memory_budget) {
            new (self) Planner(
                fusion, {strict, links.value_or(LinkModel()), overlap_budget, peer_memory, memory_budget});
          },
          "fusion"_a, nb::kw_only(), "strict_communication"_a = false, "links"_a = nb::none(),
          "overlap_budget"_a = nb::none(), "peer_memory"_a = false, "memory_budget"_a = nb::none())
      .def_prop_ro("fusion", &Planner::fusion, nb::rv_policy::copy)
      .def("input_piece", &Planner::input_piece, "name"_a, rank_argument, sizes_argument)
      .def("output_piece", &Planner::output_piece, "name"_a, rank_argument, sizes_argument, WithoutGil())
      .def(
          "describe",
          [](const Planner& planner, int rank, const std::string& arch, const SizeValues& sizes,
             const std::optional<LinkModel>& links) {
            return planner.describe({rank, arch, sizes, links.value_or(LinkModel())});
          },
          rank_argument, arch_argument, sizes_argument, "links"_a = nb::none(), WithoutGil())
      .def(
          "emit",
          [](const Planner& planner, EmitFormat format, int rank, const std::string& arch,
             const SizeValues& sizes) { return planner.emit(format, {rank, arch, sizes}); },
          "format"_a, rank_argument, arch_argument, sizes_argument, WithoutGil())
      .def(
          "emit_source",
          [](const Planner& planner, int rank, const std::string& arch, const SizeValues& sizes) {
            return planner.emit_source({rank, arch, sizes});
          },
          rank_argument, arch_argument, sizes_argument, WithoutGil());
}

}  // namespace meshfuse::python
