// This file is a library of its own, and so uses meshfuse's public API alone.
#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <ranges>
#include <set>
#include <sstream>
#include <thread>
#include <vector>

#include "meshfuse/error.h"
#include "meshfuse/interrupt.h"
#include "meshfuse/mpi.h"

namespace meshfuse::mpi {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kAbortTag = 2;  // after those of HostTransfer

void check_mpi(int code, const char* call) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw Error(std::string(call) + " failed: " + text.data());
}

bool mpi_is_running() {
  int initialized = 0, finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized != 0 && finalized == 0;
}

void check_usable(MPI_Comm comm) {
  if (!mpi_is_running()) throw Error("meshfuse::mpi must be used between MPI_Init and MPI_Finalize");
  if (comm == MPI_COMM_NULL) throw Error("meshfuse::mpi was given MPI_COMM_NULL");
  int between_groups = 0;
  check_mpi(MPI_Comm_test_inter(comm, &between_groups), "MPI_Comm_test_inter");
  if (between_groups != 0)
    throw Error("meshfuse::mpi was given an intercommunicator; MPI_Intercomm_merge makes one group of it");
}

/// Polls `done`, since MPI's own waits have no deadline. Returns false when time runs out.
template <typename Done>
bool poll_for(Seconds timeout, const Done& done) {
  const Clock::time_point start = Clock::now();
  while (!done()) {
    const Seconds waited = Clock::now() - start;
    if (waited > timeout) return false;
    // A long wait is for a rank that is busy or lost, and should leave it the core.
    if (waited > std::chrono::milliseconds(5))
      std::this_thread::sleep_for(std::clamp(waited / 1000, Seconds(50e-6), Seconds(1e-3)));
  }
  return true;
}

[[noreturn]] void time_out(Seconds timeout, const std::string& prefix, const std::string& awaited) {
  std::ostringstream message;
  message << prefix << "timed out after " << timeout.count() << " s waiting for " << awaited
          << " (MESHFUSE_TIMEOUT sets the limit)";
  throw Error(message.str());
}

void finish_connecting(MPI_Request request, Seconds timeout) {
  const bool finished = poll_for(timeout, [&] {
    check_interrupt();
    int done = 0;
    check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
    return done != 0;
  });
  if (!finished) time_out(timeout, "connecting: ", "the other ranks");
}

/// MPI writes to a collective's buffers until it is done, and one that has timed out cannot be
/// cancelled. So its buffers are let go of only after it has finished.
template <typename Buffer, typename Start>
Buffer run_collective(Buffer initial, Seconds timeout, const char* call, const Start& start) {
  auto* buffer = new Buffer(std::move(initial));
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(start(*buffer, &request), call);
  finish_connecting(request, timeout);
  return std::move(*std::unique_ptr<Buffer>(buffer));
}

/// Gives `requests` a second to end, well or badly.
bool finish_soon(std::span<MPI_Request> requests) {
  return poll_for(Seconds(1), [&] {
    return std::ranges::all_of(requests, [](MPI_Request& request) {
      int done = 0;
      return MPI_Test(&request, &done, MPI_STATUS_IGNORE) != MPI_SUCCESS || done != 0;
    });
  });
}

/// The first `receives` are receives. One that has begun cannot be cancelled, and writes until it ends.
void abandon(std::span<MPI_Request> requests, size_t receives) {
  for (MPI_Request& request : requests.first(receives)) {
    if (request != MPI_REQUEST_NULL) MPI_Cancel(&request);
  }
  finish_soon(requests.first(receives));
  for (MPI_Request& request : requests) {
    if (request != MPI_REQUEST_NULL) MPI_Request_free(&request);
  }
}

/// Such as "rank 1 and rank 2". The first alone may only be waiting for the one that is lost.
std::string awaited_ranks(std::span<const MPI_Request> requests, std::span<const HostMessage> messages) {
  std::set<int> peers;
  for (size_t i = 0; i < requests.size(); ++i) {
    int done = 0;
    MPI_Request_get_status(requests[i], &done, MPI_STATUS_IGNORE);
    if (done == 0) peers.insert(messages[i].peer);
  }
  std::string text;
  for (const int peer : peers) text += (text.empty() ? "rank " : " and rank ") + std::to_string(peer);
  return text.empty() ? "a rank that has only just come" : text;
}

class Connection {
 public:
  Connection(MPI_Comm original, Seconds timeout)
      : comm_(run_collective(
            MPI_Comm{MPI_COMM_NULL}, timeout, "MPI_Comm_idup",
            [&](MPI_Comm& copy, MPI_Request* request) { return MPI_Comm_idup(original, &copy, request); })) {
    MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(comm_, &rank_);
    MPI_Comm_size(comm_, &size_);
  }
  // After a failure, stray messages could reach the next communicator to get this one's context.
  ~Connection() {
    if (!failed_ && mpi_is_running()) MPI_Comm_free(&comm_);
  }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  int rank() const { return rank_; }
  int size() const { return size_; }

  void transfer(const HostTransfer& transfer) {
    if (!mpi_is_running()) throw Error("MPI has been finalized");
    throw_if_aborted();  // the sends that such a rank left open point at memory that it may have freed
    std::vector<HostMessage> messages(transfer.receives.begin(), transfer.receives.end());
    messages.insert(messages.end(), transfer.sends.begin(), transfer.sends.end());
    std::vector<MPI_Request> requests(messages.size(), MPI_REQUEST_NULL);
    const size_t receives = transfer.receives.size();
    try {
      for (size_t i = 0; i < messages.size(); ++i) {
        const auto& [peer, data, bytes] = messages[i];
        const int count = static_cast<int>(bytes);
        check_mpi(i < receives ? MPI_Irecv(data, count, MPI_BYTE, peer, transfer.tag, comm_, &requests[i])
                               : MPI_Isend(data, count, MPI_BYTE, peer, transfer.tag, comm_, &requests[i]),
                  "posting a message");
      }
      size_t next = 0;
      const bool finished = poll_for(transfer.timeout, [&] {
        while (next < messages.size() && is_done(requests[next], messages[next], next < receives)) ++next;
        if (next == messages.size()) return true;
        throw_if_aborted();
        check_interrupt();
        return false;
      });
      if (!finished) time_out(transfer.timeout, "", awaited_ranks(requests, messages));
    } catch (...) {
      abandon(requests, receives);
      throw;
    }
  }

  /// Whether to end the job, with MPI_Abort or by exiting, is the caller's choice.
  void abort(std::string_view reason) {
    if (failed_.exchange(true) || !mpi_is_running()) return;
    auto notice = std::make_unique<std::string>(reason.substr(0, kLongestReason));
    std::vector<MPI_Request> requests(size_, MPI_REQUEST_NULL);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      MPI_Isend(notice->data(), static_cast<int>(notice->size()), MPI_CHAR, peer, kAbortTag, comm_,
                &requests[peer]);
    }
    if (!finish_soon(requests)) [[maybe_unused]]
      const std::string* still_in_use = notice.release();
  }

 private:
  static constexpr int kLongestReason = 2000;

  bool is_done(MPI_Request& request, const HostMessage& message, bool receiving) const {
    int done = 0, count = 0, error_class = MPI_SUCCESS;
    MPI_Status status;
    const int code = MPI_Test(&request, &done, &status);
    MPI_Error_class(code, &error_class);
    const bool truncated = error_class == MPI_ERR_TRUNCATE;
    if (!truncated) check_mpi(code, "MPI_Test");
    if (!truncated && (done == 0 || !receiving)) return done != 0;
    if (!truncated) MPI_Get_count(&status, MPI_BYTE, &count);
    if (static_cast<size_t>(count) == message.bytes) return true;
    throw Error("rank " + std::to_string(message.peer) + " sent " +
                (truncated ? "more" : std::to_string(count)) + " bytes, but rank " + std::to_string(rank_) +
                " expected " + std::to_string(message.bytes));
  }

  void throw_if_aborted() {
    int found = 0;
    MPI_Status status;
    check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, kAbortTag, comm_, &found, &status), "MPI_Iprobe");
    if (found == 0) return;
    failed_ = true;  // and every rank has been told
    std::array<char, kLongestReason + 1> reason{};
    MPI_Recv(reason.data(), kLongestReason, MPI_CHAR, status.MPI_SOURCE, kAbortTag, comm_, MPI_STATUS_IGNORE);
    throw Error("rank " + std::to_string(status.MPI_SOURCE) + " gave up: " + reason.data());
  }

  MPI_Comm comm_;
  int rank_ = 0, size_ = 0;
  std::atomic<bool> failed_ = false;
};

/// The ranks in MPI_COMM_WORLD of the whole mesh, in row-major order.
std::vector<int> mesh_members(std::span<const MPI_Comm> axes, Seconds timeout) {
  std::vector<int> members(1);
  MPI_Comm_rank(MPI_COMM_WORLD, members.data());
  for (MPI_Comm axis : std::views::reverse(axes)) {
    int extent = 0, position = 0;
    MPI_Comm_size(axis, &extent);
    MPI_Comm_rank(axis, &position);
    const int count = static_cast<int>(members.size());
    std::vector<int> all(members.size() * extent);
    std::ranges::copy(members, all.begin() + std::ptrdiff_t{position} * count);
    members = run_collective(std::move(all), timeout, "MPI_Iallgather",
                             [&](std::vector<int>& ranks, MPI_Request* request) {
                               return MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, ranks.data(), count,
                                                     MPI_INT, axis, request);
                             });
  }
  std::vector<int> sorted = members;
  std::ranges::sort(sorted);
  if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end()) {
    throw Error("these communicators are not the axes of a mesh: they reach MPI rank " +
                std::to_string(*twice) + " twice");
  }
  return members;
}

}  // namespace

Communicator connect(MPI_Comm world, const ConnectOptions& options) {
  check_usable(world);
  const auto connection = std::make_shared<Connection>(world, options.effective_timeout());
  return meshfuse::connect({connection->rank(), connection->size(), "MPI",
                            [connection](const HostTransfer& transfer) { connection->transfer(transfer); },
                            [connection](std::string_view reason) { connection->abort(reason); }},
                           options);
}

Communicator connect_axes(std::span<const MPI_Comm> axes, const ConnectOptions& options) {
  if (axes.empty()) throw Error("meshfuse::mpi::connect_axes needs at least one axis");
  std::ranges::for_each(axes, check_usable);
  const std::vector<int> members = mesh_members(axes, options.effective_timeout());
  MPI_Group everyone = MPI_GROUP_NULL, mesh = MPI_GROUP_NULL;
  MPI_Comm_group(MPI_COMM_WORLD, &everyone);
  MPI_Group_incl(everyone, static_cast<int>(members.size()), members.data(), &mesh);
  MPI_Comm world = MPI_COMM_NULL;
  const int code = MPI_Comm_create_group(MPI_COMM_WORLD, mesh, 0, &world);
  MPI_Group_free(&mesh);
  MPI_Group_free(&everyone);
  check_mpi(code, "MPI_Comm_create_group");
  Communicator communicator = connect(world, options);
  MPI_Comm_free(&world);
  return communicator;
}

}  // namespace meshfuse::mpi
