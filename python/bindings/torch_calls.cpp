#include <algorithm>
#include <unordered_map>

#include "torch_call.h"

namespace meshfuse::python {
namespace {

/// A Python int is no number here if it needs more than 64 bits.
std::optional<Number> number_of(nb::handle value) {
  if (PyFloat_Check(value.ptr()) != 0) return PyFloat_AS_DOUBLE(value.ptr());
  if (PyBool_Check(value.ptr()) != 0) return value.is(Py_True);
  if (PyLong_Check(value.ptr()) != 0) {
    std::int64_t integer = 0;
    return nb::try_cast(value, integer) ? std::optional<Number>(integer) : std::nullopt;
  }
  return nb::hasattr(value, "item") ? number_of(value.attr("item")()) : std::nullopt;
}

/// One run's arguments, as C++ sees them.
struct Arguments {
  /// All that a bound call depends on: the sizes, and each tensor's device, dtype, alignment and layout.
  using Key = std::vector<std::int64_t>;

  Key key;
  std::vector<std::optional<DLTensor>> inputs;
  std::vector<Number> scalars;

  /// Nothing if one of them is unusual.
  static std::optional<Arguments> read(const TorchApi& torch, const nb::list& tensors, const nb::tuple& sizes,
                                       const nb::tuple& scalars) {
    constexpr size_t kUsualKeyOfTensor = 12;
    Arguments read;
    read.key.reserve(sizes.size() + kUsualKeyOfTensor * tensors.size());
    read.inputs.reserve(tensors.size());
    for (const nb::handle size : sizes) {
      if (!nb::try_cast(size, read.key.emplace_back())) return std::nullopt;
    }
    for (const nb::handle scalar : scalars) {
      const std::optional<Number> number = number_of(scalar);
      if (!number) return std::nullopt;
      read.scalars.push_back(*number);
    }
    for (const nb::handle tensor : tensors) {
      const std::optional<DLTensor>& view = read.inputs.emplace_back(torch.read(tensor));
      if (!view && !tensor.is_none()) return std::nullopt;
      read.key.push_back(view ? view->ndim : -1);
      if (view) read.add_to_key(*view);
    }
    return read;
  }

  void add_to_key(const DLTensor& view) {
    const auto past_aligned = reinterpret_cast<std::uintptr_t>(view.data) % kBlockAlignment;
    key.insert(key.end(), {view.device.device_type, view.device.device_id, view.dtype.code, view.dtype.bits,
                           static_cast<std::int64_t>(past_aligned)});
    key.insert(key.end(), view.shape, view.shape + view.ndim);
    key.insert(key.end(), view.strides, view.strides + view.ndim);
  }
};

/// The calls that one piece of Python code has bound. The GIL guards it, but other threads get in while a
/// call binds or runs, and so may the function of an external step. They bind calls of their own.
class TorchCalls {
 public:
  TorchCalls(const Device& device, nb::dict dtypes, size_t capacity)
      : torch_(device, std::move(dtypes)), capacity_(capacity) {
    if (capacity == 0) throw Error("there must be room for at least one bound call");
  }

  size_t size() const { return calls_.size(); }

  std::optional<nb::list> run(nb::list tensors, const nb::tuple& sizes, const nb::tuple& scalars) {
    const std::optional<Arguments> arguments = Arguments::read(torch_, tensors, sizes, scalars);
    const std::shared_ptr<TorchCall> call = arguments ? find_idle(arguments->key) : nullptr;
    if (!call || call->may_write_over_another(arguments->inputs)) return std::nullopt;
    return call->run(tensors, arguments->inputs, arguments->scalars);
  }

  nb::list bind_and_run(nb::list tensors, const nb::tuple& sizes, const nb::tuple& scalars,
                        const Executor& executor, const TorchCall::Request& request) {
    const Arguments arguments = require(tensors, sizes, scalars);
    std::shared_ptr<TorchCall> call = find_idle(arguments.key);
    Calls::node_type evicted;  // dies last, since that may run Python code
    if (!call) {
      call = std::make_shared<TorchCall>(torch_, executor, arguments.inputs, request);
      if (calls_.size() >= capacity_) evicted = extract_oldest();
      calls_.emplace(arguments.key, Kept{call, ++uses_});
    }
    return call->run(tensors, arguments.inputs, arguments.scalars);
  }

  void plan(const nb::list& tensors, const Executor& executor, const TorchCall::Request& request) const {
    TorchCall::plan(executor, require(tensors, {}, {}).inputs, request);
  }

 private:
  struct Kept {
    std::shared_ptr<TorchCall> call;
    std::uint64_t last_use = 0;
  };
  struct Hash {
    size_t operator()(const Arguments::Key& key) const {
      return std::hash<std::string_view>()(
          {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(std::int64_t)});
    }
  };
  using Calls = std::unordered_multimap<Arguments::Key, Kept, Hash>;

  Arguments require(const nb::list& tensors, const nb::tuple& sizes, const nb::tuple& scalars) const {
    std::optional<Arguments> arguments = Arguments::read(torch_, tensors, sizes, scalars);
    if (!arguments) throw Error("a call takes tensors in plain memory, and numbers of at most 64 bits");
    return std::move(*arguments);
  }

  /// The result is shared, since the call may be evicted while it runs.
  std::shared_ptr<TorchCall> find_idle(const Arguments::Key& key) {
    for (auto [kept, end] = calls_.equal_range(key); kept != end; ++kept) {
      if (kept->second.call->is_running()) continue;
      kept->second.last_use = ++uses_;
      return kept->second.call;
    }
    return nullptr;
  }

  Calls::node_type extract_oldest() {
    return calls_.extract(
        std::ranges::min_element(calls_, {}, [](const auto& kept) { return kept.second.last_use; }));
  }

  TorchApi torch_;
  size_t capacity_;
  std::uint64_t uses_ = 0;
  Calls calls_;
};

}  // namespace

void bind_torch_calls(nb::module_& m) {
  using Request = TorchCall::Request;
  nb::class_<Request>(m, "TorchRequest",
                      "Sizes, the names of scalars, and the shapes and strides of outputs.")
      .def(nb::init<SizeValues, std::vector<std::string>, std::map<std::string, Request::Layout>,
                    std::vector<int>>(),
           "sizes"_a, "scalars"_a, "layouts"_a, "read_only"_a = std::vector<int>());
  nb::class_<TorchCalls>(m, "TorchCalls",
                         "Bound calls on PyTorch's tensors, for `meshfuse.torch`. A run empties its list.")
      .def(nb::init<const Device&, nb::dict, size_t>(), "device"_a, "dtypes"_a, "capacity"_a)
      .def("__len__", &TorchCalls::size)
      .def("run", &TorchCalls::run, "tensors"_a, "sizes"_a, "scalars"_a,
           "Gives None, and leaves the list as it is, unless a call is bound for these arguments and idle. "
           "The same goes for unusual tensors, and where one that is overwritten may overlap another.")
      .def("bind_and_run", &TorchCalls::bind_and_run, "tensors"_a, "sizes"_a, "scalars"_a, "executor"_a,
           "request"_a, "Equal `sizes` must always come with the same executor and request.")
      .def("plan", &TorchCalls::plan, "tensors"_a, "executor"_a, "request"_a,
           "Raises if the fusion refuses the call. It neither compiles nor communicates.");
}

}  // namespace meshfuse::python
