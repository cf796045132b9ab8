#include "meshfuse/piece.h"

#include "exchange.h"

namespace meshfuse::python {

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

}  // namespace meshfuse::python
