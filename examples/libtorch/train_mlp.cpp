// Trains a tensor-parallel MLP whose forward pass, backward pass and AdamW update are three fusions, and
// checks each step against unsharded libtorch autograd.
//
//   mpirun -np 4 train_mlp

#include <meshfuse/torch.h>

#include <meshfuse/mpi.h>
#include <meshfuse/ops.h>
#include <torch/optim/adamw.h>
#include <torch/types.h>
#include <torch/utils.h>

#include <cmath>
#include <cstdio>

namespace {

namespace mf = meshfuse;
using mf::libtorch::Tensors;

constexpr int kBatch = 16, kWidth = 24, kHidden = 50;  // 4 ranks hold 13, 13, 13 and 11 hidden units
constexpr int kSteps = 20;
constexpr double kRate = 0.01, kBeta1 = 0.9, kBeta2 = 0.999, kEpsilon = 1e-8, kDecay = 0.1;
constexpr double kTolerance = 1e-4;

/// Every tensor is either replicated, or sharded on its hidden dim.
class Program {
 public:
  explicit Program(int ranks) : tp_(fusion.mesh({{"tp", ranks}})["tp"]) {}

  mf::Tensor input(const std::string& name, const std::vector<mf::Size>& shape) {
    return fusion.input(name, mf::DType::F32, shape, {.shard = sharding(shape)});
  }
  void output(const std::string& name, const mf::Tensor& tensor) {
    fusion.output(name, tensor, {.shard = sharding(tensor.shape())});
  }

  mf::Fusion fusion;

 private:
  std::vector<mf::Shard> sharding(const std::vector<mf::Size>& shape) const {
    std::vector<mf::Shard> dims;
    dims.reserve(shape.size());
    for (const mf::Size& extent : shape)
      dims.push_back(extent.constant() == kHidden ? mf::Shard(tp_) : mf::replicated);
    return dims;
  }

  mf::MeshAxis tp_;
};

/// The second matmul leaves partial sums, so meshfuse puts an all-reduce after it.
mf::Fusion forward_pass(int ranks) {
  Program p(ranks);
  const mf::Tensor x = p.input("x", {kBatch, kWidth});
  const mf::Tensor w1 = p.input("w1", {kHidden, kWidth});
  const mf::Tensor b1 = p.input("b1", {kHidden});
  const mf::Tensor w2 = p.input("w2", {kWidth, kHidden});
  const mf::Tensor z = linear(x, w1, b1);
  const mf::Tensor error = linear(silu(z), w2) - p.input("target", {kBatch, kWidth});
  p.output("z", z);
  p.output("error", error);
  p.output("loss", mean(error * error));
  return p.fusion;
}

mf::Fusion backward_pass(int ranks) {
  Program p(ranks);
  const mf::Tensor z = p.input("z", {kBatch, kHidden});
  const mf::Tensor dy = p.input("error", {kBatch, kWidth}) * (2.0 / (kBatch * kWidth));
  const mf::Tensor gate = sigmoid(z);
  const mf::Tensor dz = matmul(dy, p.input("w2", {kWidth, kHidden})) * gate * (1 + z * (1 - gate));
  p.output("w1.grad", matmul(transpose(dz, 0, 1), p.input("x", {kBatch, kWidth})));
  p.output("b1.grad", sum(dz, 0));
  p.output("w2.grad", matmul(transpose(dy, 0, 1), z * gate));
  return p.fusion;
}

/// Updates every parameter and its moments in place. The step is a scalar, so nothing compiles twice.
mf::Fusion adamw_update(int ranks, const Tensors& parameters) {
  Program p(ranks);
  const mf::Tensor step = p.fusion.scalar("step", 1.0);
  for (const auto& [name, whole] : parameters) {
    const std::vector<mf::Size> shape(whole.sizes().begin(), whole.sizes().end());
    const mf::Tensor weight = p.input(name, shape);
    const mf::Tensor grad = p.input(name + ".grad", shape);
    const mf::Tensor old_m = p.input(name + ".m", shape);
    const mf::Tensor old_v = p.input(name + ".v", shape);
    const mf::Tensor m = kBeta1 * old_m + (1 - kBeta1) * grad;
    const mf::Tensor v = kBeta2 * old_v + (1 - kBeta2) * grad * grad;
    const mf::Tensor direction =
        m / (1 - mf::pow(kBeta1, step)) / (sqrt(v / (1 - mf::pow(kBeta2, step))) + kEpsilon);
    p.fusion.output(name + ".next", weight * (1 - kRate * kDecay) - kRate * direction, {.into = weight});
    p.fusion.output(name + ".m.next", m, {.into = old_m});
    p.fusion.output(name + ".v.next", v, {.into = old_v});
  }
  return p.fusion;
}

/// A copy of what this rank holds of `whole`.
at::Tensor own_piece(const mf::Executor& executor, const std::string& name, at::Tensor whole) {
  const mf::Piece piece = executor.planner().input_piece(name, executor.rank());
  for (int dim = 0; dim < whole.dim(); ++dim) {
    const mf::IndexRange held = piece.indices[dim].empty() ? mf::IndexRange{} : piece.indices[dim].front();
    whole = whole.slice(dim, held.begin, held.end);
  }
  return whole.detach().to(mf::libtorch::device_of(executor.device())).clone(at::MemoryFormat::Contiguous);
}

/// Runs a fusion on the tensors of `state` that it names, and stores its outputs there.
void apply(const mf::Executor& executor, Tensors& state, const mf::ScalarValues& scalars = {}) {
  Tensors inputs;
  for (const auto& input : executor.planner().fusion().inputs()) inputs[input.name] = state.at(input.name);
  for (const auto& [name, tensor] : mf::libtorch::run(executor, inputs, {}, scalars)) state[name] = tensor;
}

bool train(const mf::Communicator& ranks) {
  torch::manual_seed(0);  // so every rank draws the same parameters and batches
  Tensors whole{{"w1", torch::randn({kHidden, kWidth}) * 0.2},
                {"b1", torch::randn({kHidden}) * 0.1},
                {"w2", torch::randn({kWidth, kHidden}) * 0.2}};
  const mf::Executor forward(forward_pass(ranks.size()), ranks);
  const mf::Executor backward(backward_pass(ranks.size()), ranks);
  const mf::Executor update(adamw_update(ranks.size(), whole), ranks);

  Tensors state;
  std::vector<at::Tensor> parameters;
  for (const auto& [name, tensor] : whole) {
    state[name] = own_piece(update, name, tensor);
    state[name + ".m"] = torch::zeros_like(state[name]);
    state[name + ".v"] = torch::zeros_like(state[name]);
    parameters.push_back(tensor.requires_grad_());
  }
  torch::optim::AdamW optimizer(
      parameters,
      torch::optim::AdamWOptions(kRate).betas({kBeta1, kBeta2}).eps(kEpsilon).weight_decay(kDecay));

  bool matches = true;
  for (int step = 1; step <= kSteps; ++step) {
    const at::Tensor x = torch::randn({kBatch, kWidth});
    const at::Tensor target = torch::sin(x.roll(1, 1));
    state["x"] = own_piece(forward, "x", x);
    state["target"] = own_piece(forward, "target", target);
    apply(forward, state);
    apply(backward, state);
    apply(update, state, {{"step", static_cast<double>(step)}});

    optimizer.zero_grad();
    const at::Tensor hidden = torch::silu(torch::linear(x, whole["w1"], whole["b1"]));
    const at::Tensor expected = torch::mse_loss(torch::linear(hidden, whole["w2"]), target);
    expected.backward();
    // AdamW hides a wrong scale of the gradients from the loss, so they are compared too.
    for (const auto& [name, tensor] : whole) {
      matches &= state[name + ".grad"].allclose(own_piece(update, name, tensor.grad()), kTolerance, 1e-6);
    }
    optimizer.step();

    const auto loss = state["loss"].item<double>();
    matches &= std::abs(loss - expected.item<double>()) <= kTolerance * loss;
    if (ranks.rank() == 0)
      std::printf("step %2d  loss %.7f  libtorch %.7f\n", step, loss, expected.item<double>());
  }
  return matches;
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    if (!train(mf::mpi::connect(MPI_COMM_WORLD)))
      throw mf::Error("a loss or a gradient differs from libtorch's");
  } catch (const std::exception& error) {
    std::fprintf(stderr, "train_mlp: %s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
