#pragma once

#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>
#include <string>

#include "harness/run_program.h"
#include "harness/scoped_variable.h"
#include "meshfuse/program_text.h"

namespace meshfuse {

/// The message of the Error that `action` throws.
template <typename Action>
std::string error_of(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

inline Device emulator() { return Device::open({.kind = DeviceKind::Emulator}); }

/// f32 values `first`, `first` + 1, ...
inline HostTensor counting(std::vector<std::int64_t> shape, int first = 0) {
  HostTensor tensor = HostTensor::zeros(DType::F32, std::move(shape));
  for (std::int64_t i = 0; i < tensor.element_count(); ++i) tensor.set(i, first + i);
  return tensor;
}

inline std::vector<double> values_of(const Device& device, const DeviceTensor& tensor) {
  const HostTensor host = download(device, tensor);
  std::vector<double> values;
  for (std::int64_t i = 0; i < host.element_count(); ++i) values.push_back(std::get<double>(host.get(i)));
  return values;
}

struct ScratchFolder {
  ScratchFolder() { EXPECT_NE(mkdtemp(path.data()), nullptr); }
  ~ScratchFolder() { std::filesystem::remove_all(path); }
  std::string path = ::testing::TempDir() + "meshfuse-XXXXXX";
};

}  // namespace meshfuse
