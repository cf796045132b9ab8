// Every function, class and field of the public headers, but for mpi.h and torch.h. Each struct is built
// with designated initializers that name all of its fields, which fixes their order.

#undef NDEBUG
#include <meshfuse/communicator.h>
#include <meshfuse/device.h>
#include <meshfuse/device_tensor.h>
#include <meshfuse/dtype.h>
#include <meshfuse/error.h>
#include <meshfuse/executor.h>
#include <meshfuse/export.h>
#include <meshfuse/fusion.h>
#include <meshfuse/mesh.h>
#include <meshfuse/op_table.h>
#include <meshfuse/ops.h>
#include <meshfuse/parallel_type.h>
#include <meshfuse/piece.h>
#include <meshfuse/plan_description.h>
#include <meshfuse/planner.h>
#include <meshfuse/program_text.h>
#include <meshfuse/reference.h>
#include <meshfuse/size.h>
#include <meshfuse/tensor.h>

#include <algorithm>
#include <cassert>
#include <cmath>
#include <type_traits>

using namespace meshfuse;

namespace {

using Extents = std::vector<std::int64_t>;

static_assert(std::is_base_of_v<std::runtime_error, Error>);
static_assert(std::is_base_of_v<std::logic_error, InternalError>);

bool has(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

/// The message of the Error that `work` throws.
std::string refusal(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

Device emulator() { return Device::open({.kind = DeviceKind::Emulator, .ordinal = -1, .arch = "sm_90"}); }

void dtypes() {
  using enum DType;
  int position = 0;
  for (const DType dtype : {F64, F32, F16, BF16, F8E4M3, F8E5M2, I64, I32, I16, I8, U8, Bool}) {
    assert(dtype_named(name_of(dtype)) == dtype && from_dlpack(to_dlpack(dtype)) == dtype);
    assert(size_of(dtype) * 8 == to_dlpack(dtype).bits && is_floating(dtype) == (position++ < 6));
  }
}

void sizes() {
  Fusion f;
  const Size n = f.dim("n", 7);
  assert(!n.constant() && Size().constant() == 0 && n.to_string() == "n");
  assert(((n + 1) * 2 - -n).evaluate() == 23 && (n / 2 + n % 4).evaluate({{"n", 9}}) == 5);
  assert(smaller(n, 3).evaluate() == 3 && larger(n, 3).evaluate() == 7);
}

void pointwise_ops() {
  const std::initializer_list<UnaryOp> unary{
      clone, neg,     abs,  sign,  floor, ceil,  round,       trunc,      exp, exp2,
      expm1, log,     log2, log1p, sqrt,  rsqrt, reciprocal,  sin,        cos, tanh,
      erf,   sigmoid, relu, silu,  gelu,  isnan, logical_not, bitwise_not};
  const std::initializer_list<BinaryOp> binary{
      add, sub, mul, div, floor_divide, remainder,   fmod,       pow,         maximum,    minimum,    eq,
      ne,  lt,  le,  gt,  ge,           logical_and, logical_or, bitwise_and, bitwise_or, bitwise_xor};
  Fusion f;
  const Tensor i = f.input("i", DType::I32, {3});
  for (const UnaryOp op : unary) {
    assert(op(i).rank() == 1 && std::ranges::count(kUnaryOps, op, &NamedOp<UnaryOp>::op) == 1);
  }
  for (const BinaryOp op : binary) {
    assert(op(i, 2).rank() == 1 && std::ranges::count(kBinaryOps, op, &NamedOp<BinaryOp>::op) == 1);
  }
  assert(std::string(NamedOp<UnaryOp>{.name = "neg", .op = neg}.name) == "neg");
  assert(((-i + 1 - Size(2)) * true % Number(5.0) / 2.F).dtype() == DType::F32);
  assert(where(gt(i, 0), clamp(i, 0, std::nullopt), 1).dtype() == DType::I32);
  assert(cast(cast(i, DType::F32), DType::F8E4M3, true).dtype() == DType::F8E4M3);
  const Tensor three = f.number(1) + 2;
  assert(three.is_number() && three.constant() == Number(std::int64_t{3}));
}

Extents extents_of(const Tensor& x) {
  Extents extents;
  for (const Size& extent : x.shape()) extents.push_back(extent.evaluate());
  return extents;
}

void other_ops() {
  Fusion f;
  const Tensor x = f.input("x", DType::BF16, {4, 6});
  const Tensor w = f.full(DType::BF16, {6}, 1.0);
  const Tensor rows = f.arange(DType::I64, 4);
  const auto expect = [](const Extents& extents, std::initializer_list<Tensor> tensors) {
    for (const Tensor& tensor : tensors) assert(extents_of(tensor) == extents);
  };
  expect({6, 4}, {reshape(x, {-1, 4}), permute(x, {1, 0}), transpose(x, 0, 1)});
  expect({4, 6}, {f.rand({4, 6}, 1), f.rand({4, 6}, 1, 2), expand(w, {4, -1}), squeeze(unsqueeze(x, 0), 0),
                  pad(x, 1, 1, -1), pad(x, 1, -1, 1, 9), index_select(x, 0, rows), index_add(x, 0, rows, x),
                  softmax(x, 1), log_softmax(x, 1), rms_norm(x, w, 1e-5), layer_norm(x, w, {}, 1e-5)});
  expect({4, 3}, {slice(x, 1, 3, std::nullopt), slice(x, 1, {}, 6, 2)});
  expect({8, 6}, {cat({x, x}), cat({x, x}, 0)});
  expect({4, 1}, {gather(x, 1, unsqueeze(rows, 1)), sum(x, 1, true), mean(x, {1}, true), amax(x, -1, true),
                  amin(x, std::vector{1}, true), argmax(x, 1, true), var(x, 1, true, 0)});
  expect({}, {sum(x), mean(x), amax(x), amin(x), argmax(x), var(x), sum(x, Dims{0, 1}.values)});
  expect({4}, {cross_entropy(x, rows)});
  expect({4, 4}, {matmul(x, transpose(x, 0, 1)), matmul(x, transpose(x, 0, 1), DType::F32), linear(x, x),
                  linear(x, x, std::nullopt, DType::F32)});
}

void hand_schedule() {
  using enum ParallelType;
  Fusion f;
  const Tensor y = clone(f.input("x", DType::F16, {2, 2, 2, 2, 4, 4, 2, 16})).named("y");
  y.merge(6).split(6, 8).outer_split(4, 2).reorder({1, 0, 2, 3, 4, 5, 6, 7, 8});
  int axis = 0;
  for (const auto type : {BIDz, BIDy, BIDx, Serial, Unroll, TIDz, TIDy, TIDx, Vectorize})
    y.parallelize(axis++, type);
  f.output("y", y);
  const StepDescription step = Planner(f).describe().steps.at(0);
  assert((step.block == std::array{4, 4, 2}) && (step.grid == std::array<std::int64_t, 3>{2, 2, 2}));
  assert(step.tensors.at(0).vector_width == 8);
}

void declarations() {
  Fusion f;
  f.set_origin("model.py:1:1");
  const Mesh mesh = f.mesh({{"a", 2}, {"b", 2}}, {3, 2, 1, 0}, "grid");
  const MeshAxis a = mesh["a"];
  const MeshAxis b = mesh.axes().at(1);
  assert(b.name() == "b" && b.size() == 2 && mesh.devices().at(0) == 3);
  const Size n = f.dim("n", 8);
  const InputOptions viewed{.shard = {cyclic(a, 2), Shard()},
                            .partial = {},
                            .mesh = mesh,
                            .order = {},
                            .strides = {8, 1},
                            .offset = 1};
  const Tensor x = f.input("x", DType::F32, {n, 3}, viewed);
  const Tensor p = f.input("p", DType::F32, {n, 3}, {.partial = {Partial(b)}, .order = {1, 0}});
  const Tensor y = reshard(p, {Shard(std::vector<Shard>{a, b}), replicated}, {.partial = {}, .mesh = mesh});
  f.output("y", y, {.shard = {{a, b}, {}}, .partial = {}, .mesh = mesh, .order = {1, 0}, .into = {}});
  f.output("z", x * f.scalar("s", 2.0), {.into = x});

  Fusion copy = f;
  copy = f;
  Fusion moved = std::move(copy);
  assert(moved.world_size() == 4 && moved.default_sizes().at("n") == 8);
  assert(moved.default_scalars() == (ScalarValues{{"s", 2.0}}));
  const InputDescription input{
      .name = "x", .dtype = DType::F32, .shape = {n, 3}, .order = {}, .strides = {8, 1}, .offset = 1};
  assert(f.inputs().at(0).name == input.name && f.inputs().at(0).offset.constant() == 1);
  const OutputDescription output{.name = "z", .dtype = DType::F32, .shape = {n, 3}, .into = "x"};
  assert(f.outputs().at(1).into == output.into);

  const Fusion read = read_program(write_program(f), {.file_name = "f.fusion", .defaults = {{"s", 3.0}}});
  assert(read.default_scalars().at("s") == Number(3.0) && read_program(write_program(f)).world_size() == 4);
  assert(has(refusal([] { read_program_file("no.fusion"); }), "no.fusion"));
  assert(has(refusal([] { read_program_file("no.fusion", {{"s", 3.0}}); }), "no.fusion"));
}

/// y = x * a, cut over `ranks`.
Fusion scaling(int ranks) {
  Fusion f;
  const Mesh mesh = f.mesh({{"d", ranks}});
  const Tensor x = f.input("x", DType::F32, {f.dim("n", 6)}, {.shard = {mesh["d"]}});
  f.output("y", x * f.scalar("a", 2.0), {.shard = {mesh["d"]}});
  return f;
}

const LinkModel kLinks{.ranks_per_node = 1,
                       .intra_node_bandwidth = 1e9,
                       .intra_node_latency = 1e-6,
                       .inter_node_bandwidth = 2e9,
                       .inter_node_latency = 2e-6,
                       .memory_bandwidth = 3e9,
                       .launch_latency = 3e-6,
                       .matmul_flops = 4e9};

void planning() {
  const Planner planner(scaling(2), {.strict_communication = true});
  assert(planner.fusion().world_size() == 2 && planner.program() != nullptr);
  const PlanOptions options{.rank = 1, .arch = "sm_80", .sizes = {{"n", 5}}, .links = kLinks};
  const PlanDescription plan = planner.describe(options);
  assert(plan.rank == 1 && plan.arch == "sm_80" && plan.links.memory_bandwidth == 3e9);

  const EmittedKernel kernel = planner.emit(EmitFormat::Cuda, options).at(0);
  const EmittedKernel same{.name = kernel.name, .code = kernel.code};
  assert(has(same.code, "__global__") && has(planner.emit_source(), "__global__"));
  assert(planner.emit_module(EmitFormat::Cuda, options) == planner.emit_source(options));
  static_assert(EmitFormat::Ptx != EmitFormat::Cubin);

  const Placement placement{.axes = {{"d", 2}},
                            .devices = {0, 1},
                            .dims = {{{.axis = 0, .cyclic_block = 0}}},
                            .partial = {},
                            .text = ""};
  const Piece second{.dtype = DType::F32,
                     .global_shape = {5},
                     .placement = placement,
                     .held = true,
                     .shape = {2},
                     .indices = {{{.begin = 3, .end = 5}}},
                     .first_replica = true,
                     .first_addend = true};
  assert(planner.input_piece("x", 1, options.sizes).indices == second.indices);
  assert(planner.output_piece("y", 1).placement.axes == placement.axes);

  const HostTensor whole =
      random_inputs(planner.fusion(), 1, {.sizes = options.sizes, .scalars = {}}).at("x");
  const std::vector pieces{planner.input_piece("x", 0, options.sizes), second};
  const std::vector values{cut_piece(whole, pieces[0]), cut_piece(whole, pieces[1])};
  assert(values[1].get(0) == whole.get(3) && join_pieces(pieces, values).bytes == whole.bytes);
}

void descriptions() {
  const AccessDescription access{
      .is_store = true, .projected_extent = 4, .width = 4, .limit = 4, .reason = "a reason"};
  const TensorUse use{.name = "y",
                      .written = true,
                      .local_bytes = 16,
                      .accesses = {access},
                      .vector_width = 4,
                      .counted_bytes = 16};
  const StepDescription step{.id = 0,
                             .kind = "kernel",
                             .label = "step 0",
                             .computes = {0},
                             .tensors = {use},
                             .estimated_seconds = 1e-6,
                             .measured_seconds = 2e-6,
                             .kernel_name = "fill",
                             .scheduler = "pointwise",
                             .grid = {1, 1, 1},
                             .block = {32, 1, 1},
                             .shared_bytes = 0,
                             .coalescing = 1.0,
                             .bank_conflicts = 0,
                             .bytes_received = std::nullopt};
  const TensorDescription tensor{.name = "y",
                                 .named = true,
                                 .op = "full",
                                 .operands = {},
                                 .dtype = DType::F32,
                                 .shape = {4},
                                 .local_shape = Extents{4},
                                 .sharding = "replicated"};
  const PlanDescription plan{.rank = 0,
                             .world_size = 1,
                             .arch = "sm_90",
                             .sizes = {},
                             .links = kLinks,
                             .tensors = {tensor},
                             .steps = {step},
                             .workspace_bytes = 0,
                             .peak_bytes = 16,
                             .estimated_seconds = 1e-6};
  assert(has(to_text(plan), "a reason") && has(to_dot(plan), "digraph"));
  const std::vector reports{to_json({&plan, 1}), to_json({&plan, 1})};
  assert(merge_json_reports(reports) == to_json(std::vector{plan, plan}));
}

void reference() {
  const Fusion f = scaling(1);
  HostTensor x{.dtype = DType::F32, .shape = {6}, .bytes = HostTensor::zeros(DType::F32, {6}).bytes};
  x.set(5, 1.5);
  const HostTensors inputs{{"x", x}};
  check_inputs(f, random_inputs(f));
  assert(x.element_count() == 6 && has(refusal([&] { check_inputs(f, {}, {}); }), "x"));
  const HostTensors outputs = evaluate_reference(f, inputs, {.scalars = {{"a", 4.0}}});
  assert(outputs.at("y").get(5) == Number(6.0) && evaluate_reference(f, inputs).size() == 1);
  const Comparison found = compare_with_reference(f, inputs, outputs).at(0);
  const Comparison expected{.name = "y",
                            .exact = true,
                            .elements = 6,
                            .mismatches = 1,
                            .largest_error = 3,
                            .first_mismatch = "[5]"};
  assert(found.name == expected.name && found.exact && found.elements == 6 && found.mismatches == 1);
  assert(found.largest_error == 3 && has(found.first_mismatch, expected.first_mismatch));
}

void device_memory() {
  const Device device = emulator();
  assert(device.kind() == DeviceKind::Emulator && device.ordinal() == 0 && device.arch() == "sm_90");
  assert(has(device.description(), "emulator") && to_dlpack(device).device_type == kDLCPU);
  assert(Device::open({.kind = DeviceKind::Auto}).kind() ==
         (Device::gpu_count() > 0 ? DeviceKind::Cuda : DeviceKind::Emulator));
  static_assert(std::is_constructible_v<Device, std::shared_ptr<DeviceImpl>>);
  assert(&Device(device).impl() == &device.impl());

  const std::shared_ptr<void> owner = device.create_stream();
  Stream stream = owner.get();
  void* first = device.allocate(4);
  void* second = device.allocate(4, stream);
  const std::int32_t sent = 7;
  std::int32_t received = 0;
  device.copy_from_host(first, &sent, 4);
  device.copy(second, first, 4, stream);
  device.copy_to_host(&received, second, 4, stream);
  const DeviceTensor view{.data = second,
                          .dtype = DType::I32,
                          .shape = {1},
                          .strides = {1},
                          .device = to_dlpack(device),
                          .owner = nullptr};
  assert(received == 7 && download(device, view, stream).get(0) == Number(std::int64_t{7}));
  device.free(first);
  device.free(second, stream);
  device.synchronize(stream);
  device.synchronize();
}

class CountingAllocator final : public Allocator {
 public:
  explicit CountingAllocator(Device device) : device_(std::move(device)) {}
  void* allocate(std::size_t bytes, Stream stream) override {
    ++allocations;
    return device_.allocate(bytes, stream);
  }
  void free(void* memory, std::size_t /*bytes*/, Stream stream) noexcept override {
    device_.free(memory, stream);
  }
  int allocations = 0;

 private:
  Device device_;
};

void calls() {
  const Device device = emulator();
  const Executor executor(scaling(1), device, {.strict_communication = true, .check_ranks_every_call = true});
  assert(executor.rank() == 0 && executor.device().arch() == "sm_90");
  assert(Executor(scaling(1)).planner().fusion().world_size() == 1);
  HostTensor values = HostTensor::zeros(DType::F32, {6});
  values.set(5, 1.0);
  const DeviceTensor x = upload(device, values, {1}, 0);
  const DeviceTensor y = upload(device, values);
  const auto last_of = [&](const DeviceTensor& tensor) {
    return std::get<double>(download(device, tensor).get(5));
  };

  const std::vector<NamedTensor> inputs{{.name = "x", .tensor = x}};
  assert(TensorArguments(std::span(inputs)).list().size() == 1 && TensorArguments().list().empty());
  const auto allocator = std::make_shared<CountingAllocator>(device);
  const RunOptions options{.sizes = {{"n", 6}},
                           .scalars = {{"a", 3.0}},
                           .stream = nullptr,
                           .workspace = {},
                           .allocator = allocator};
  assert(last_of(executor.run(inputs, options).at("y")) == 3 && allocator->allocations > 0);
  executor.run_into({{"x", x}}, DeviceTensors{{"y", y}});
  executor.synchronize(nullptr);
  assert(last_of(y) == 2);

  const CallLayout layout = executor.layout(inputs, {{"y", y}}, options);
  const CallLayout same{.sizes = layout.sizes, .outputs = layout.outputs, .workspace_bytes = 0};
  assert(same.sizes.at("n") == 6 && same.outputs.at("y").shape == Extents{6} && layout.workspace_bytes == 0);
  const CacheStatistics once{.distributions = 1, .plans = 1, .calls = 1};
  assert(executor.statistics().distributions == once.distributions);

  static_assert(std::is_constructible_v<BoundCall, BoundCall> && std::is_move_assignable_v<BoundCall>);
  BoundCall call = executor.bind(inputs);
  call.set_input(0, x.data);
  call.set_input("x", x.data);
  call.set_output(0, y.data);
  call.set_output("y", y.data);
  call.set_scalar("a", 5.0);
  call.set_stream(nullptr);
  call.run();
  assert(last_of(y) == 5 && call.outputs().at("y").data == y.data);
  assert(call.describe().steps.size() == 1 && call.describe(kLinks).links.ranks_per_node == 1);
  assert(call.profile(kLinks).steps.at(0).measured_seconds && call.profile().steps.at(0).coalescing);
  TuningTrial last{.variant = -1, .seconds = 0};
  const TuningTrial best = call.tune(1, [&](const TuningTrial& trial) { last = trial; });
  assert(last.variant >= best.variant && last.seconds >= best.seconds);
}

void ranks() {
  const ConnectOptions options{.device = emulator(), .timeout = Seconds(250)};
  assert(options.effective_timeout() == Seconds(250));
  const Fusion f = scaling(2);
  const HostTensors inputs = random_inputs(f);
  const auto body = [&](const Communicator& communicator) {
    assert(communicator.size() == 2 && communicator.device().kind() == DeviceKind::Emulator);
    assert(communicator.all_gather_host(std::to_string(communicator.rank()), "ranks").at(1) == "1");
    const Executor executor(f, communicator, {});
    const Executor::Gathered gathered = executor.gather(executor.run(executor.scatter(inputs)), {}, nullptr);
    const Executor::Gathered same{.whole = gathered.whole, .pieces = gathered.pieces};
    if (communicator.rank() != 0) return;
    assert(same.pieces.size() == 2 && compare_with_reference(f, inputs, same.whole).at(0).mismatches == 0);
  };
  run_in_process(2, body, options);

  const std::vector<Communicator> pair = connect_in_process(2, options);
  static_assert(std::is_constructible_v<Communicator, std::shared_ptr<CommunicatorImpl>>);
  assert(has(pair[0].description(), "in-process") && &pair[0].impl() != &pair[1].impl());
  pair[0].abort("a reason");
  assert(has(refusal([&] { pair[1].all_gather_host("", "nothing"); }), "a reason"));

  char byte = 0;
  const HostMessage message{.peer = 0, .data = &byte, .bytes = 1};
  const HostTransfer transfer{.sends = {&message, 1}, .receives = {}, .tag = 0, .timeout = Seconds(1)};
  const HostTransport transport{.rank = 0,
                                .size = 1,
                                .name = "pigeons",
                                .transfer = [](const HostTransfer&) {},
                                .abort = [](std::string_view) {}};
  transport.transfer(transfer);
  assert(has(connect(transport, options).description(), "pigeons"));

  // NCCL refuses the emulator, and a null communicator.
  const std::vector<nccl::Comm> axes{nullptr};
  assert(!refusal([&] { nccl::connect(0, 1, [](std::span<std::byte>) {}, options); }).empty());
  assert(!refusal([&] { nccl::adopt(axes[0], options); }).empty());
  assert(!refusal([&] { nccl::adopt_axes(axes, options); }).empty());
}

}  // namespace

int main() {
  dtypes();
  sizes();
  pointwise_ops();
  other_ops();
  hand_schedule();
  declarations();
  planning();
  descriptions();
  reference();
  device_memory();
  calls();
  ranks();
}
