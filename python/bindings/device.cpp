#include "exchange.h"
#include "meshfuse/piece.h"

namespace meshfuse::python {
namespace {

struct OwnedStream {
  std::shared_ptr<void> stream;
};

void bind_shared_tensor(nb::module_& m) {
  nb::class_<SharedTensor>(m, "DeviceTensor", "A view of device or host memory, which `from_dlpack` takes.")
      .def_prop_ro("dtype", [](const SharedTensor& t) { return t.view.dtype; })
      .def_prop_ro("shape", [](const SharedTensor& t) { return t.view.shape; })
      .def_prop_ro(
          "strides", [](const SharedTensor& t) { return strides_of(t.view); }, "In elements.")
      .def_prop_ro("address",
                   [](const SharedTensor& t) { return reinterpret_cast<std::uintptr_t>(t.view.data); })
      .def("__dlpack__", &export_tensor, nb::sig("def __dlpack__(self, **options: object) -> typing.Any"))
      .def("__dlpack_device__", [](const SharedTensor& t) {
        return std::pair<int, int>(t.view.device.device_type, t.view.device.device_id);
      });
  m.def(
      "upload",
      [](const Device& device, nb::handle tensor, std::vector<std::int64_t> strides, std::int64_t offset) {
        return SharedTensor{upload(device, import_host_tensor("tensor", tensor), std::move(strides), offset),
                            device};
      },
      "device"_a, "tensor"_a, "strides"_a = nb::tuple(), "offset"_a = 0,
      "Copies a host tensor to the device.");
  m.def(
      "download",
      [](const Device& device, nb::handle tensor, std::uintptr_t stream) {
        const DeviceTensor view = import_tensor("tensor", tensor, Use::Read, pointer_from(stream));
        return share(download(device, view, pointer_from(stream)));
      },
      "device"_a, "tensor"_a, "stream"_a = 0, "Copies a tensor to the host, after the work on the stream.");
}

}  // namespace

void bind_device(nb::module_& m) {
  nb::enum_<DeviceKind>(m, "DeviceKind")
      .value("Auto", DeviceKind::Auto)
      .value("Cuda", DeviceKind::Cuda)
      .value("Emulator", DeviceKind::Emulator);
  nb::class_<OwnedStream>(m, "Stream", "A stream that lasts as long as this object.")
      .def_prop_ro("handle",
                   [](const OwnedStream& s) { return reinterpret_cast<std::uintptr_t>(s.stream.get()); });
  nb::class_<Device>(m, "Device", "A GPU or the emulator.")
      .def_static(
          "open",
          [](DeviceKind kind, int ordinal, const std::string& arch) {
            return Device::open({kind, ordinal, arch});
          },
          "kind"_a = DeviceKind::Auto, "ordinal"_a = -1, "arch"_a = "")
      .def_static("gpu_count", &Device::gpu_count)
      .def_prop_ro("kind", &Device::kind)
      .def_prop_ro("ordinal", &Device::ordinal)
      .def_prop_ro("arch", &Device::arch)
      .def("__repr__", &Device::description)
      .def("create_stream", [](const Device& device) { return OwnedStream{device.create_stream()}; })
      .def(
          "synchronize",
          [](const Device& device, std::uintptr_t stream) { device.synchronize(pointer_from(stream)); },
          "stream"_a = 0, WithoutGil());
  bind_shared_tensor(m);
}

}  // namespace meshfuse::python
