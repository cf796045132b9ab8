// The stand-in for libcuda: streams, events and graph capture.
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "stand_ins/driver_state.h"

struct CUgraph_st {
  std::vector<std::function<void()>> work;
};

struct CUstream_st {
  int gpu = 0;
  bool running = false;  ///< a thread is working through the queue
  std::deque<std::function<void()>> queue;
  CUgraph capture = nullptr;
  bool capture_is_broken = false;
};

struct CUevent_st {
  struct Point {
    bool reached = false, captured = false;
    std::chrono::steady_clock::time_point time;
  };
  bool timed = true;
  std::shared_ptr<Point> last = std::make_shared<Point>(Point{.reached = true});
};

namespace stand_in {
namespace {

constexpr size_t kQueueDepth = 1024;  // past it, the host blocks

// Never destroyed, since streams may still be running at exit.
struct Streams {
  std::mutex mutex;
  std::condition_variable progress;
  std::map<int, CUstream_st> defaults;
  std::set<CUstream> capturing;
};
Streams& streams() {
  static Streams& all = *new Streams;
  return all;
}

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUstream resolve(int gpu, CUstream stream) {
  if (stream != nullptr) return stream;
  streams().defaults[gpu].gpu = gpu;
  return &streams().defaults[gpu];
}

void work_through(CUstream stream) {
  std::unique_lock lock(streams().mutex);
  while (!stream->queue.empty()) {
    const std::function<void()> work = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    try {
      work();
    } catch (const std::exception& error) {
      const bool misaligned = std::string_view(error.what()).find("misaligned") != std::string_view::npos;
      fault(broken(error.what(), misaligned ? CUDA_ERROR_MISALIGNED_ADDRESS : CUDA_ERROR_ILLEGAL_ADDRESS));
    }
    lock.lock();
    streams().progress.notify_all();
  }
  stream->running = false;
}

CUresult record_event(CUevent event, CUstream stream) {
  STAND_IN_TRY(obstacle());
  const auto point = std::make_shared<CUevent_st::Point>();
  {
    const std::scoped_lock lock(streams().mutex);
    point->captured = streams().capturing.contains(stream);
    event->last = point;
  }
  return enqueue(current_gpu(), stream, [point] {
    const std::scoped_lock lock(streams().mutex);
    point->reached = true;
    point->time = std::chrono::steady_clock::now();
  });
}

CUresult query_event(CUevent event) {
  STAND_IN_TRY(obstacle());
  STAND_IN_TRY(forbid_during_capture("cuEventQuery"));
  const std::scoped_lock lock(streams().mutex);
  if (event->last->captured) return broken("a captured event cannot be queried", CUDA_ERROR_CAPTURED_EVENT);
  return event->last->reached ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

void wait_until_reached(const CUevent_st::Point& point) {
  std::unique_lock lock(streams().mutex);
  streams().progress.wait(lock, [&] { return point.reached; });
}

}  // namespace

CUresult enqueue(int gpu, CUstream stream, std::function<void()> work) {
  std::unique_lock lock(streams().mutex);
  stream = resolve(gpu, stream);
  if (stream->gpu != gpu) return broken("the stream belongs to another GPU", CUDA_ERROR_INVALID_HANDLE);
  if (stream->capture != nullptr) {
    stream->capture->work.push_back(std::move(work));
    return CUDA_SUCCESS;
  }
  streams().progress.wait(lock, [&] { return stream->queue.size() < kQueueDepth; });
  stream->queue.push_back(std::move(work));
  if (!std::exchange(stream->running, true)) std::thread(work_through, stream).detach();
  return CUDA_SUCCESS;
}

CUresult forbid_during_capture(const char* call) {
  const std::scoped_lock lock(streams().mutex);
  if (streams().capturing.empty() || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
  for (CUstream stream : streams().capturing) stream->capture_is_broken = true;
  return broken(std::string(call) + " during graph capture", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

CUresult wait_for(CUstream stream) {
  STAND_IN_TRY(obstacle());
  STAND_IN_TRY(forbid_during_capture("synchronizing"));
  ++stand_in_counts.synchronizations;
  note_wait();
  CUevent_st event;
  STAND_IN_TRY(record_event(&event, stream));
  if (event.last->captured)
    return broken("synchronizing a capturing stream", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  wait_until_reached(*event.last);
  return obstacle();
}

Exports stream_exports() {
  return {
      STAND_IN_EXPORT(cuStreamCreate, 2000,
                      [](CUstream* stream, unsigned flags) {
                        STAND_IN_TRY(obstacle());
                        if (flags != CU_STREAM_NON_BLOCKING)
                          return broken("only nonblocking streams", CUDA_ERROR_NOT_SUPPORTED);
                        static auto& all = *new std::deque<CUstream_st>;
                        const std::scoped_lock lock(streams().mutex);
                        *stream = &all.emplace_back(CUstream_st{.gpu = current_gpu()});
                        return CUDA_SUCCESS;
                      }),
      STAND_IN_EXPORT(cuStreamDestroy, 4000,
                      [](CUstream stream) {
                        const std::scoped_lock lock(streams().mutex);
                        stream->gpu = -1;  // its work goes on, but it takes no more
                        return CUDA_SUCCESS;
                      }),
      STAND_IN_EXPORT(cuStreamSynchronize, 2000, wait_for),
      STAND_IN_EXPORT(cuStreamWaitEvent, 3020,
                      [](CUstream stream, CUevent event, unsigned /*flags*/) {
                        STAND_IN_TRY(obstacle());
                        return enqueue(current_gpu(), stream,
                                       [point = event->last] { wait_until_reached(*point); });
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
                        if (event->timed) note_timed_event();
                        return record_event(event, stream);
                      }),
      STAND_IN_EXPORT(cuEventQuery, 2000, query_event),
      STAND_IN_EXPORT(cuEventSynchronize, 2000,
                      [](CUevent event) {
                        ++stand_in_counts.synchronizations;
                        note_wait();
                        if (query_event(event) == CUDA_ERROR_NOT_READY) wait_until_reached(*event->last);
                        return query_event(event);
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
      STAND_IN_EXPORT(cuThreadExchangeStreamCaptureMode, 10010,
                      [](CUstreamCaptureMode* mode) {
                        std::swap(*mode, capture_mode);
                        return CUDA_SUCCESS;
                      }),
      STAND_IN_EXPORT(cuStreamIsCapturing, 10000,
                      [](CUstream stream, CUstreamCaptureStatus* status) {
                        const std::scoped_lock lock(streams().mutex);
                        *status = streams().capturing.contains(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                                       : CU_STREAM_CAPTURE_STATUS_NONE;
                        return obstacle();
                      }),
      STAND_IN_EXPORT(cuStreamBeginCapture, 10010,
                      [](CUstream stream, CUstreamCaptureMode /*mode*/) {
                        if (stream == nullptr)
                          return broken("capturing the default stream",
                                        CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
                        const std::scoped_lock lock(streams().mutex);
                        stream->capture = new CUgraph_st;
                        streams().capturing.insert(stream);
                        return obstacle();
                      }),
      STAND_IN_EXPORT(cuStreamEndCapture, 10000,
                      [](CUstream stream, CUgraph* graph) {
                        const std::scoped_lock lock(streams().mutex);
                        *graph = std::exchange(stream->capture, nullptr);
                        streams().capturing.erase(stream);
                        return std::exchange(stream->capture_is_broken, false)
                                   ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
                                   : obstacle();
                      }),
      STAND_IN_EXPORT(cuGraphInstantiateWithFlags, 11040,
                      [](CUgraphExec* executable, CUgraph graph, unsigned long long /*flags*/) {
                        *executable = reinterpret_cast<CUgraphExec>(new CUgraph_st(*graph));
                        return obstacle();
                      }),
      STAND_IN_EXPORT(cuGraphLaunch, 10000,
                      [](CUgraphExec executable, CUstream stream) {
                        for (const auto& work : reinterpret_cast<CUgraph>(executable)->work)
                          STAND_IN_TRY(enqueue(current_gpu(), stream, work));
                        return obstacle();
                      }),
      STAND_IN_EXPORT(cuGraphDestroy, 10000,
                      [](CUgraph graph) {
                        delete graph;
                        return CUDA_SUCCESS;
                      }),
      STAND_IN_EXPORT(cuGraphExecDestroy, 10000,
                      [](CUgraphExec executable) {
                        delete reinterpret_cast<CUgraph>(executable);
                        return CUDA_SUCCESS;
                      }),
  };
}

bool is_capturing(CUstream stream) {
  const std::scoped_lock lock(streams().mutex);
  return streams().capturing.contains(stream);
}

}  // namespace stand_in
