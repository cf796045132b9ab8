#include "meshfuse/plan_description.h"

#include <nanobind/stl/array.h>

#include "bindings.h"

namespace meshfuse::python {

void bind_plan_description(nb::module_& m) {
  nb::class_<AccessDescription>(m, "AccessDescription")
      .def_ro("is_store", &AccessDescription::is_store)
      .def_ro("projected_extent", &AccessDescription::projected_extent)
      .def_ro("width", &AccessDescription::width)
      .def_ro("limit", &AccessDescription::limit)
      .def_ro("reason", &AccessDescription::reason);
  nb::class_<TensorUse>(m, "TensorUse")
      .def_ro("name", &TensorUse::name)
      .def_ro("written", &TensorUse::written)
      .def_ro("local_bytes", &TensorUse::local_bytes)
      .def_ro("accesses", &TensorUse::accesses)
      .def_ro("vector_width", &TensorUse::vector_width)
      .def_ro("counted_bytes", &TensorUse::counted_bytes)
      .def_ro("bytes_moved", &TensorUse::bytes_moved);
  nb::class_<CollectivePart>(m, "CollectivePart")
      .def_ro("tensor", &CollectivePart::tensor)
      .def_ro("bytes_received", &CollectivePart::bytes_received);
  nb::class_<StepDescription>(m, "StepDescription")
      .def_ro("id", &StepDescription::id)
      .def_ro("kind", &StepDescription::kind)
      .def_ro("label", &StepDescription::label)
      .def_ro("computes", &StepDescription::computes)
      .def_ro("tensors", &StepDescription::tensors)
      .def_ro("estimated_seconds", &StepDescription::estimated_seconds)
      .def_ro("measured_seconds", &StepDescription::measured_seconds)
      .def_ro("kernel_name", &StepDescription::kernel_name)
      .def_ro("scheduler", &StepDescription::scheduler)
      .def_ro("grid", &StepDescription::grid)
      .def_ro("block", &StepDescription::block)
      .def_ro("shared_bytes", &StepDescription::shared_bytes)
      .def_ro("coalescing", &StepDescription::coalescing)
      .def_ro("bank_conflicts", &StepDescription::bank_conflicts)
      .def_ro("bytes_received", &StepDescription::bytes_received)
      .def_ro("exchanges", &StepDescription::exchanges)
      .def_ro("stream", &StepDescription::stream)
      .def_ro("after", &StepDescription::after)
      .def_ro("bytes_moved", &StepDescription::bytes_moved)
      .def_ro("flops", &StepDescription::flops)
      .def_ro("accesses_proved", &StepDescription::accesses_proved)
      .def_ro("measured_start", &StepDescription::measured_start)
      .def_ro("predicted_start", &StepDescription::predicted_start)
      .def_ro("predicted_end", &StepDescription::predicted_end)
      .def_ro("parts", &StepDescription::parts)
      .def_ro("exposed_seconds", &StepDescription::exposed_seconds)
      .def_ro("exposed_reason", &StepDescription::exposed_reason)
      .def_ro("origins", &StepDescription::origins);
  nb::class_<TensorDescription>(m, "TensorDescription")
      .def_ro("name", &TensorDescription::name)
      .def_ro("named", &TensorDescription::named)
      .def_ro("op", &TensorDescription::op)
      .def_ro("operands", &TensorDescription::operands)
      .def_ro("dtype", &TensorDescription::dtype)
      .def_ro("shape", &TensorDescription::shape)
      .def_ro("local_shape", &TensorDescription::local_shape)
      .def_ro("sharding", &TensorDescription::sharding)
      .def_ro("origin", &TensorDescription::origin);
  nb::class_<PlanDescription>(m, "PlanDescription")
      .def_ro("rank", &PlanDescription::rank)
      .def_ro("world_size", &PlanDescription::world_size)
      .def_ro("arch", &PlanDescription::arch)
      .def_ro("sizes", &PlanDescription::sizes)
      .def_ro("links", &PlanDescription::links)
      .def_ro("tensors", &PlanDescription::tensors)
      .def_ro("steps", &PlanDescription::steps)
      .def_ro("workspace_bytes", &PlanDescription::workspace_bytes)
      .def_ro("peak_bytes", &PlanDescription::peak_bytes)
      .def_ro("estimated_seconds", &PlanDescription::estimated_seconds)
      .def_ro("exposed_seconds", &PlanDescription::exposed_seconds)
      .def_ro("slowdown_seconds", &PlanDescription::slowdown_seconds)
      .def_ro("emulated", &PlanDescription::emulated)
      .def_ro("notes", &PlanDescription::notes)
      .def_prop_ro("exposed_share", &PlanDescription::exposed_share)
      .def("__str__", &to_text);
  m.def("to_dot", &to_dot, "plan"_a);
  m.def("to_json", [](const std::vector<PlanDescription>& ranks) { return to_json(ranks); }, "ranks"_a);
  m.def(
      "merge_json_reports",
      [](const std::vector<std::string>& reports) { return merge_json_reports(reports); }, "reports"_a);
  m.def(
      "to_predicted_trace",
      [](const std::vector<PlanDescription>& ranks) { return to_predicted_trace(ranks); }, "ranks"_a);
  m.def(
      "to_measured_trace", [](const std::vector<PlanDescription>& ranks) { return to_measured_trace(ranks); },
      "ranks"_a);
  m.def(
      "merge_traces", [](const std::vector<std::string>& traces) { return merge_traces(traces); },
      "traces"_a);
}

}  // namespace meshfuse::python
