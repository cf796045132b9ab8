#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "stand_ins/gpu.h"

#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

/// A communicator of the stand-in for NCCL. Its messages are files in a folder that the unique id names, so
/// ranks may be threads or processes.
struct ncclComm {
  struct Letter {
    int peer = 0;
    std::string bytes;
  };

  std::string folder, name;
  int rank = 0, size = 0, gpu = 0;
  bool blocking = true;
  std::atomic<ncclResult_t> state = ncclSuccess;
  std::atomic<bool> stopped = false, freed = false;
  int splits = 0;
  /// Held by work on a stream or in a graph. Finalizing, destroying and aborting wait until none is left.
  const std::shared_ptr<const int> in_use = std::make_shared<int>();
  /// As in NCCL 2.20, a background call is over only when the next call on its communicator joins it.
  std::atomic<bool> joined = true;
  std::atomic<int> blocked_calls = 0;
  /// The GPUs that store straight into this rank's buffers.
  std::vector<int> direct_writers;
  /// What earlier steps have connected.
  bool collectives_connected = false;
  std::set<int> sends_connected, receives_connected;

  std::mutex mutex;
  std::map<std::string, long> sequence;    ///< by channel, sender and receiver
  std::shared_future<void> latest_kernel;  ///< ready once that has ended
  /// A nonblocking call puts its work on the stream only once its state has been polled.
  std::function<ncclResult_t()> deferred;

  /// Returns a letter from each of `senders` once its own have all been taken, however long that is.
  /// Returns nothing if the communicator is stopped.
  std::vector<std::string> trade(char channel, const std::vector<Letter>& letters,
                                 const std::vector<int>& senders);
  std::vector<std::string> all_gather(char channel, const std::string& bytes);

  /// Whether a call may start now.
  ncclResult_t ready();
  /// Runs `work` as a call on a blocking communicator.
  ncclResult_t block_on(const std::function<ncclResult_t()>& work);
  /// Ends the process if the communicator has been freed.
  void require_alive() const;
};
