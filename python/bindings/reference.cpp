#include "meshfuse/reference.h"

#include "exchange.h"

namespace meshfuse::python {
namespace {

/// Calls `work` without the GIL, and so on a copy of the fusion, which Python might change meanwhile.
template <class Work>
auto on_snapshot(const Fusion& fusion, const Work& work) {
  const Fusion snapshot = fusion;  // NOLINT(performance-unnecessary-copy-initialization)
  const nb::gil_scoped_release release;
  return work(snapshot);
}

}  // namespace

void bind_reference(nb::module_& m) {
  nb::class_<Comparison>(m, "Comparison")
      .def_ro("name", &Comparison::name)
      .def_ro("exact", &Comparison::exact)
      .def_ro("elements", &Comparison::elements)
      .def_ro("mismatches", &Comparison::mismatches)
      .def_ro("largest_error", &Comparison::largest_error)
      .def_ro("first_mismatch", &Comparison::first_mismatch);

  const auto sizes_argument = "sizes"_a = SizeValues();
  const auto scalars_argument = "scalars"_a = ScalarValues();
  m.def(
      "random_inputs",
      [](const Fusion& fusion, std::uint64_t seed, const SizeValues& sizes, const ScalarValues& scalars) {
        return share(random_inputs(fusion, seed, {sizes, scalars}));
      },
      "fusion"_a, "seed"_a = 0, nb::kw_only(), sizes_argument, scalars_argument);
  m.def(
      "evaluate_reference",
      [](const Fusion& fusion, const ForeignTensors& inputs, const SizeValues& sizes,
         const ScalarValues& scalars) {
        const HostTensors given = import_host_tensors(inputs);
        return share(on_snapshot(
            fusion, [&](const Fusion& f) { return evaluate_reference(f, given, {sizes, scalars}); }));
      },
      "fusion"_a, "inputs"_a, nb::kw_only(), sizes_argument, scalars_argument,
      "Plain unsharded evaluation on the host.");
  m.def(
      "compare_with_reference",
      [](const Fusion& fusion, const ForeignTensors& inputs, const ForeignTensors& outputs,
         const SizeValues& sizes, const ScalarValues& scalars) {
        const HostTensors given = import_host_tensors(inputs), results = import_host_tensors(outputs);
        return on_snapshot(fusion, [&](const Fusion& f) {
          return compare_with_reference(f, given, results, {sizes, scalars});
        });
      },
      "fusion"_a, "inputs"_a, "outputs"_a, nb::kw_only(), sizes_argument, scalars_argument);
}

}  // namespace meshfuse::python
