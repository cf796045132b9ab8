// The stand-in for libcuda: streams and events. Each stream runs on a thread of its own, and the emulator's
// race detector judges what they touch.
#include "stand_ins/driver_streams.h"

#include <fmt/core.h>

#include <optional>
#include <stdexcept>
#include <thread>
#include <utility>

struct CUevent_st {
  bool timed = true;
  std::shared_ptr<stand_in::StreamPoint> last =
      std::make_shared<stand_in::StreamPoint>(stand_in::StreamPoint{.reached = true});
};

namespace stand_in {
namespace {

using meshfuse::Footprint;
using meshfuse::emulator::ByteSet;

constexpr size_t kQueueDepth = 1024;  // past it, the host blocks
constexpr int kRememberedWork = 512;  // of each stream; a race with older work is missed
constexpr int kLowestPriority = 0, kHighestPriority = -5;

struct RunningWork {
  int stream = 0;
  VectorClock clock;
  Footprint footprint;
};
thread_local RunningWork running_work;

/// What this thread has learned by polling events. Were that shared, like what threads learn by waiting, a
/// watchdog would hide the races of whatever it happened to see end.
thread_local VectorClock polled;
thread_local std::optional<CUstream> just_awaited;

CUstream resolve(int gpu, CUstream stream) {
  if (stream != nullptr) return stream;
  CUstream& default_stream = streams().defaults[gpu];
  if (default_stream == nullptr) default_stream = new_stream(gpu);
  return default_stream;
}

/// Call it with the lock held.
void check_for_races() {
  auto& [stream, clock, footprint] = running_work;
  const auto race = streams().races.add(stream, clock, 0, std::exchange(footprint, {}));
  streams().races.forget(stream, clock[stream] - kRememberedWork);
  if (!race) return;
  const auto verb = [](bool writes) { return writes ? "writes" : "reads"; };
  throw std::runtime_error(
      fmt::format("a race between streams: stream {} {} memory that stream {} {}, and nothing orders them",
                  stream, verb(race->second.writes), race->first.stream, verb(race->first.writes)));
}

void work_through(CUstream stream) {
  std::unique_lock lock(streams().mutex);
  while (!stream->queue.empty()) {
    const CUstream_st::Work work = std::move(stream->queue.front());
    stream->queue.pop_front();
    running_work = {stream->number, work.clock};
    running_work.clock.merge(stream->acquired);
    lock.unlock();
    try {
      work.run();
      const std::scoped_lock checking(streams().mutex);
      check_for_races();
    } catch (const std::exception& error) {
      const bool misaligned = std::string_view(error.what()).find("misaligned") != std::string_view::npos;
      fault(broken(error.what(), misaligned ? CUDA_ERROR_MISALIGNED_ADDRESS : CUDA_ERROR_ILLEGAL_ADDRESS));
    }
    lock.lock();
    streams().progress.notify_all();
  }
  stream->running = false;
}

/// For a stream that is not capturing.
void push(std::unique_lock<std::mutex>& lock, CUstream stream, std::function<void()> work) {
  just_awaited.reset();
  streams().progress.wait(lock, [&] { return stream->queue.size() < kQueueDepth; });
  stream->clock.merge(streams().seen_by_host);
  stream->clock.merge(polled);
  stream->clock.advance(stream->number);
  stream->queue.push_back({std::move(work), stream->clock});
  if (!std::exchange(stream->running, true)) std::thread(work_through, stream).detach();
}

CUresult check_owner(int gpu, CUstream stream) {
  return stream->gpu == gpu ? CUDA_SUCCESS
                            : broken("the stream belongs to another GPU", CUDA_ERROR_INVALID_HANDLE);
}

CUresult query_event(CUevent event) {
  STAND_IN_TRY(obstacle());
  STAND_IN_TRY(forbid_during_capture("cuEventQuery"));
  const std::scoped_lock lock(streams().mutex);
  if (event->last->capture) return broken("a captured event cannot be queried", CUDA_ERROR_CAPTURED_EVENT);
  if (!event->last->reached) return CUDA_ERROR_NOT_READY;
  polled.merge(event->last->clock);
  polled.merge(event->last->acquired);
  return CUDA_SUCCESS;
}

void wait_until_reached(const StreamPoint& point) {
  std::unique_lock lock(streams().mutex);
  streams().progress.wait(lock, [&] { return point.reached; });
}

// How threads tell one another cannot be seen from here, so what one has waited for counts for all.
void learn_on_host(const StreamPoint& point) {
  const std::scoped_lock lock(streams().mutex);
  streams().seen_by_host.merge(point.clock);
  streams().seen_by_host.merge(point.acquired);
}

CUresult wait_for_context() {
  std::vector<CUstream> busy;
  {
    const std::scoped_lock lock(streams().mutex);
    for (CUstream_st& stream : streams().all) {
      if (stream.gpu != current_gpu()) continue;
      if (stream.capture)
        return broken("synchronizing a context during a capture", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
      if (stream.running) busy.push_back(&stream);
    }
  }
  for (CUstream stream : busy) STAND_IN_TRY(wait_for(stream));
  return obstacle();
}

}  // namespace

Streams& streams() {
  static Streams& all = *new Streams;  // never destroyed, since streams may still be running at exit
  return all;
}

CUstream new_stream(int gpu) {
  const auto number = static_cast<int>(streams().all.size());
  return &streams().all.emplace_back(CUstream_st{.gpu = gpu, .number = number});
}

CUresult enqueue(int gpu, CUstream stream, std::function<void()> work) {
  std::unique_lock lock(streams().mutex);
  stream = resolve(gpu, stream);
  STAND_IN_TRY(check_owner(gpu, stream));
  stream->capture ? capture_work(stream, std::move(work)) : push(lock, stream, std::move(work));
  return CUDA_SUCCESS;
}

CUresult record_point(CUstream stream, std::shared_ptr<StreamPoint>& point) {
  std::unique_lock lock(streams().mutex);
  stream = resolve(current_gpu(), stream);
  STAND_IN_TRY(check_owner(current_gpu(), stream));
  if (stream->capture) {
    point = capture_point(stream);
    return CUDA_SUCCESS;
  }
  const auto fresh = std::make_shared<StreamPoint>();
  push(lock, stream, [fresh, stream] {
    const std::scoped_lock reaching(streams().mutex);
    fresh->reached = true;
    fresh->acquired = stream->acquired;
    fresh->time = std::chrono::steady_clock::now();
  });
  fresh->clock = stream->clock;
  point = fresh;
  return CUDA_SUCCESS;
}

CUresult await_point(CUstream stream, const std::shared_ptr<StreamPoint>& point) {
  std::unique_lock lock(streams().mutex);
  if (stream == nullptr && point->capture)
    return broken("the default stream cannot join a capture", CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  stream = resolve(current_gpu(), stream);
  STAND_IN_TRY(check_owner(current_gpu(), stream));
  if (stream->capture || point->capture) return capture_wait(stream, *point);
  stream->clock.merge(point->clock);
  push(lock, stream, [point, stream] {
    wait_until_reached(*point);
    const std::scoped_lock learning(streams().mutex);
    stream->acquired.merge(point->acquired);
  });
  return CUDA_SUCCESS;
}

CUresult wait_for(CUstream stream) {
  STAND_IN_TRY(obstacle());
  STAND_IN_TRY(forbid_during_capture("synchronizing"));
  ++stand_in_counts.synchronizations;
  note_wait();
  std::shared_ptr<StreamPoint> end;
  STAND_IN_TRY(record_point(stream, end));
  if (end->capture) return broken("synchronizing a capturing stream", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  wait_until_reached(*end);
  learn_on_host(*end);
  just_awaited = stream;
  return obstacle();
}

bool has_just_waited_for(CUstream stream) { return just_awaited == stream; }

bool has_highest_priority(CUstream stream) {
  return stream != nullptr && stream->priority <= kHighestPriority;
}

Footprint& footprint_of_work() { return running_work.footprint; }

void note_release(const void* flag) {
  const std::scoped_lock lock(streams().mutex);
  VectorClock& released = streams().released[flag] = running_work.clock;
  released.merge(streams().all[running_work.stream].acquired);
}

void note_acquire(const void* flag) {
  const std::scoped_lock lock(streams().mutex);
  streams().all[running_work.stream].acquired.merge(streams().released[flag]);
}

void note_free(const std::byte* memory, std::size_t bytes) {
  const auto begin = reinterpret_cast<std::uintptr_t>(memory);
  const std::scoped_lock lock(streams().mutex);
  running_work.footprint.write(memory, bytes);
  check_for_races();
  streams().races.forget(ByteSet::all_of(begin, begin + bytes));
}

Exports stream_exports() {
  return {
      STAND_IN_EXPORT(cuCtxGetStreamPriorityRange, 5050,
                      [](int* least, int* greatest) {
                        *least = kLowestPriority;
                        *greatest = kHighestPriority;
                        return obstacle();
                      }),
      STAND_IN_EXPORT(cuStreamCreateWithPriority, 5050,
                      [](CUstream* stream, unsigned flags, int priority) {
                        STAND_IN_TRY(obstacle());
                        if (flags != CU_STREAM_NON_BLOCKING)
                          return broken("only nonblocking streams", CUDA_ERROR_NOT_SUPPORTED);
                        const std::scoped_lock lock(streams().mutex);
                        *stream = new_stream(current_gpu());
                        (*stream)->priority = priority;
                        return CUDA_SUCCESS;
                      }),
      STAND_IN_EXPORT(cuStreamDestroy, 4000,
                      [](CUstream stream) {
                        const std::scoped_lock lock(streams().mutex);
                        stream->gpu = -1;  // its work goes on, but it takes no more
                        return CUDA_SUCCESS;
                      }),
      STAND_IN_EXPORT(cuCtxSynchronize, 2000, wait_for_context),
      STAND_IN_EXPORT(cuStreamSynchronize, 2000, wait_for),
      STAND_IN_EXPORT(cuStreamWaitEvent, 3020,
                      [](CUstream stream, CUevent event, unsigned flags) {
                        STAND_IN_TRY(obstacle());
                        ++stand_in_counts.waits_between_streams;
                        const auto wait = [event](CUstream on) { return await_point(on, event->last); };
                        return flags == CU_EVENT_WAIT_EXTERNAL ? capture_call(stream, wait) : wait(stream);
                      }),
      STAND_IN_EXPORT(cuEventCreate, 2000,
                      [](CUevent* event, unsigned flags) {
                        STAND_IN_TRY(obstacle());
                        *event = new CUevent_st{.timed = (flags & CU_EVENT_DISABLE_TIMING) == 0};
                        return CUDA_SUCCESS;
                      }),
      STAND_IN_EXPORT(cuEventDestroy, 4000,
                      [](CUevent event) {
                        delete event;
                        return CUDA_SUCCESS;
                      }),
      STAND_IN_EXPORT(cuEventRecord, 2000,
                      [](CUevent event, CUstream stream) {
                        STAND_IN_TRY(obstacle());
                        ++stand_in_counts.event_records;
                        if (event->timed) note_timed_event();
                        return record_point(stream, event->last);
                      }),
      STAND_IN_EXPORT(cuEventRecordWithFlags, 11010,
                      [](CUevent event, CUstream stream, unsigned flags) {
                        STAND_IN_TRY(obstacle());
                        ++stand_in_counts.event_records;
                        const auto record = [event](CUstream on) { return record_point(on, event->last); };
                        return flags == CU_EVENT_RECORD_EXTERNAL ? capture_call(stream, record)
                                                                 : record(stream);
                      }),
      STAND_IN_EXPORT(cuEventQuery, 2000, query_event),
      STAND_IN_EXPORT(cuEventSynchronize, 2000,
                      [](CUevent event) {
                        ++stand_in_counts.synchronizations;
                        note_wait();
                        if (query_event(event) == CUDA_ERROR_NOT_READY) wait_until_reached(*event->last);
                        STAND_IN_TRY(query_event(event));
                        learn_on_host(*event->last);
                        return CUDA_SUCCESS;
                      }),
      STAND_IN_EXPORT(
          cuEventElapsedTime, 2000,
          [](float* milliseconds, CUevent start, CUevent end) {
            if (!start->timed || !end->timed)
              return broken("timing an untimed event", CUDA_ERROR_INVALID_HANDLE);
            STAND_IN_TRY(query_event(start));
            STAND_IN_TRY(query_event(end));
            *milliseconds =
                std::chrono::duration<float, std::milli>(end->last->time - start->last->time).count();
            return CUDA_SUCCESS;
          }),
  };
}

}  // namespace stand_in
