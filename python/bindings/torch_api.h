#pragma once

#include <optional>
#include <span>

#include "bindings.h"
#include "meshfuse/device_tensor.h"

namespace meshfuse::python {

/// What a call needs of PyTorch on one device. It reaches PyTorch's C++ through functions that PyTorch shows
/// to Python, so it links nothing and runs no bytecode. All of it needs the GIL.
class TorchApi {
 public:
  /// `dtypes` gives PyTorch's for each of ours.
  TorchApi(const Device& device, nb::dict dtypes);

  /// Makes the device PyTorch's current one, on which `allocate` works.
  class DeviceScope {
   public:
    explicit DeviceScope(const TorchApi& torch);
    ~DeviceScope();
    DeviceScope(const DeviceScope&) = delete;
    DeviceScope& operator=(const DeviceScope&) = delete;

   private:
    const TorchApi& torch_;
    nb::object previous_;
  };

  /// A view with no byte offset, valid while the tensor lives unchanged. Nothing for what is no plain tensor,
  /// or does not simply have its values at its address.
  std::optional<DLTensor> read(nb::handle tensor) const;
  /// Of a tensor that `allocate` has made.
  void* address_of(nb::handle tensor) const;
  /// Whether the caller's reference is the only way to the tensor's storage, which has just these bytes.
  bool owns_its_memory_alone(nb::handle tensor, size_t bytes) const;
  Stream current_stream() const;
  bool is_capturing() const;

  /// What `allocate` takes. Making it is as slow as allocating, so keep it.
  nb::tuple layout(DType dtype, std::span<const std::int64_t> shape,
                   std::span<const std::int64_t> strides) const;
  nb::object allocate(const nb::tuple& layout) const;
  /// The base's memory in that layout, from `offset` elements past its first. Autograd knows nothing of it.
  nb::object view(nb::handle base, const nb::tuple& layout, nb::handle offset) const;

 private:
  struct ExchangeApi;

  /// Any but a subclass that keeps its values in its own way.
  bool has_plain_type(nb::handle tensor) const;

  DLDevice device_;
  nb::dict dtypes_;
  const ExchangeApi* exchange_;
  nb::object tensor_type_, parameter_type_, is_negated_;
  nb::object allocate_, view_, storage_users_, enter_device_, leave_device_, is_capturing_;
};

}  // namespace meshfuse::python
