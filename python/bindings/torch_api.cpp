#include "torch_api.h"

#include <algorithm>
#include <utility>

#include "meshfuse/error.h"

namespace meshfuse::python {

/// DLPack 1.3's `DLPackExchangeAPI`, which older headers lack. Each function returns 0, or else sets Python's
/// error.
struct TorchApi::ExchangeApi {
  std::uint32_t major_version, minor_version;
  const ExchangeApi* older;
  void *allocate_managed, *managed_from_object, *object_from_managed;
  int (*view_of_object)(void* object, DLTensor* view);
  int (*current_stream)(DLDeviceType type, std::int32_t ordinal, void** stream);
};

namespace {

nb::tuple tuple_of(std::span<const std::int64_t> numbers) {
  return nb::tuple(nb::cast(std::vector(numbers.begin(), numbers.end())));
}

}  // namespace

TorchApi::TorchApi(const Device& device, nb::dict dtypes)
    : device_(to_dlpack(device)), dtypes_(std::move(dtypes)) {
  const nb::module_ torch = nb::module_::import_("torch");
  tensor_type_ = torch.attr("Tensor");
  parameter_type_ = torch.attr("nn").attr("Parameter");
  is_negated_ = tensor_type_.attr("is_neg");
  const auto capsule = nb::cast<nb::capsule>(tensor_type_.attr("__dlpack_c_exchange_api__"));
  exchange_ = static_cast<const ExchangeApi*>(capsule.data("dlpack_exchange_api"));
  if (exchange_->major_version != 1) throw Error("this PyTorch has a DLPack that is newer than version 1");

  // Inductor's generated code calls the same two, which skip the dispatcher.
  const nb::object guards = torch.attr("_C").attr("_dynamo").attr("guards");
  const bool is_gpu = device_.device_type == kDLCUDA;
  allocate_ = guards.attr(is_gpu ? "_empty_strided_cuda" : "_empty_strided_cpu");
  view_ = guards.attr("_reinterpret_tensor");
  storage_users_ = torch.attr("_C").attr("_storage_Use_Count");
  if (!is_gpu) return;
  is_capturing_ = torch.attr("cuda").attr("is_current_stream_capturing");
  enter_device_ = torch.attr("cuda").attr("_exchange_device");
  leave_device_ = torch.attr("cuda").attr("_maybe_exchange_device");
}

TorchApi::DeviceScope::DeviceScope(const TorchApi& torch) : torch_(torch) {
  if (!torch.enter_device_) return;
  previous_ = torch.enter_device_(torch.device_.device_id);
  if (nb::cast<int>(previous_) == torch.device_.device_id) previous_.reset();
}

TorchApi::DeviceScope::~DeviceScope() {
  if (previous_ && !nb::steal(PyObject_CallOneArg(torch_.leave_device_.ptr(), previous_.ptr())))
    PyErr_WriteUnraisable(torch_.leave_device_.ptr());
}

bool TorchApi::has_plain_type(nb::handle tensor) const {
  const nb::handle type = tensor.type();
  return type.is(tensor_type_) || type.is(parameter_type_) ||
         nb::getattr(type, "__torch_dispatch__", nb::none()).is(tensor_type_.attr("__torch_dispatch__"));
}

std::optional<DLTensor> TorchApi::read(nb::handle tensor) const {
  if (!has_plain_type(tensor)) return std::nullopt;
  DLTensor view{};
  if (exchange_->view_of_object(tensor.ptr(), &view) != 0) {
    PyErr_Clear();  // it is sparse, nested or batched
    return std::nullopt;
  }
  const std::span shape(view.shape, view.ndim);
  if (std::ranges::count(shape, 0) > 0) {
    view.data = nullptr;
    view.byte_offset = 0;
    return view;
  }
  if (view.data == nullptr || is_negated_(tensor).is(Py_True)) return std::nullopt;
  view.data = static_cast<std::byte*>(view.data) + std::exchange(view.byte_offset, 0);
  if (reinterpret_cast<std::uintptr_t>(view.data) * 8 % view.dtype.bits != 0) return std::nullopt;
  return view;
}

void* TorchApi::address_of(nb::handle tensor) const {
  DLTensor view{};
  if (exchange_->view_of_object(tensor.ptr(), &view) != 0) throw nb::python_error();
  return view.data;
}

bool TorchApi::owns_its_memory_alone(nb::handle tensor, size_t bytes) const {
  if (Py_REFCNT(tensor.ptr()) != 1 || nb::cast<int>(tensor.attr("_use_count")()) != 1) return false;
  // The tensor holds the storage and so does this Python object, which the storage keeps alive in turn.
  // Memory that came from elsewhere, such as NumPy's or a mapped file, cannot be resized.
  const nb::object storage = tensor.attr("untyped_storage")();
  const bool is_of_other_processes = device_.device_type == kDLCPU && storage.attr("is_shared")().is(Py_True);
  return !is_of_other_processes && nb::cast<int>(storage_users_(storage.attr("_cdata"))) == 2 &&
         Py_REFCNT(storage.ptr()) <= 2 && storage.attr("resizable")().is(Py_True) &&
         nb::cast<size_t>(storage.attr("nbytes")()) == bytes;
}

bool TorchApi::is_capturing() const { return is_capturing_ && is_capturing_().is(Py_True); }

Stream TorchApi::current_stream() const {
  void* stream = nullptr;
  if (exchange_->current_stream(device_.device_type, device_.device_id, &stream) != 0)
    throw nb::python_error();
  return stream;
}

nb::tuple TorchApi::layout(DType dtype, std::span<const std::int64_t> shape,
                           std::span<const std::int64_t> strides) const {
  return nb::make_tuple(tuple_of(shape), tuple_of(strides), dtypes_[nb::cast(dtype)]);
}

nb::object TorchApi::allocate(const nb::tuple& layout) const {
  PyObject* tensor = PyObject_Call(allocate_.ptr(), layout.ptr(), nullptr);
  if (tensor == nullptr) throw nb::python_error();
  return nb::steal(tensor);
}

nb::object TorchApi::view(nb::handle base, const nb::tuple& layout, nb::handle offset) const {
  return view_(base, layout[0], layout[1], offset);
}

}  // namespace meshfuse::python
