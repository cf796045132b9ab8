#include "comm/nccl/connect.h"

#include "comm/nccl/nccl_communicator.h"
#include "support/check.h"

namespace meshfuse::nccl {
namespace {

/// A negative `ordinal` leaves the choice to the options.
Device gpu_for(const ConnectOptions& options, int ordinal) {
  Device device =
      options.device ? *options.device : Device::open({.kind = DeviceKind::Cuda, .ordinal = ordinal});
  if (device.kind() != DeviceKind::Cuda)
    fail("NCCL needs a GPU, but the device is the {}", device.description());
  if (ordinal >= 0 && device.ordinal() != ordinal) {
    fail("the NCCL communicator is on cuda:{}, but the device is {}", ordinal, device.description());
  }
  return device;
}

std::string_view bytes_of(const ncclUniqueId& id) { return {id.internal, sizeof id.internal}; }

using Broadcast = std::function<void(std::span<std::byte>)>;

Communicator connect_by(const Broadcast& broadcast, std::unique_ptr<Session> session, int size,
                        std::shared_ptr<HostLink> link) {
  ncclUniqueId id = session->rank() == 0 ? session->create_id() : ncclUniqueId{};
  broadcast(std::as_writable_bytes(std::span(id.internal)));
  ncclComm_t root = session->create(id, size);
  return make_communicator(std::move(session), root, {}, std::move(link));
}

}  // namespace

Communicator connect_over(const std::shared_ptr<HostLink>& link, const Device& device, Seconds timeout) {
  const auto broadcast = [&](std::span<std::byte> bytes) {
    char* id = reinterpret_cast<char*>(bytes.data());
    link->all_gather({id, bytes.size()}, "connecting")[0].copy(id, bytes.size());
  };
  return connect_by(broadcast, std::make_unique<Session>(device, link->rank(), timeout), link->size(), link);
}

Communicator connect(int rank, int size, const Broadcast& broadcast, const ConnectOptions& options) {
  if (rank < 0 || rank >= size) fail("there is no rank {} in a world of {}", rank, size);
  auto session = std::make_unique<Session>(gpu_for(options, -1), rank, options.effective_timeout());
  return connect_by(broadcast, std::move(session), size, nullptr);
}

Communicator adopt(Comm world, const ConnectOptions& options) { return adopt_axes({&world, 1}, options); }

Communicator adopt_axes(std::span<const Comm> axes, const ConnectOptions& options) {
  if (axes.empty()) fail("meshfuse::nccl::adopt_axes needs at least one axis");
  std::vector<ncclComm_t> comms;
  int rank = 0, size = 1;
  for (Comm axis : axes) {
    const Place place = Place::in(comms.emplace_back(static_cast<ncclComm_t>(axis)));
    if (const int first = Place::in(comms[0]).gpu; place.gpu != first) {
      fail("the axes' NCCL communicators are on different GPUs: cuda:{} and cuda:{}", first, place.gpu);
    }
    rank = rank * place.size + place.rank;
    size *= place.size;
  }
  auto session =
      std::make_unique<Session>(gpu_for(options, Place::in(comms[0]).gpu), rank, options.effective_timeout());
  for (ncclComm_t comm : comms) session->borrow(comm);
  if (comms.size() == 1) return make_communicator(std::move(session), comms[0], {}, nullptr);

  // Steps over several axes need a world. Its id spreads from rank 0 along one axis after another.
  ncclUniqueId id = rank == 0 ? session->create_id() : ncclUniqueId{};
  for (ncclComm_t comm : comms) {
    const auto spread = [&](const void* source, void* target, cudaStream_t stream) {
      return session->nccl().ncclBroadcast(source, target, sizeof id, ncclUint8, 0, comm, stream);
    };
    session->run_on_host_data(comm, bytes_of(id), sizeof id, "connecting", spread)
        .copy(id.internal, sizeof id.internal);
  }
  ncclComm_t root = session->create(id, size);
  return make_communicator(std::move(session), root, comms, nullptr);
}

}  // namespace meshfuse::nccl
