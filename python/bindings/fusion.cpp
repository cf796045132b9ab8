#include "bindings.h"
#include "meshfuse/ops.h"

namespace meshfuse::python {
namespace {

using Cut = std::variant<MeshAxis, Shard>;
/// As in program files: for each dim None, a cut or a list of cuts.
using ShardList = std::vector<std::optional<std::variant<MeshAxis, Shard, std::vector<Cut>>>>;

struct ToShard {
  Shard operator()(const Shard& shard) const { return shard; }
  Shard operator()(const std::vector<Cut>& cuts) const {
    std::vector<Shard> nested;
    nested.reserve(cuts.size());
    for (const Cut& cut : cuts) nested.push_back(std::visit(*this, cut));
    return Shard(nested);
  }
};

std::vector<Shard> shards_of(const ShardList& dims) {
  std::vector<Shard> shards;
  shards.reserve(dims.size());
  for (const auto& dim : dims) shards.push_back(dim ? std::visit(ToShard{}, *dim) : replicated);
  return shards;
}

std::vector<Partial> partials_of(const std::vector<MeshAxis>& axes) { return {axes.begin(), axes.end()}; }

void bind_enums(nb::module_& m) {
  nb::enum_<DType> dtype(m, "DType");
  for (const auto& [name, value] :
       std::initializer_list<std::pair<const char*, DType>>{{"F64", DType::F64},
                                                            {"F32", DType::F32},
                                                            {"F16", DType::F16},
                                                            {"BF16", DType::BF16},
                                                            {"F8E4M3", DType::F8E4M3},
                                                            {"F8E5M2", DType::F8E5M2},
                                                            {"I64", DType::I64},
                                                            {"I32", DType::I32},
                                                            {"I16", DType::I16},
                                                            {"I8", DType::I8},
                                                            {"U8", DType::U8},
                                                            {"Bool", DType::Bool}}) {
    dtype.value(name, value);
  }
  m.def("size_of", &size_of, "dtype"_a, "Bytes of one element.");
  m.def("is_floating", &is_floating, "dtype"_a);

  using enum ParallelType;
  nb::enum_<ParallelType>(m, "ParallelType")
      .value("Serial", Serial)
      .value("BIDx", BIDx)
      .value("BIDy", BIDy)
      .value("BIDz", BIDz)
      .value("TIDx", TIDx)
      .value("TIDy", TIDy)
      .value("TIDz", TIDz)
      .value("Unroll", Unroll)
      .value("Vectorize", Vectorize);
}

using OperandOp = Tensor (*)(const Operand&, const Operand&);

/// Defines `__name__` and `__rname__`.
template <class Self, class Other, class Op>
void def_operator(nb::class_<Self>& type, const std::string& name, Op op) {
  type.def(("__" + name + "__").c_str(), [op](const Self& a, const Other& b) { return op(a, b); },
           nb::is_operator());
  type.def(("__r" + name + "__").c_str(), [op](const Self& a, const Other& b) { return op(b, a); },
           nb::is_operator());
}

void bind_size(nb::module_& m, nb::class_<Size>& size) {
  nb::implicitly_convertible<std::int64_t, Size>();
  size.def(nb::new_([](std::int64_t value) { return Size(value); }), "value"_a)
      .def_prop_ro("constant", &Size::constant, "None if it depends on a dim.")
      .def("evaluate", &Size::evaluate, "sizes"_a = SizeValues())
      .def("__repr__", &Size::to_string)
      .def("__neg__", [](const Size& a) { return -a; });
  using SizeOp = Size (*)(const Size&, const Size&);
  for (const auto& [name, exact, fractional] :
       std::initializer_list<std::tuple<const char*, SizeOp, OperandOp>>{
           {"add", operator+, add},
           {"sub", operator-, sub},
           {"mul", operator*, mul},
           {"floordiv", operator/, floor_divide},
           {"mod", operator%, remainder}}) {
    def_operator<Size, Size>(size, name, exact);
    def_operator<Size, double>(size, name, fractional);
  }
  def_operator<Size, Operand>(size, "truediv", OperandOp{div});
  def_operator<Size, Operand>(size, "pow", OperandOp{pow});
  m.def("smaller", &smaller, "a"_a, "b"_a);
  m.def("larger", &larger, "a"_a, "b"_a);
}

void bind_tensor(nb::class_<Tensor>& tensor) {
  tensor.def_prop_ro("dtype", &Tensor::dtype)
      .def_prop_ro("shape", &Tensor::shape, "Global extents.")
      .def_prop_ro("rank", &Tensor::rank)
      .def_prop_ro("is_number", &Tensor::is_number)
      .def_prop_ro("constant", &Tensor::constant, "The value of a number that is known already.")
      .def("named", &Tensor::named, "name"_a)
      .def("split", &Tensor::split, "axis"_a, "factor"_a)
      .def("outer_split", &Tensor::outer_split, "axis"_a, "factor"_a)
      .def("merge", &Tensor::merge, "axis"_a)
      .def("reorder", &Tensor::reorder, "order"_a)
      .def("parallelize", nb::overload_cast<int, ParallelType>(&Tensor::parallelize, nb::const_), "axis"_a,
           "kind"_a)
      .def("parallelize", nb::overload_cast<int, const MeshAxis&>(&Tensor::parallelize, nb::const_), "axis"_a,
           "kind"_a)
      .def("set_allocation", &Tensor::set_allocation)
      .def("__neg__", [](const Tensor& x) { return neg(x); })
      .def("__abs__", [](const Tensor& x) { return abs(x); })
      .def("__invert__", [](const Tensor& x) { return bitwise_not(x); })
      .def(
          "__matmul__", [](const Tensor& a, const Tensor& b) { return matmul(a, b); }, nb::is_operator())
      .def("__bool__", [](const Tensor&) -> bool {
        throw Error("a tensor has no value while the fusion is being built; choose with `where`");
      });
  using Operators = std::initializer_list<std::pair<const char*, OperandOp>>;
  for (const auto& [name, op] : Operators{{"add", add},
                                          {"sub", sub},
                                          {"mul", mul},
                                          {"truediv", div},
                                          {"floordiv", floor_divide},
                                          {"mod", remainder},
                                          {"pow", pow},
                                          {"and", bitwise_and},
                                          {"or", bitwise_or},
                                          {"xor", bitwise_xor},
                                          {"lshift", bitwise_left_shift},
                                          {"rshift", bitwise_right_shift}}) {
    def_operator<Tensor, Operand>(tensor, name, op);
  }
  for (const auto& [name, op] : Operators{
           {"__eq__", eq}, {"__ne__", ne}, {"__lt__", lt}, {"__le__", le}, {"__gt__", gt}, {"__ge__", ge}}) {
    tensor.def(name, op, nb::is_operator());
  }
}

void bind_mesh(nb::module_& m) {
  nb::class_<MeshAxis>(m, "MeshAxis")
      .def_prop_ro("name", &MeshAxis::name)
      .def_prop_ro("size", &MeshAxis::size);
  nb::class_<Mesh>(m, "Mesh", "Ranks arranged along named axes.")
      .def("__getitem__", &Mesh::operator[])
      .def_prop_ro("axes", &Mesh::axes)
      .def_prop_ro("devices", &Mesh::devices);
  const nb::class_<Shard> shard(m, "Shard", "How one dim is cut.");
  m.def("cyclic", &cyclic, "axis"_a, "block"_a, "Element i goes to coordinate (i // block) % axis.size.");
  m.def(
      "reshard",
      [](const Tensor& x, const ShardList& dims, const std::vector<MeshAxis>& partial,
         const std::optional<Mesh>& mesh) {
        return reshard(x, shards_of(dims), {partials_of(partial), mesh});
      },
      "x"_a, "shard"_a, nb::kw_only(), "partial"_a = nb::tuple(), "mesh"_a = nb::none());
  m.def(
      "from_local",
      [](const Tensor& x, const ShardList& dims, const std::vector<MeshAxis>& partial) {
        return from_local(x, shards_of(dims), partials_of(partial));
      },
      "x"_a, "shard"_a, nb::kw_only(), "partial"_a = nb::tuple());
  m.def(
      "to_local", [](const Tensor& x, const ShardList& dims) { return to_local(x, shards_of(dims)); }, "x"_a,
      "shard"_a);
}

Mesh declare_mesh(Fusion& fusion, const nb::typed<nb::dict, std::string, std::int64_t>& axes,
                  std::vector<int> devices, std::string name) {
  std::vector<std::pair<std::string, std::int64_t>> ordered;
  if (!nb::try_cast(axes.items(), ordered)) throw nb::type_error("mesh: axes must map names to integers");
  return fusion.mesh(ordered, std::move(devices), std::move(name));
}

Tensor declare_input(Fusion& fusion, std::string name, DType dtype, const std::vector<Size>& shape,
                     const ShardList& shard, const std::vector<MeshAxis>& partial,
                     const std::optional<Mesh>& mesh, const std::vector<int>& order,
                     const std::vector<Size>& strides, const Size& offset) {
  return fusion.input(std::move(name), dtype, shape,
                      {shards_of(shard), partials_of(partial), mesh, order, strides, offset});
}

void declare_output(Fusion& fusion, std::string name, const Tensor& tensor, const ShardList& shard,
                    const std::vector<MeshAxis>& partial, const std::optional<Mesh>& mesh,
                    const std::vector<int>& order, const std::optional<Tensor>& into) {
  fusion.output(std::move(name), tensor, {shards_of(shard), partials_of(partial), mesh, order, into});
}

}  // namespace

void bind_fusion(nb::module_& m) {
  bind_enums(m);
  nb::class_<Size> size(m, "Size", "A constant, or arithmetic on the dims of one fusion.");
  nb::class_<Tensor> tensor(m, "Tensor", "A value of a fusion under construction.");
  bind_size(m, size);
  bind_tensor(tensor);
  bind_mesh(m);

  nb::class_<InputDescription>(m, "InputDescription")
      .def_ro("name", &InputDescription::name)
      .def_ro("dtype", &InputDescription::dtype)
      .def_ro("shape", &InputDescription::shape)
      .def_ro("order", &InputDescription::order)
      .def_ro("strides", &InputDescription::strides)
      .def_ro("offset", &InputDescription::offset);
  nb::class_<OutputDescription>(m, "OutputDescription")
      .def_ro("name", &OutputDescription::name)
      .def_ro("dtype", &OutputDescription::dtype)
      .def_ro("shape", &OutputDescription::shape)
      .def_ro("into", &OutputDescription::into);

  const nb::tuple empty;
  nb::class_<Fusion>(m, "Fusion", "One sharded tensor program. Shapes are global.")
      .def(nb::init<>())
      .def("__copy__", [](const Fusion& fusion) { return fusion; })
      .def("mesh", &declare_mesh, "axes"_a, "devices"_a = empty, "name"_a = "")
      .def("dim", &Fusion::dim, "name"_a, "default"_a = nb::none(), "A symbolic size.")
      .def("scalar", &Fusion::scalar, "name"_a, "default"_a, "A run-time number of the default's type.")
      .def("input", &declare_input, "name"_a, "dtype"_a, "shape"_a, nb::kw_only(), "shard"_a = empty,
           "partial"_a = empty, "mesh"_a = nb::none(), "order"_a = empty, "strides"_a = empty, "offset"_a = 0)
      .def("output", &declare_output, "name"_a, "tensor"_a, nb::kw_only(), "shard"_a = empty,
           "partial"_a = empty, "mesh"_a = nb::none(), "order"_a = empty, "into"_a = nb::none())
      .def("number", &Fusion::number, "value"_a)
      .def("full", &Fusion::full, "dtype"_a, "shape"_a, "value"_a)
      .def("arange", &Fusion::arange, "dtype"_a, "count"_a)
      .def("rand", &Fusion::rand, "shape"_a, "seed"_a, "stream"_a = 0)
      .def("set_origin", &Fusion::set_origin, "origin"_a)
      .def_prop_ro("world_size", &Fusion::world_size)
      .def_prop_ro("inputs", &Fusion::inputs)
      .def_prop_ro("outputs", &Fusion::outputs)
      .def_prop_ro("default_sizes", &Fusion::default_sizes)
      .def_prop_ro("default_scalars", &Fusion::default_scalars);
}

}  // namespace meshfuse::python
