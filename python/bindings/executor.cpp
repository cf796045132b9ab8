#include "meshfuse/executor.h"

#include <fmt/core.h>
#include <nanobind/stl/function.h>

#include <mutex>

#include "exchange.h"
#include "meshfuse/on_demand.h"

namespace meshfuse::python {
namespace {

using Allocate = std::function<nb::object(std::size_t)>;

/// Memory from a Python function. To free is to drop the object that it returned.
class CallableAllocator final : public Allocator {
 public:
  CallableAllocator(Allocate function, Device device)
      : function_(std::move(function)), device_(std::move(device)) {}

  void* allocate(std::size_t bytes, Stream stream) override {
    const nb::gil_scoped_acquire gil;
    constexpr std::string_view kName = "the allocator's result";
    const DeviceTensor tensor = import_tensor(kName, function_(bytes), Use::Write, stream);
    const std::span memory = bytes_of(kName, tensor, device_);
    if (memory.size() < bytes || reinterpret_cast<std::uintptr_t>(tensor.data) % kBlockAlignment != 0) {
      throw Error(fmt::format("the allocator must give {} bytes aligned to {}, and gave {} at {}", bytes,
                              kBlockAlignment, memory.size(), tensor.data));
    }
    const std::scoped_lock lock(mutex_);
    owners_.emplace(tensor.data, tensor.owner);
    return tensor.data;
  }

  void free(void* memory, std::size_t /*bytes*/, Stream /*stream*/) noexcept override {
    // The node dies after the lock is released, since dropping an owner waits for the GIL.
    const auto node = [&] {
      const std::scoped_lock lock(mutex_);
      return owners_.extract(memory);
    }();
  }

 private:
  Allocate function_;
  Device device_;
  std::mutex mutex_;
  std::map<void*, std::shared_ptr<void>> owners_;
};

/// The arguments of a call, with their memory kept alive.
struct HeldArguments {
  Device device;
  DeviceTensors inputs, outputs;
  DeviceTensor workspace;
  RunOptions options;

  /// An output that overwrites an input keeps that input alive.
  SharedTensors results(DeviceTensors tensors) const {
    for (auto& [name, tensor] : tensors) {
      for (const DeviceTensors* given : {&inputs, &outputs}) {
        if (tensor.owner) break;
        for (const auto& [unused, argument] : *given) {
          if (argument.data == tensor.data) tensor.owner = argument.owner;
        }
      }
    }
    return share(tensors, device, options.stream);
  }
};

struct HeldCall {
  HeldArguments arguments;
  BoundCall call;
  /// Of the outputs that `bind` allocated, as well.
  DeviceTensors outputs = call.outputs();
};

/// Only the address crosses to a bound call, so everything else must be as it was.
DeviceTensor same_view(const DeviceTensors& bound, std::string_view name, nb::handle source, Use use,
                       Stream stream) {
  const auto old = bound.find(name);
  if (old == bound.end()) throw Error(fmt::format("the call has no such tensor as '{}'", name));
  DeviceTensor next = import_tensor(name, source, use, stream);
  const DeviceTensor& was = old->second;
  bool same = next.dtype == was.dtype && next.shape == was.shape &&
              next.device.device_type == was.device.device_type &&
              next.device.device_id == was.device.device_id;
  const std::vector strides = strides_of(was);
  for (size_t dim = 0; same && dim < strides.size(); ++dim) {
    same = was.shape[dim] <= 1 || next.strides[dim] == strides[dim];
  }
  if (!same)
    throw Error(
        fmt::format("'{}' must keep the device, dtype, shape and strides that it was bound with", name));
  return next;
}

void bind_bound_call(nb::module_& m) {
  nb::class_<TuningTrial>(m, "TuningTrial")
      .def_ro("variant", &TuningTrial::variant)
      .def_ro("seconds", &TuningTrial::seconds);
  nb::class_<HeldCall>(m, "BoundCall", "A call whose shapes and strides are fixed.")
      .def(
          "set_input",
          [](HeldCall& held, const std::string& name, nb::handle tensor) {
            HeldArguments& arguments = held.arguments;
            DeviceTensor view =
                same_view(arguments.inputs, name, tensor, Use::Read, arguments.options.stream);
            held.call.set_input(name, view.data);
            arguments.inputs[name] = std::move(view);
          },
          "name"_a, "tensor"_a)
      .def(
          "set_output",
          [](HeldCall& held, const std::string& name, nb::handle tensor) {
            DeviceTensor view =
                same_view(held.outputs, name, tensor, Use::Write, held.arguments.options.stream);
            held.call.set_output(name, view.data);
            held.arguments.outputs[name] = std::move(view);
          },
          "name"_a, "tensor"_a)
      .def(
          "set_scalar",
          [](HeldCall& held, std::string_view name, Number value) { held.call.set_scalar(name, value); },
          "name"_a, "value"_a)
      .def(
          "set_stream",
          [](HeldCall& held, std::uintptr_t stream) {
            held.call.set_stream(held.arguments.options.stream = pointer_from(stream));
          },
          "stream"_a)
      .def(
          "run", [](HeldCall& held) { held.call.run(); }, WithoutGil())
      .def_prop_ro("outputs",
                   [](const HeldCall& held) { return held.arguments.results(held.call.outputs()); })
      .def(
          "describe",
          [](HeldCall& held, const std::optional<LinkModel>& links) {
            return held.call.describe(links.value_or(LinkModel()));
          },
          "links"_a = nb::none(), WithoutGil())
      .def(
          "profile",
          [](HeldCall& held, const std::optional<LinkModel>& links) {
            return held.call.profile(links.value_or(LinkModel()));
          },
          "links"_a = nb::none(), WithoutGil(), "Runs once and waits. The result has each step's time.")
      .def(
          "tune",
          [](HeldCall& held, int repeats, const std::optional<std::function<void(TuningTrial)>>& progress) {
            return progress ? held.call.tune(repeats, *progress) : held.call.tune(repeats);
          },
          "repeats"_a = 10, "progress"_a = nb::none(), WithoutGil());
}

/// Defines a method with the arguments that all calls share. `body` runs without the GIL.
template <class Body>
void def_call(nb::class_<Executor>& type, const char* name, const char* doc, Body body) {
  const auto method =
      [body](const Executor& executor, const ForeignTensors& inputs, const ForeignTensors& outputs,
             const SizeValues& sizes, const ScalarValues& scalars, std::uintptr_t stream,
             const std::optional<nb::object>& workspace, const std::optional<Allocate>& allocator) {
        HeldArguments held{.device = executor.device(),
                           .inputs = import_tensors(inputs, Use::Read, pointer_from(stream)),
                           .outputs = import_tensors(outputs, Use::Write, pointer_from(stream)),
                           .options = {sizes, scalars, pointer_from(stream)}};
        if (workspace) {
          held.workspace = import_tensor("workspace", *workspace, Use::Write, held.options.stream);
          held.options.workspace = bytes_of("workspace", held.workspace, held.device);
        }
        if (allocator) held.options.allocator = std::make_shared<CallableAllocator>(*allocator, held.device);
        const nb::gil_scoped_release release;
        return body(executor, held);
      };
  type.def(name, method, "inputs"_a, "outputs"_a = ForeignTensors(), nb::kw_only(), "sizes"_a = SizeValues(),
           "scalars"_a = ScalarValues(), "stream"_a = 0, "workspace"_a = nb::none(),
           "allocator"_a = nb::none(), doc);
}

void bind_calls(nb::class_<Executor>& type) {
  def_call(type, "run", "Allocates the outputs that are not given. Asynchronous on the stream.",
           [](const Executor& executor, const HeldArguments& held) {
             if (held.outputs.empty()) return held.results(executor.run(held.inputs, held.options));
             BoundCall call = executor.bind(held.inputs, held.outputs, held.options);
             call.run();
             return held.results(call.outputs());
           });
  def_call(type, "run_into", "Writes to the caller's outputs.",
           [](const Executor& executor, const HeldArguments& held) {
             executor.run_into(held.inputs, held.outputs, held.options);
           });
  def_call(type, "bind", "Checks and compiles, without running.",
           [](const Executor& executor, const HeldArguments& held) {
             return HeldCall{held, executor.bind(held.inputs, held.outputs, held.options)};
           });
  def_call(type, "layout", "Neither compiles nor communicates.",
           [](const Executor& executor, const HeldArguments& held) {
             CallLayout layout = executor.layout(held.inputs, held.outputs, held.options);
             for (auto& [name, output] : layout.outputs)
               output.data = nullptr;  // nothing here keeps it alive
             return layout;
           });
}

std::pair<SharedTensors, std::vector<SharedTensors>> gather_to_first(const Executor& executor,
                                                                     const ForeignTensors& outputs,
                                                                     const SizeValues& sizes,
                                                                     std::uintptr_t stream) {
  const DeviceTensors views = import_tensors(outputs, Use::Read, pointer_from(stream));
  const nb::gil_scoped_release release;
  Executor::Gathered gathered = executor.gather(views, sizes, pointer_from(stream));
  std::vector<SharedTensors> pieces;
  pieces.reserve(gathered.pieces.size());
  for (HostTensors& held : gathered.pieces) pieces.push_back(share(std::move(held)));
  return {share(std::move(gathered.whole)), pieces};
}

}  // namespace

void bind_executor(nb::module_& m) {
  bind_bound_call(m);
  nb::class_<CallLayout>(m, "CallLayout")
      .def_ro("sizes", &CallLayout::sizes)
      .def_ro("workspace_bytes", &CallLayout::workspace_bytes)
      .def_prop_ro("outputs", [](const CallLayout& layout) {
        SharedTensors outputs;
        for (const auto& [name, output] : layout.outputs) outputs.emplace(name, SharedTensor{output});
        return outputs;
      });
  nb::class_<CacheStatistics>(m, "CacheStatistics")
      .def_ro("distributions", &CacheStatistics::distributions)
      .def_ro("plans", &CacheStatistics::plans)
      .def_ro("calls", &CacheStatistics::calls);

  nb::class_<Executor> type(m, "Executor",
                            "Runs one rank's part of a fusion, on any tensors that support DLPack.");
  type.def(
          "__init__",
          [](Executor* self, const Fusion& fusion,
             const std::optional<std::variant<Device, Communicator>>& on, bool strict, bool check_ranks,
             int max_plans, const std::optional<LinkModel>& links, std::optional<std::int64_t> overlap_budget,
             bool peer_memory, std::optional<std::int64_t> memory_budget) {
            std::visit(
                [&](const auto& place) {
                  new (self) Executor(fusion, place,
                                      {strict, check_ranks, max_plans, links.value_or(LinkModel()),
                                       overlap_budget, peer_memory, memory_budget});
                },
                on ? *on : Device::open());
          },
          "fusion"_a, "on"_a = nb::none(), nb::kw_only(), "strict_communication"_a = false,
          "check_ranks_every_call"_a = false, "max_plans"_a = ExecutorOptions().max_plans,
          "links"_a = nb::none(), "overlap_budget"_a = nb::none(), "peer_memory"_a = false,
          "memory_budget"_a = nb::none())
      .def(
          "synchronize",
          [](const Executor& e, std::uintptr_t stream) { e.synchronize(pointer_from(stream)); },
          "stream"_a = 0, WithoutGil(),
          "Waits, and raises if an index was out of range or another rank failed.")
      .def_prop_ro("planner", &Executor::planner)
      .def_prop_ro("outputs", [](const Executor& e) { return e.planner().fusion().outputs(); })
      .def_prop_ro("rank", &Executor::rank)
      .def_prop_ro("device", &Executor::device)
      .def_prop_ro("statistics", &Executor::statistics)
      .def_prop_ro("peer_memory_fallback", &Executor::peer_memory_fallback,
                   "Why a call has gone back from peer memory to the communication library, if one has.")
      .def(
          "scatter",
          [](const Executor& e, const ForeignTensors& inputs, const SizeValues& sizes) {
            return share(e.scatter(import_host_tensors(inputs), sizes), e.device());
          },
          "inputs"_a, "sizes"_a = SizeValues(), "This rank's pieces of whole host tensors.")
      .def("gather", &gather_to_first, "outputs"_a, "sizes"_a = SizeValues(), "stream"_a = 0,
           "On rank 0, the whole outputs and each rank's pieces. All ranks call it together.");
  bind_calls(type);
}

}  // namespace meshfuse::python
