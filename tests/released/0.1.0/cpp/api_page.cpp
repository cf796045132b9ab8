// The C++ blocks of docs/api.md.

#undef NDEBUG
#include <meshfuse/executor.h>
#include <meshfuse/ops.h>
#include <cassert>

int main() {
  using namespace meshfuse;

  Fusion f;
  const Mesh mesh = f.mesh({{"dp", 2}, {"tp", 2}});
  const Size t = f.dim("t");
  const Tensor x = f.input("x", DType::BF16, {t, 256}, {.shard = {mesh["dp"], mesh["tp"]}});
  const Tensor b = f.input("b", DType::BF16, {256}, {.shard = {mesh["tp"]}});
  f.output("y", gelu(x + b), {.shard = {mesh["dp"], replicated}});

  const SizeValues sizes{{"t", 9}};
  const HostTensors whole = random_inputs(f, 0, {.sizes = sizes});

  run_in_process(4, [&](const Communicator& communicator) {
    const Executor executor(f, communicator);
    const DeviceTensors mine = executor.scatter(whole, sizes);
    const DeviceTensors outputs = executor.run({{"x", mine.at("x")}, {"b", mine.at("b")}}, {.sizes = sizes});
    executor.synchronize();
    assert(outputs.at("y").shape[0] == (executor.rank() < 2 ? 5 : 4));

    const Executor::Gathered gathered = executor.gather(outputs, sizes);
    if (executor.rank() == 0) {
      assert(compare_with_reference(f, whole, gathered.whole, {.sizes = sizes})[0].mismatches == 0);
    }
  });

  Fusion scaled;
  scaled.output("y", scaled.input("x", DType::F32, {scaled.dim("n")}) * scaled.scalar("a", 2.0));
  const Device device = Device::open();
  const Executor executor(scaled, device);

  HostTensor values = HostTensor::zeros(DType::F32, {1000});
  values.set(7, 1.5);
  const DeviceTensor input = upload(device, values);

  const CallLayout layout = executor.layout({{"x", input}});
  DeviceTensor output = layout.outputs.at("y");
  output.data = device.allocate(1000 * sizeof(float));
  auto* workspace = static_cast<std::byte*>(device.allocate(layout.workspace_bytes));

  executor.run_into({{"x", input}}, {{"y", output}}, {.workspace = {workspace, layout.workspace_bytes}});
  assert(download(device, output).get(7) == Number(3.0));

  BoundCall call = executor.bind({{"x", input}}, {{"y", output}});
  const DeviceTensor next = upload(device, values, {}, /*offset=*/1);
  call.set_input("x", next.data);
  call.set_scalar("a", 4.0);
  call.run();
  assert(download(device, output).get(7) == Number(6.0));

  const PlanDescription measured = call.profile();
  assert(measured.steps[0].measured_seconds.has_value());

  const Planner planner(f);
  const Piece piece = planner.input_piece("x", /*rank=*/3, sizes);
  assert(piece.indices[0][0] == (IndexRange{5, 9}) && piece.indices[1][0] == (IndexRange{128, 256}));

  const PlanDescription plan = planner.describe({.rank = 3, .arch = "sm_90", .sizes = sizes});
  const AccessDescription& load = plan.steps[0].tensors[0].accesses[0];
  assert(load.width == 8 && load.projected_extent >= 8);
  assert(to_text(plan).find(load.reason) != std::string::npos);
}
