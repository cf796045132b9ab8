#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "comm/communicator.h"
#include "comm/failure.h"
#include "device/device.h"

namespace meshfuse::nccl {

/// NCCL has no timeout. This thread keeps one for each call on the host and each step on the GPU, so the
/// caller's thread neither waits nor allocates.
class Watchdog {
 public:
  struct Hooks {
    std::function<std::optional<std::string>(bool during_call)> find_error;  ///< polled
    std::function<void()> interrupt_call;  ///< after a failure, if a call into NCCL does not return
    std::function<void()> stop_work;       ///< called once, after a failure
  };

  Watchdog(Device device, int rank, Seconds timeout, Hooks hooks);
  /// Waits for `stop_work`, if there has been a failure.
  ~Watchdog();

  /// Brackets calls into NCCL: they are timed, and get a moment to return before `stop_work`.
  class Call {
   public:
    Call(Watchdog& watchdog, std::string_view step);
    ~Call();
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;

   private:
    Watchdog& watchdog_;
  };

  /// The work now on the stream must end within the timeout of the work watched before it.
  void watch(const CommunicationSite& site);
  /// Polls at once, on this thread.
  void look_now();
  /// Waits until all that is watched has ended, or failed.
  void drain();

  void report(std::string_view step, std::string_view problem);
  const Failure& failure() const { return failure_; }

 private:
  using Clock = std::chrono::steady_clock;

  struct Timed {
    std::array<char, 128> step{};
    Clock::time_point since;
    void start(std::string_view name);
  };
  struct Watched : Timed {
    std::unique_ptr<Event> event;
  };

  void run();
  void poll();

  Device device_;
  int rank_;
  Seconds timeout_;
  Hooks hooks_;
  Failure failure_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Timed> call_;
  std::vector<Watched> ring_;
  size_t oldest_ = 0, pending_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace meshfuse::nccl
