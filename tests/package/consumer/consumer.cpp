// Uses an installed or fetched meshfuse as another project would.
#include <meshfuse/executor.h>
#include <meshfuse/ops.h>
#ifdef WITH_MPI
#include <meshfuse/mpi.h>
#endif

#include <vector>

namespace mf = meshfuse;

namespace {

bool computes_and_refuses(const mf::Communicator& communicator) {
  mf::Fusion fusion;
  fusion.output("y", fusion.input("x", mf::DType::F32, {fusion.dim("n")}) * 2 + 1);
  const mf::Executor executor(fusion, communicator);
  std::vector<float> x{1, 2, 3}, y(3);
  executor.run_into({{"x", mf::DeviceTensor{x.data(), mf::DType::F32, {3}}}},
                    {{"y", mf::DeviceTensor{y.data(), mf::DType::F32, {3}}}});
  executor.synchronize();
  try {
    executor.run({});
  } catch (const mf::Error&) {  // the type must cross the library's border
    return y == std::vector<float>{3, 5, 7};
  }
  return false;
}

}  // namespace

int main() {
  const mf::ConnectOptions options{.device = mf::Device::open({.kind = mf::DeviceKind::Emulator})};
#ifdef WITH_MPI
  MPI_Init(nullptr, nullptr);
  const bool passed = computes_and_refuses(mf::mpi::connect(MPI_COMM_WORLD, options));
  MPI_Finalize();
#else
  const bool passed = computes_and_refuses(mf::connect_in_process(1, options)[0]);
#endif
  return passed ? 0 : 1;
}
