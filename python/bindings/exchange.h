#pragma once

#include "bindings.h"
#include "meshfuse/device_tensor.h"
#include "meshfuse/reference.h"

// Tensors between Python and the library, by DLPack.
namespace meshfuse::python {

/// Python's DeviceTensor: a view, and where the work that fills it was queued.
struct SharedTensor {
  DeviceTensor view;
  std::optional<Device> device;
  Stream stream = nullptr;
};

using SharedTensors = std::map<std::string, SharedTensor>;
/// By name, objects with `__dlpack__` or DLPack capsules.
using ForeignTensors = std::map<std::string, nb::object>;

enum class Use : std::uint8_t { Read, Write };

/// A view that keeps `source` alive, and is ready for work on `stream`. Errors call it `name`.
DeviceTensor import_tensor(std::string_view name, nb::handle source, Use use, Stream stream = nullptr);
DeviceTensors import_tensors(const ForeignTensors& sources, Use use, Stream stream = nullptr);
/// The bytes of a contiguous tensor on `device`.
std::span<std::byte> bytes_of(std::string_view name, const DeviceTensor& tensor, const Device& device);
SharedTensors share(const DeviceTensors& tensors, const Device& device, Stream stream = nullptr);
/// A DLPack capsule. `options` are those of `__dlpack__`.
nb::object export_tensor(const SharedTensor& tensor, const nb::kwargs& options);

/// A dense copy of a tensor in host memory.
HostTensor import_host_tensor(std::string_view name, nb::handle source);
HostTensors import_host_tensors(const ForeignTensors& sources);
SharedTensor share(HostTensor tensor);
SharedTensors share(HostTensors tensors);

/// Never empty for a tensor with dims.
std::vector<std::int64_t> strides_of(const DeviceTensor& tensor);

}  // namespace meshfuse::python
