// reordered_copy.fusion through the C++ API: eight ranks on threads, sharing a GPU or the emulator.

#include <meshfuse/executor.h>
#include <meshfuse/ops.h>

#include <iostream>

namespace {

meshfuse::Fusion reordered_copy() {
  using meshfuse::replicated;
  meshfuse::Fusion fusion;
  const auto mesh = fusion.mesh({{"dp", 2}, {"cy", 2}, {"cx", 2}});
  const auto b = fusion.dim("b");
  const auto s = fusion.dim("s");
  const std::vector<meshfuse::Shard> shard{mesh["dp"], replicated, replicated, mesh["cx"], mesh["cy"]};
  const auto x = fusion.input("x", meshfuse::DType::BF16, {b, 128, s, s, 2}, {.shard = shard});
  fusion.output("y", clone(x), {.shard = shard, .order = {2, 0, 1, 3, 4}});
  return fusion;
}

}  // namespace

int main() try {
  const meshfuse::Fusion fusion = reordered_copy();
  const meshfuse::SizeValues sizes{{"b", 6}, {"s", 10}};
  const meshfuse::HostTensors inputs = meshfuse::random_inputs(fusion, 0, {.sizes = sizes});
  std::cout << to_text(meshfuse::Planner(fusion).describe({.sizes = sizes}));

  // With one process a rank, the communicator would be meshfuse::mpi::connect(MPI_COMM_WORLD).
  meshfuse::HostTensors outputs;
  meshfuse::run_in_process(fusion.world_size(), [&](const meshfuse::Communicator& communicator) {
    const meshfuse::Executor executor(fusion, communicator);
    const meshfuse::DeviceTensors pieces = executor.scatter(inputs, sizes);
    const meshfuse::DeviceTensors results = executor.run({{"x", pieces.at("x")}}, {.sizes = sizes});
    auto gathered = executor.gather(results, sizes);
    if (communicator.rank() == 0) outputs = std::move(gathered.whole);
  });

  const auto y = compare_with_reference(fusion, inputs, outputs, {.sizes = sizes}).front();
  std::cout << y.mismatches << " of " << y.elements << " elements differ from the reference\n";
  return y.mismatches == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
