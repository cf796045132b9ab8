// Times the bias-GELU workload beside a device copy of as many bytes. It needs no Python.
#include "device/device.h"
#include "measure.h"
#include "meshfuse/executor.h"

namespace meshfuse::benchmark {
namespace {

constexpr std::int64_t kSampleRows = 8;

/// The median of the intervals between runs that are all queued at once.
template <typename Run>
double device_seconds(const Device& device, int repeats, const Run& run) {
  std::vector<std::unique_ptr<Event>> events(repeats + 1);
  for (auto& event : events) event = device.impl().create_event();
  for (const auto& event : events) {
    run();
    event->record(nullptr);
  }
  std::vector<double> seconds(repeats);
  for (int i = 0; i < repeats; ++i) seconds[i] = events[i + 1]->seconds_since(*events[i]);
  return median(seconds);
}

void time_beside_copy(Words arguments) {
  const Fusion fusion = read_sized(arguments[0], arguments[1]);
  const Device device = Device::open();
  const bool on_gpu = device.kind() == DeviceKind::Cuda;
  const std::int64_t copies = fusion.default_sizes().at("rows") / kSampleRows;

  // A few random rows, repeated, so that the reference evaluator can vouch for every element.
  const ReferenceOptions small{.sizes = {{"rows", kSampleRows}}};
  const HostTensors sample = random_inputs(fusion, 0, small);
  HostTensor whole = sample.at("x");
  const std::vector<std::byte>& rows = sample.at("x").bytes;
  whole.shape[0] *= copies;
  whole.bytes.resize(rows.size() * copies);
  for (std::int64_t i = 0; i < copies; ++i) std::ranges::copy(rows, &whole.bytes[i * rows.size()]);
  const DeviceTensor x = upload(device, whole), y = upload(device, whole);
  const DeviceTensor bias = upload(device, sample.at("bias"));

  const Executor executor(fusion, device);
  BoundCall call = executor.bind({{"x", x}, {"bias", bias}}, {{"y", y}});
  const int repeats = on_gpu ? 51 : 1;
  const size_t bytes = whole.bytes.size();
  const double copy_seconds = device_seconds(device, repeats, [&] { device.copy(y.data, x.data, bytes); });
  const double seconds = device_seconds(device, repeats, [&] { call.run(); });
  executor.synchronize();

  HostTensor result = download(device, y);
  if (!std::equal(result.bytes.begin() + std::ssize(rows), result.bytes.end(), result.bytes.begin()))
    throw Error("equal rows of x gave different rows of y");
  result.shape[0] = kSampleRows;
  result.bytes.resize(rows.size());
  const Comparison comparison = compare_with_reference(fusion, sample, {{"y", result}}, small)[0];
  if (comparison.mismatches > 0) throw Error("y" + comparison.first_mismatch);
  fmt::print(R"({{"device": "{}", "on_gpu": {}, "bytes": {}, "seconds": {}, "copy_seconds": {}}})"
             "\n",
             device.description(), on_gpu, 2 * bytes, seconds, copy_seconds);
}

}  // namespace
}  // namespace meshfuse::benchmark

int main(int argc, char** argv) {
  using namespace meshfuse::benchmark;
  return run_main({argv, argv + argc}, 2, "bias_gelu.fusion SIZES", time_beside_copy);
}
