#pragma once

#include <algorithm>

#include "meshfuse/program_text.h"
#include "runtime/device_memory.h"
#include "runtime/step_runner.h"
#include "support/check.h"

namespace meshfuse {

/// One rank's call, with a copy of its plan in which a test can plant a bug that no verifier then sees.
class EditedCall {
 public:
  EditedCall(std::string_view program, const Communicator& communicator)
      : fusion_(read_program(program)),
        executor_(fusion_, communicator),
        inputs_(executor_.scatter(random_inputs(fusion_))),
        outputs_(executor_.bind(inputs_).outputs()),
        runtime_(fusion_, communicator.device(), communicator, {}),
        stream_(communicator.device().create_stream()) {
    communicator.device().synchronize();  // the tensors are allocated on the default stream
    runtime_.reader().read(inputs_, outputs_, {}, arguments_);
    loaded = *runtime_.load(arguments_.signature);
    reusable_ = std::make_shared<compile::ReusablePlan>(*loaded.call.reusable);
    loaded.call.reusable = reusable_;
    runner_.use(loaded);
    runner_.set_scalars({});
  }

  dataflow::BufferId buffer(std::string_view name) const {
    const auto& buffers = reusable_->plan.buffers();
    const auto found = std::ranges::find(buffers, name, &dataflow::PlanBuffer::name);
    if (found == buffers.end()) fail("the plan has no buffer {}", name);
    return static_cast<dataflow::BufferId>(found - buffers.begin());
  }
  host::StepId writer_of(std::string_view name) const {
    for (host::StepId id = 0; const host::Step& step : reusable_->plan.steps) {
      if (std::ranges::count(step.writes, buffer(name), &host::Region::buffer) > 0) return id;
      ++id;
    }
    fail("no step writes {}", name);
  }

  void drop_the_wait_before(std::string_view name) {
    std::vector<host::StepId>& after = reusable_->plan.steps[writer_of(name)].after;
    if (after.empty()) fail("the step that writes {} waits for nothing", name);
    after.clear();
  }
  void put_in_the_place_of(std::string_view name, std::string_view other) {
    loaded.call.buffers[buffer(name)].workspace_offset = loaded.call.buffers[buffer(other)].workspace_offset;
  }

  Stream stream() const { return stream_.get(); }
  /// As an executor does.
  void run() {
    runtime_.or_abort([&] {
      const DeviceMemory workspace(runtime_.device(), nullptr, loaded.workspace_bytes, stream());
      runner_.run({arguments_.addresses, workspace.data()}, stream(), nullptr);
    });
  }
  void synchronize() const { runtime_.synchronize(stream()); }

  LoadedPlan loaded;

 private:
  Fusion fusion_;
  Executor executor_;
  DeviceTensors inputs_, outputs_;
  RankRuntime runtime_;
  std::shared_ptr<void> stream_;
  CallArguments arguments_;
  std::shared_ptr<compile::ReusablePlan> reusable_;
  StepRunner runner_{runtime_};
};

/// The gather of `whole` runs beside the product `h`.
inline constexpr std::string_view kPrefetch = R"(
m = mesh(d=2)
x = input(f32, [8, 16], shard=[d, None])
w = input(f32, [16, 16])
v = input(f32, [16, 16], shard=[d, None])
whole = reshard(v, [None, None])
h = matmul(x, w)
y = matmul(h, whole)
output(y)
)";

/// The gather reads `v` beside the product `h`, and then `u` overwrites it.
inline constexpr std::string_view kOverwriteAfterGather = R"(
m = mesh(d=2)
w = input(f32, [16, 16])
v = input(f32, [16, 16], shard=[d, None])
whole = reshard(v, [None, None])
h = matmul(v, w)
u = h + v
output(whole)
output(u, into=v)
)";

/// The kernel `a` runs beside the first gather, and the second needs it.
inline constexpr std::string_view kKernelBetweenGathers = R"(
m = mesh(d=2)
x = input(f32, [8, 16], shard=[d, None])
v = input(f32, [16, 16], shard=[d, None])
whole = reshard(v, [None, None])
a = exp(x)
b = reshard(a, [None, None])
y = matmul(b, whole)
output(y)
)";

}  // namespace meshfuse
