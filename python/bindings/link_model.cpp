#include "meshfuse/link_model.h"

#include <nanobind/stl/filesystem.h>

#include "bindings.h"

namespace meshfuse::python {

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

}  // namespace meshfuse::python
