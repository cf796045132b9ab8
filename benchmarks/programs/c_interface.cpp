// Lets any Python run a program on PyTorch's memory and stream, through ctypes. The meshfuse package
// would tie the benchmark to the Python that it was built for.
#include <fmt/format.h>

#include "measure.h"
#include "meshfuse/executor.h"

namespace meshfuse::benchmark {

struct OpenProgram {
  Executor executor;
  /// The inputs, then the outputs that overwrite none.
  std::vector<std::pair<std::string, DeviceTensor>> tensors;
  size_t input_count = 0;
  std::string tensors_json;

  OpenProgram(const Fusion& fusion, const Device& device) : executor(fusion, device) {
    std::vector<std::string> entries;
    const auto declare = [&](const auto& declared, std::string_view role, const std::string& memory) {
      DeviceTensor tensor{.dtype = declared.dtype, .device = to_dlpack(device)};
      for (const Size& extent : declared.shape) tensor.shape.push_back(extent.evaluate());
      entries.push_back(
          fmt::format(R"({{"name": "{}", "role": "{}", "memory": "{}", "dtype": "{}", "shape": [{}]}})",
                      declared.name, role, memory, name_of(tensor.dtype), fmt::join(tensor.shape, ", ")));
      if (memory == declared.name) tensors.emplace_back(declared.name, std::move(tensor));
    };
    for (const InputDescription& input : fusion.inputs()) declare(input, "input", input.name);
    input_count = tensors.size();
    for (const OutputDescription& output : fusion.outputs())
      declare(output, "output", output.into.value_or(output.name));
    tensors_json = fmt::format("[{}]", fmt::join(entries, ", "));
  }

  void run(void* const* addresses, Stream stream) {
    std::vector<NamedTensor> named;
    for (auto& [name, tensor] : tensors) {
      tensor.data = addresses[named.size()];
      named.push_back({name, tensor});
    }
    const std::span<const NamedTensor> all = named;
    executor.run_into(all.first(input_count), all.subspan(input_count), {.stream = stream});
  }
};

namespace {

/// Null if `body` succeeds.
template <typename Body>
const char* error_of(const Body& body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* open_program(const char* path, const char* sizes, bool on_gpu, void** program,
                         const char** tensors_json) {
  return error_of([&] {
    const Device device = Device::open({.kind = on_gpu ? DeviceKind::Cuda : DeviceKind::Emulator});
    auto* opened = new OpenProgram(read_sized(path, sizes), device);
    *tensors_json = opened->tensors_json.c_str();
    *program = opened;
  });
}

const char* run_program(void* program, void* const* addresses, Stream stream) {
  return error_of([&] { static_cast<OpenProgram*>(program)->run(addresses, stream); });
}

void close_program(void* program) { delete static_cast<OpenProgram*>(program); }
}
#pragma GCC visibility pop

}  // namespace meshfuse::benchmark
