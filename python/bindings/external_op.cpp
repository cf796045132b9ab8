#include "external_op.h"

#include <nanobind/stl/function.h>

#include "exchange.h"
#include "signals.h"

namespace meshfuse::python {
namespace {

/// Python's ExternalTensor.
struct LentTensor : SharedTensor {
  std::vector<std::int64_t> global_shape, starts;
  std::optional<Number> number;
};

/// Python's ExternalCall. The tensors that Python takes from it refer to these, and keep it alive.
struct LentCall {
  std::vector<LentTensor> operands, results;
  std::uintptr_t stream = 0;
};

using Function = std::function<void(nb::typed<nb::object, LentCall>)>;
using ResultTypes = std::function<std::vector<std::pair<DType, std::vector<Size>>>(std::vector<Tensor>)>;
using Derivative = std::function<std::vector<std::optional<Tensor>>(ExternalBackward)>;

std::vector<LentTensor> lend(std::span<const ExternalTensor> tensors, Stream stream) {
  std::vector<LentTensor> lent;
  for (const ExternalTensor& tensor : tensors) {
    // With its GPU, a tensor makes a consumer on another stream wait.
    std::optional<Device> gpu;
    if (tensor.device.device_type == kDLCUDA) gpu = Device::open({DeviceKind::Cuda, tensor.device.device_id});
    lent.push_back({{static_cast<const DeviceTensor&>(tensor), gpu, stream},
                    tensor.global_shape,
                    tensor.starts,
                    tensor.number});
  }
  return lent;
}

/// Python may keep the call or its tensors, so they lose their memory when the function returns.
class Loan {
 public:
  explicit Loan(LentCall call) : object_(nb::cast(std::move(call))) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() {
    LentCall& call = *nb::inst_ptr<LentCall>(object_);
    for (std::vector<LentTensor>* tensors : {&call.operands, &call.results}) {
      for (LentTensor& tensor : *tensors) tensor.view.data = nullptr;
    }
  }
  const nb::object& object() const { return object_; }

 private:
  nb::object object_;
};

/// The library calls it on any thread, and without the GIL. nanobind's function takes the GIL to die, too.
struct Lending {
  Function function;

  void operator()(const ExternalCall& call) const {
    LentCall lent{lend(call.operands, call.stream), lend(call.results, call.stream),
                  reinterpret_cast<std::uintptr_t>(call.stream)};
    call_back([&] {
      const nb::gil_scoped_acquire gil;
      const Loan loan(std::move(lent));
      function(loan.object());
    });
  }
};

std::function<void(const ExternalCall&)> lending(const std::optional<Function>& function) {
  if (!function) return {};
  return Lending{*function};
}

ExternalOp define_op(std::string name, std::string rule, const std::optional<Function>& run,
                     std::string whole, std::string summed, std::string cyclic,
                     const std::optional<Function>& reference, const std::optional<ResultTypes>& result_types,
                     const std::optional<Derivative>& derivative, ExternalStrides strides, int alignment,
                     double flops) {
  ExternalOpDefinition op{std::move(name),
                          std::move(rule),
                          std::move(whole),
                          std::move(summed),
                          std::move(cyclic),
                          lending(run),
                          lending(reference),
                          {},
                          derivative.value_or(nullptr),
                          strides,
                          alignment,
                          flops};
  if (result_types) {
    op.result_types = [pairs_for = *result_types](const std::vector<Tensor>& operands) {
      std::vector<ResultType> types;
      for (auto& [dtype, shape] : pairs_for(operands)) types.push_back({dtype, std::move(shape)});
      return types;
    };
  }
  return ExternalOp(std::move(op));
}

std::vector<Tensor> apply_op(const ExternalOp& op, const nb::args& given) {
  std::vector<Operand> operands(given.size(), 0);
  for (size_t i = 0; i < operands.size(); ++i) {
    nb::detail::make_caster<Operand> caster;
    if (!caster.from_python(given[i], 0, nullptr))
      throw nb::type_error(
          (op.definition().name + ": each operand must be a meshfuse Tensor, a Size or a number").c_str());
    operands[i] = caster.value;
  }
  return op(operands);
}

}  // namespace

nb::object python_function_of(const ExternalOpDefinition& op) {
  const auto* lending = op.run.target<Lending>();
  return lending != nullptr ? nb::cast(lending->function) : nb::none();
}

void bind_external_ops(nb::module_& m) {
  nb::enum_<ExternalStrides>(m, "ExternalStrides")
      .value("RowMajor", ExternalStrides::RowMajor)
      .value("DenseRows", ExternalStrides::DenseRows)
      .value("Any", ExternalStrides::Any);
  nb::class_<LentTensor, SharedTensor>(m, "ExternalTensor", "One device's piece, which is lent for one call.")
      .def_ro("global_shape", &LentTensor::global_shape)
      .def_ro("starts", &LentTensor::starts, "The global index of its first element.")
      .def_ro("number", &LentTensor::number, "The value of an operand that is a number.");
  nb::class_<LentCall>(m, "ExternalCall", "The function writes every element of every result.")
      .def_ro("operands", &LentCall::operands)
      .def_ro("results", &LentCall::results)
      .def_ro("stream", &LentCall::stream);
  nb::class_<ExternalBackward>(m, "ExternalBackward")
      .def_ro("operands", &ExternalBackward::operands, nb::rv_policy::copy)
      .def_ro("results", &ExternalBackward::results, nb::rv_policy::copy)
      .def_ro("cotangents", &ExternalBackward::cotangents, nb::rv_policy::copy)
      .def_ro("wanted", &ExternalBackward::wanted);

  nb::class_<ExternalOp>(m, "ExternalOp",
                         "A function of the caller's as an op, sharded by a rule such as 'mk,kn->mn'.")
      .def(nb::new_(&define_op), "name"_a, "rule"_a, "run"_a.none(), nb::kw_only(), "whole"_a = "",
           "summed"_a = "", "cyclic"_a = "", "reference"_a = nb::none(), "result_types"_a = nb::none(),
           "derivative"_a = nb::none(), "strides"_a = ExternalStrides::RowMajor, "alignment"_a = 1,
           "flops"_a = 0.0)
      .def_prop_ro("name", [](const ExternalOp& op) { return op.definition().name; })
      .def("__call__", &apply_op,
           nb::sig("def __call__(self, *operands: Tensor | Size | float) -> list[Tensor]"));
}

}  // namespace meshfuse::python
