#include "meshfuse/communicator.h"

#include <fmt/core.h>
#include <nanobind/stl/function.h>

#include <cstring>

#include "exchange.h"
#include "signals.h"

namespace meshfuse::python {
namespace {

/// Peers, each with a view of bytes that is valid during the call.
using Messages = std::vector<std::pair<int, SharedTensor>>;
using Transfer = std::function<void(Messages, Messages, int, double)>;
using Abort = std::function<void(std::string_view)>;
using Broadcast = std::function<nb::bytes(nb::bytes)>;

ConnectOptions connect_options(const std::optional<Device>& device, std::optional<double> timeout) {
  return {device, timeout ? std::optional(Seconds(*timeout)) : std::nullopt};
}

Messages messages_of(std::span<const HostMessage> messages) {
  Messages views;
  for (const auto& [peer, data, bytes] : messages) {
    views.emplace_back(peer, SharedTensor{{data, DType::U8, {static_cast<std::int64_t>(bytes)}}});
  }
  return views;
}

Communicator connect_by_callback(int rank, int size, const Transfer& transfer,
                                 const std::optional<Abort>& abort, const std::string& name,
                                 const std::optional<Device>& device, std::optional<double> timeout) {
  const auto forward = [transfer](const HostTransfer& t) {
    try {
      call_back([&] { transfer(messages_of(t.sends), messages_of(t.receives), t.tag, t.timeout.count()); });
    } catch (const nb::python_error& error) {
      // The library quotes the error in its own, where a traceback would bury a message that says it all.
      const nb::gil_scoped_acquire gil;
      if (!error.matches(nb::module_::import_("meshfuse").attr("Error"))) throw;
      throw Error(nb::str(error.value()).c_str());
    }
  };
  return connect({rank, size, name, forward, abort.value_or(nullptr)}, connect_options(device, timeout));
}

Communicator connect_nccl(int rank, int size, const Broadcast& broadcast, const std::optional<Device>& device,
                          std::optional<double> timeout) {
  const auto overwrite = [&](std::span<std::byte> bytes) {
    const nb::gil_scoped_acquire gil;
    const nb::bytes first = broadcast(nb::bytes(bytes.data(), bytes.size()));
    if (first.size() != bytes.size()) {
      throw Error(fmt::format("broadcast must return rank 0's {} bytes, and returned {}", bytes.size(),
                              first.size()));
    }
    std::memcpy(bytes.data(), first.data(), bytes.size());
  };
  return nccl::connect(rank, size, overwrite, connect_options(device, timeout));
}

Communicator adopt_nccl_axes(const std::vector<std::uintptr_t>& axes, const std::optional<Device>& device,
                             std::optional<double> timeout) {
  std::vector<nccl::Comm> comms;
  comms.reserve(axes.size());
  for (const std::uintptr_t axis : axes) comms.push_back(pointer_from(axis));
  return nccl::adopt_axes(comms, connect_options(device, timeout));
}

std::vector<nb::bytes> all_gather_bytes(const Communicator& communicator, const nb::bytes& data,
                                        std::string_view what) {
  const std::string_view own(data.c_str(), data.size());
  const std::vector<std::string> all = [&] {
    const nb::gil_scoped_release release;
    return communicator.all_gather_host(own, what);
  }();
  std::vector<nb::bytes> result;
  result.reserve(all.size());
  for (const std::string& bytes : all) result.emplace_back(bytes.data(), bytes.size());
  return result;
}

}  // namespace

void bind_communicator(nb::module_& m) {
  nb::class_<Communicator>(m, "Communicator", "One rank's device, and its link to the other ranks.")
      .def_prop_ro("rank", &Communicator::rank)
      .def_prop_ro("size", &Communicator::size)
      .def_prop_ro("device", &Communicator::device)
      .def("__repr__", &Communicator::description)
      .def("all_gather_host", &all_gather_bytes, "data"_a, "what"_a = "all_gather_host")
      .def("abort", &Communicator::abort, "reason"_a, WithoutGil());

  const auto def = [&](const char* name, auto function, const char* doc, const auto&... arguments) {
    m.def(name, function, arguments..., "device"_a = nb::none(), "timeout"_a = nb::none(), WithoutGil(), doc);
  };
  def(
      "connect_in_process",
      [](int size, const std::optional<Device>& device, std::optional<double> timeout) {
        return connect_in_process(size, connect_options(device, timeout));
      },
      "Ranks that share one device. Each needs a thread of its own.", "size"_a);
  def(
      "run_in_process",
      [](int size, const std::function<void(Communicator)>& body, const std::optional<Device>& device,
         std::optional<double> timeout) {
        const auto run_rank = [&](const Communicator& rank) { call_back([&] { body(rank); }); };
        run_in_process(size, run_rank, connect_options(device, timeout));
      },
      "Calls body for each rank on a thread of its own, and raises the first exception.", "size"_a, "body"_a);
  def("connect", &connect_by_callback,
      "transfer(sends, receives, tag, timeout) starts every (peer, bytes) message, then waits for all.",
      "rank"_a, "size"_a, "transfer"_a, "abort"_a = nb::none(), "name"_a = HostTransport().name);
  def("connect_nccl", &connect_nccl, "broadcast returns, on every rank, the bytes that rank 0 passed it.",
      "rank"_a, "size"_a, "broadcast"_a);
  def(
      "adopt_nccl",
      [](std::uintptr_t world, const std::optional<Device>& device, std::optional<double> timeout) {
        return nccl::adopt(pointer_from(world), connect_options(device, timeout));
      },
      "Uses the caller's ncclComm_t, which must outlive the result.", "world"_a);
  def("adopt_nccl_axes", &adopt_nccl_axes, "Uses one ncclComm_t for each mesh axis, outermost first.",
      "axes"_a);
}

}  // namespace meshfuse::python
