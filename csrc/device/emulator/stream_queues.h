#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "device/device.h"
#include "device/emulator/race_detector.h"

namespace meshfuse::emulator {

/// Does something to memory, and notes which bytes in the footprint, if it is given one.
using StreamWork = std::function<void(Footprint* footprint)>;

enum class WorkKind : std::uint8_t { Local, WithOtherRanks };

/// The emulator's streams during one call.
///
/// While it exists, what its thread gives to an emulator (launches, products, copies, communication and
/// events) waits in a queue for each stream. `finish` then runs it all in a random order that the events
/// allow, and rejects any two steps whose result a GPU would leave to chance. So the call has ended when it
/// returns, as every call on the emulator has, and ranks that share a device each have their own queues.
///
/// One thread runs it all, so work that waits for another rank holds up every stream. If two ranks chose
/// different pieces of such work, each would wait for ever, where GPUs would run both. So work with other
/// ranks runs in the order that it was queued. That orders nothing as far as the check for races is
/// concerned.
///
/// Whatever queued work points to, a launch's arguments too, must last until it has run.
class StreamQueues {
 public:
  /// For errors.
  struct Names {
    int rank = 0;
    std::function<std::string(int step)> step;
    std::function<std::string(int step, std::uintptr_t address)> buffer;
  };

  /// Where a piece of work stands in the order of streams.
  struct RunningWork {
    std::uint64_t call;  ///< differs for all queues of the process, and is not 0
    int stream;
    const VectorClock& clock;  ///< counting itself
    std::function<std::string()> step_name;
  };

  /// `callers` is the stream that the call is made on. Equal seeds give equal orders.
  StreamQueues(Stream callers, std::uint64_t seed, Names names);
  /// Drops the work that has not run.
  ~StreamQueues();
  StreamQueues(const StreamQueues&) = delete;
  StreamQueues& operator=(const StreamQueues&) = delete;

  /// This thread's; null if it has none, and inside work that they are running.
  static StreamQueues* current();
  /// Null unless this thread is inside work that queues are running.
  static const RunningWork* running();

  /// Work from now on belongs to this step.
  void begin_step(int step) { step_ = step; }
  /// The step that was begun last or, after work has thrown, that work's.
  int step() const { return step_; }

  void enqueue(Stream stream, StreamWork work, WorkKind kind);
  /// The event stands for all that is now on the stream.
  void record(const Event& event, Stream stream);
  void hold(const Event& event, Stream stream);
  bool reached(const Event& event) const;
  /// These two run what the host has to wait for. All later work is ordered after that.
  void synchronize(const Event& event);
  void synchronize(Stream stream);
  /// Runs what is on the stream, as a fast GPU might have by now. That orders nothing.
  void catch_up(Stream stream);

  /// Runs the rest. Refuses work that the caller's stream has not waited for.
  void finish();

 private:
  struct QueuedWork {
    int step;
    VectorClock awaited;  ///< what must have ended before it starts
    int turn;             ///< its place among the work with other ranks, or -1
    StreamWork work;
  };
  struct Queue {
    Stream stream;
    VectorClock clock;  ///< at its end
    std::deque<QueuedWork> waiting;
  };

  int number_of(Stream stream);
  bool is_ready(int number) const;
  void run_until(VectorClock goal);
  void run_first_of(int number);
  void forget_what_all_follow();
  [[noreturn]] void refuse(RaceDetector::Race race) const;

  Names names_;
  std::mt19937_64 random_;
  int step_ = 0;
  bool is_finishing_ = false;
  std::deque<Queue> queues_;  ///< the caller's is first
  std::map<const Event*, VectorClock> events_;
  VectorClock ended_, seen_by_host_;
  /// For each piece of work with other ranks: its clock, counting itself.
  std::vector<VectorClock> turns_;
  int next_turn_ = 0;
  std::uint64_t call_;
  RaceDetector races_;
  StreamQueues* outer_;
};

/// Queues `work` if this thread has queues, and otherwise runs it at once.
void run_on_stream(Stream stream, StreamWork work, WorkKind kind = WorkKind::Local);

/// The value of MESHFUSE_EMULATOR_SEED; 0 if it is unset.
std::uint64_t seed_from_environment();

}  // namespace meshfuse::emulator
