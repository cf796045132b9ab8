#include <fmt/format.h>

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <ranges>
#include <system_error>
#include <tuple>

#include "comm/host_communicator.h"
#include "support/check.h"
#include "support/fork.h"
#include "support/interrupt.h"

namespace meshfuse {
namespace {

/// Where threads meet. Of a send and its receive, whichever is posted second does the copy.
class Hub {
 public:
  explicit Hub(int size) : ranks_(size) {}

  void transfer(int rank, const HostTransfer& transfer) {
    std::unique_lock<std::mutex> lock(mutex_);
    if (!failure_.empty()) throw Error(failure_);
    Rank& self = ranks_[rank];
    for (const HostMessage& send : transfer.sends) post({rank, send.peer, transfer.tag}, rank, send);
    for (const HostMessage& receive : transfer.receives)
      post({receive.peer, rank, transfer.tag}, rank, receive);
    const auto departed_peer = [&] {
      return std::ranges::find_if(self.awaited,
                                  [&](const auto& peer) { return ranks_[peer.first].departed; });
    };
    const std::exception_ptr interruption = wait(lock, self.wake, transfer.timeout, [&] {
      return self.awaited.empty() || !failure_.empty() || departed_peer() != self.awaited.end();
    });
    if (self.awaited.empty() && !interruption) return;

    for (auto& [route, posts] : posted_) posts.remove_if([&](const Post& post) { return post.rank == rank; });
    if (interruption) std::rethrow_exception(interruption);
    if (!failure_.empty()) throw Error(failure_);
    if (const auto peer = departed_peer(); peer != self.awaited.end()) {
      fail("rank {} has ended without getting here", peer->first);
    }
    // All of them, since the first may only be waiting for the one that is lost.
    fail("timed out after {} s waiting for rank {} (MESHFUSE_TIMEOUT sets the limit)",
         transfer.timeout.count(), fmt::join(std::views::keys(self.awaited), " and rank "));
  }

  void abort(int rank, std::string_view reason) {
    const std::scoped_lock lock(mutex_);
    fail_all(fmt::format("rank {} gave up: {}", rank, reason));
  }

  void depart(int rank) {
    const std::scoped_lock lock(mutex_);
    ranks_[rank].departed = true;
    for (Rank& other : ranks_) {
      if (other.awaited.contains(rank)) other.wake.notify_one();
    }
  }

 private:
  using Route = std::tuple<int, int, int>;  ///< sender, receiver, tag
  struct Post {
    int rank;
    HostMessage message;
  };
  struct Rank {
    std::condition_variable wake;
    std::map<int, int> awaited;  ///< how many of its posts each peer has yet to match
    bool departed = false;
  };

  /// Waits until `done`, the timeout or an interruption, which it returns. `lock` is held afterwards.
  template <typename Done>
  static std::exception_ptr wait(std::unique_lock<std::mutex>& lock, std::condition_variable& wake,
                                 Seconds timeout, const Done& done) {
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    std::exception_ptr interruption;
    for (Seconds left = timeout; left > Seconds(0) && !interruption;
         left = deadline - std::chrono::steady_clock::now()) {
      if (wake.wait_for(lock, std::min<Seconds>(left, kLongestSleep), done)) break;
      lock.unlock();
      try {
        check_interrupt();
      } catch (...) {
        interruption = std::current_exception();
      }
      lock.lock();
    }
    return interruption;
  }

  void post(const Route& route, int rank, const HostMessage& own) {
    std::list<Post>& posts = posted_[route];
    if (!posts.empty() && posts.front().rank != rank && failure_.empty()) {
      const HostMessage& theirs = posts.front().message;
      const auto [sender, receiver, tag] = route;
      const HostMessage& send = sender == rank ? own : theirs;
      const HostMessage& receive = sender == rank ? theirs : own;
      if (send.bytes == receive.bytes) {
        std::memcpy(receive.data, send.data, send.bytes);
        posts.pop_front();
        if (posts.empty()) posted_.erase(route);
        Rank& peer = ranks_[own.peer];
        if (--peer.awaited[rank] == 0) peer.awaited.erase(rank);
        if (peer.awaited.empty()) peer.wake.notify_one();
        return;
      }
      fail_all(fmt::format("rank {} sent {} bytes, but rank {} expected {}", sender, send.bytes, receiver,
                           receive.bytes));
    }
    posts.push_back({rank, own});
    ++ranks_[rank].awaited[own.peer];
  }

  void fail_all(std::string reason) {
    if (failure_.empty()) failure_ = std::move(reason);
    for (Rank& rank : ranks_) rank.wake.notify_one();
  }

  ForkSafeMutex mutex_;
  std::vector<Rank> ranks_;
  std::map<Route, std::list<Post>> posted_;
  std::string failure_;
};

}  // namespace

std::vector<Communicator> connect_in_process(int size, const ConnectOptions& options) {
  constexpr int kMostRanks = 4096;
  if (size < 1 || size > kMostRanks) fail("one process can host 1 to {} ranks; got {}", kMostRanks, size);
  const Device device = options.device ? *options.device : Device::open();
  const Seconds timeout = options.effective_timeout();
  const auto hub = std::make_shared<Hub>(size);
  const Seating seating = seating_of(std::vector(size, greeting(device)), /*library_has_kernels=*/false);
  std::vector<Communicator> ranks;
  for (int rank = 0; rank < size; ++rank) {
    const std::shared_ptr<Hub> seat(hub.get(), [hub, rank](Hub* /*hub*/) { hub->depart(rank); });
    HostTransport transport{rank, size, "in-process",
                            [seat, rank](const HostTransfer& transfer) { seat->transfer(rank, transfer); },
                            [seat, rank](std::string_view reason) { seat->abort(rank, reason); }};
    ranks.emplace_back(
        make_host_communicator(std::make_shared<HostLink>(std::move(transport), timeout), device, seating));
  }
  return ranks;
}

void run_in_process(int size, const std::function<void(const Communicator&)>& body,
                    const ConnectOptions& options) {
  std::vector<Communicator> ranks = connect_in_process(size, options);
  std::mutex mutex;
  std::exception_ptr first;
  const auto give_up = [&](const Communicator& communicator, std::string_view reason) {
    if (const std::scoped_lock lock(mutex); !first) first = std::current_exception();
    communicator.abort(reason);
  };
  const auto host = [&](int rank) {
    const Communicator communicator = std::move(ranks[rank]);  // so that the rank departs with its thread
    try {
      body(communicator);
    } catch (const Interrupted& interruption) {
      communicator.abort(interruption.what());
      throw;  // which interrupts the other ranks too
    } catch (const std::exception& error) {
      give_up(communicator, error.what());
    } catch (...) {
      give_up(communicator, "an unknown exception");
    }
  };
  HelperThreads threads;
  try {
    for (int rank = 1; rank < size; ++rank) threads.start([&host, rank] { host(rank); });
  } catch (const std::system_error& error) {
    ranks[0].abort(error.what());
    fail("cannot start a thread for each of {} ranks: {}", size, error.what());
  }
  host(0);
  threads.join();
  if (first) std::rethrow_exception(first);
}

}  // namespace meshfuse
