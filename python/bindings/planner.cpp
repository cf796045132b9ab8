#include "meshfuse/planner.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>

#include "exchange.h"
#include "meshfuse/passes.h"

namespace meshfuse::python {
namespace {

void bind_piece(nb::module_& m) {
  nb::class_<Placement::Cut>(m, "Cut")
      .def_ro("axis", &Placement::Cut::axis)
      .def_ro("cyclic_block", &Placement::Cut::cyclic_block);
  nb::class_<Placement>(m, "Placement")
      .def_ro("axes", &Placement::axes)
      .def_ro("devices", &Placement::devices)
      .def_ro("dims", &Placement::dims)
      .def_ro("partial", &Placement::partial)
      .def_ro("text", &Placement::text);
  nb::class_<IndexRange>(m, "IndexRange").def_ro("begin", &IndexRange::begin).def_ro("end", &IndexRange::end);
  nb::class_<Piece>(m, "Piece")
      .def_ro("dtype", &Piece::dtype)
      .def_ro("global_shape", &Piece::global_shape)
      .def_ro("placement", &Piece::placement)
      .def_ro("held", &Piece::held)
      .def_ro("shape", &Piece::shape)
      .def_ro("indices", &Piece::indices)
      .def_ro("first_replica", &Piece::first_replica)
      .def_ro("first_addend", &Piece::first_addend)
      .def_ro("stored_shape", &Piece::stored_shape);
  m.def(
      "to_allocation",
      [](nb::handle values, const Piece& piece) {
        return share(to_allocation(import_host_tensor("values", values), piece));
      },
      "values"_a, "piece"_a,
      "Rearranges values of the piece's shape into its stored_shape. Padding is zero.");
  m.def(
      "from_allocation",
      [](nb::handle stored, const Piece& piece) {
        return share(from_allocation(import_host_tensor("stored", stored), piece));
      },
      "stored"_a, "piece"_a);
  m.def(
      "cut_piece",
      [](nb::handle whole, const Piece& piece) {
        return share(cut_piece(import_host_tensor("whole", whole), piece));
      },
      "whole"_a, "piece"_a);
  m.def(
      "join_pieces",
      [](const std::vector<Piece>& pieces, const std::vector<std::optional<nb::object>>& values) {
        std::vector<HostTensor> held;
        held.reserve(values.size());
        for (const auto& value : values)
          held.push_back(value ? import_host_tensor("values", *value) : HostTensor());
        return share(join_pieces(pieces, held));
      },
      "pieces"_a, "values"_a, "Both are by rank; a rank that holds nothing has the value None.");
}

void bind_link_model(nb::module_& m) {
  nb::class_<CollectiveTime>(m, "CollectiveTime", "One line of nccl-tests' output.")
      .def(nb::init<double, double>(), "bytes"_a, "seconds"_a)
      .def_ro("bytes", &CollectiveTime::bytes)
      .def_ro("seconds", &CollectiveTime::seconds);
  nb::class_<CollectiveTable>(m, "CollectiveTable",
                              "Measured times of one kind of collective in groups of one size.")
      .def(nb::init<std::string, int, bool, std::vector<CollectiveTime>>(), "kind"_a, "ranks"_a,
           "between_nodes"_a, "times"_a)
      .def_ro("kind", &CollectiveTable::kind)
      .def_ro("ranks", &CollectiveTable::ranks)
      .def_ro("between_nodes", &CollectiveTable::between_nodes)
      .def_ro("times", &CollectiveTable::times, nb::rv_policy::copy);
  nb::class_<LinkModel>(m, "LinkModel", "The machine that predictions assume.")
      .def(nb::init<>())
      .def_rw("ranks_per_node", &LinkModel::ranks_per_node)
      .def_rw("intra_node_bandwidth", &LinkModel::intra_node_bandwidth)
      .def_rw("intra_node_latency", &LinkModel::intra_node_latency)
      .def_rw("inter_node_bandwidth", &LinkModel::inter_node_bandwidth)
      .def_rw("inter_node_latency", &LinkModel::inter_node_latency)
      .def_rw("memory_bandwidth", &LinkModel::memory_bandwidth)
      .def_rw("launch_latency", &LinkModel::launch_latency)
      .def_rw("matmul_flops", &LinkModel::matmul_flops)
      .def_prop_rw(
          "collectives", [](const LinkModel& links) { return links.collectives; },
          [](LinkModel& links, std::vector<CollectiveTable> tables) {
            links.collectives = std::move(tables);
          },
          nb::for_getter(nb::rv_policy::move), "A copy: assign a whole list to change it.");
  m.def("read_link_model", &read_link_model, "json"_a);
  m.def(
      "read_link_model_file", [](const std::filesystem::path& path) { return read_link_model_file(path); },
      "path"_a);
  m.def("write_link_model", &write_link_model, "links"_a);
}

void bind_description(nb::module_& m) {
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

}  // namespace

void bind_planner(nb::module_& m) {
  bind_piece(m);
  bind_link_model(m);
  bind_description(m);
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
      "fusion"_a, nb::kw_only(), "saved_bytes"_a = nb::none(), sizes_argument, "links"_a = nb::none(),
      WithoutGil());
  m.def("restrict_backward", &restrict_backward, "backward"_a, "given"_a, "absent"_a);
}

}  // namespace meshfuse::python
