// The stand-in for libcuda: graph capture. A graph is the calls that its streams were given, and a launch
// makes them again, so races inside it are found like any others.
#include <algorithm>
#include <utility>
#include <vector>

#include "stand_ins/driver_streams.h"

struct CUgraph_st {
  struct Node {
    enum class Kind : std::uint8_t { Work, Record, Wait, Call };
    Kind kind = Kind::Work;
    int lane = 0;  ///< 0 is the stream that began the capture
    std::function<void()> work;
    size_t awaited = 0;  ///< a Record node
    std::function<CUresult(CUstream)> call;
  };
  std::vector<Node> nodes;
  size_t lanes = 1;
};

struct CUgraphExec_st {
  CUgraph_st graph;
  std::vector<CUstream> side_streams;  ///< for the lanes after the first
};

namespace stand_in {

struct GraphCapture {
  struct Lane {
    CUstream stream;
    VectorClock clock;
  };
  CUgraph_st graph;
  std::vector<Lane> lanes;
  bool is_broken = false;
  cuuint64_t id = ++so_far;
  static inline cuuint64_t so_far = 0;
};

namespace {

using NodeKind = CUgraph_st::Node::Kind;

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

void add_lane(const std::shared_ptr<GraphCapture>& capture, CUstream stream) {
  stream->capture = capture;
  stream->lane = static_cast<int>(capture->lanes.size());
  capture->lanes.push_back({stream});
  capture->lanes.back().clock.advance(stream->lane);  // so that even a lane without work has to be joined
}

CUresult begin_capture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  if (stream == nullptr) return broken("capturing the default stream", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  const std::scoped_lock lock(streams().mutex);
  if (stream->capture) return broken("the stream is capturing already", CUDA_ERROR_ILLEGAL_STATE);
  add_lane(*streams().captures.insert(std::make_shared<GraphCapture>()).first, stream);
  return obstacle();
}

CUresult end_capture(CUstream stream, CUgraph* graph) {
  *graph = nullptr;
  const std::scoped_lock lock(streams().mutex);
  const std::shared_ptr<GraphCapture> capture = stream->capture;
  if (!capture || stream->lane != 0)
    return broken("the stream has begun no capture", CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
  streams().captures.erase(capture);
  for (const GraphCapture::Lane& lane : capture->lanes) lane.stream->capture = nullptr;
  // Events keep the capture alive, and must not keep alive what its work holds.
  auto captured = std::make_unique<CUgraph_st>(std::exchange(capture->graph, {}));
  captured->lanes = capture->lanes.size();
  if (capture->is_broken) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  const auto is_joined = [&](const GraphCapture::Lane& lane) {
    return capture->lanes[0].clock.covers(lane.clock);
  };
  if (!std::ranges::all_of(capture->lanes, is_joined))
    return broken("a capture ends without having joined a stream that it forked",
                  CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
  *graph = captured.release();
  return obstacle();
}

CUresult instantiate(CUgraphExec* executable, CUgraph graph, unsigned long long /*flags*/) {
  STAND_IN_TRY(obstacle());
  *executable = new CUgraphExec_st{*graph};
  const std::scoped_lock lock(streams().mutex);
  for (size_t lane = 1; lane < graph->lanes; ++lane)
    (*executable)->side_streams.push_back(new_stream(current_gpu()));
  return CUDA_SUCCESS;
}

CUresult launch_graph(CUgraphExec executable, CUstream stream) {
  STAND_IN_TRY(obstacle());
  const std::vector<CUgraph_st::Node>& nodes = executable->graph.nodes;
  std::vector<std::shared_ptr<StreamPoint>> points(nodes.size());
  for (size_t i = 0; i < nodes.size(); ++i) {
    const auto& [kind, lane, work, awaited, call] = nodes[i];
    CUstream own = lane == 0 ? stream : executable->side_streams[lane - 1];
    STAND_IN_TRY(kind == NodeKind::Work     ? enqueue(current_gpu(), own, work)
                 : kind == NodeKind::Call   ? call(own)
                 : kind == NodeKind::Record ? record_point(own, points[i])
                                            : await_point(own, points[awaited]));
  }
  return CUDA_SUCCESS;
}

}  // namespace

void capture_work(CUstream stream, std::function<void()> work) {
  stream->capture->graph.nodes.push_back({NodeKind::Work, stream->lane, std::move(work)});
  stream->capture->lanes[stream->lane].clock.advance(stream->lane);
}

CUresult capture_call(CUstream stream, std::function<CUresult(CUstream)> call) {
  if (!is_capturing(stream)) return broken("an external event outside a capture", CUDA_ERROR_ILLEGAL_STATE);
  const std::scoped_lock lock(streams().mutex);
  stream->capture->graph.nodes.push_back(
      {.kind = NodeKind::Call, .lane = stream->lane, .call = std::move(call)});
  stream->capture->lanes[stream->lane].clock.advance(stream->lane);
  return CUDA_SUCCESS;
}

CUresult at_each_launch(CUstream stream, std::function<CUresult(CUstream)> launch) {
  return is_capturing(stream) ? capture_call(stream, std::move(launch)) : launch(stream);
}

std::shared_ptr<StreamPoint> capture_point(CUstream stream) {
  GraphCapture& capture = *stream->capture;
  capture.graph.nodes.push_back({NodeKind::Record, stream->lane});
  return std::make_shared<StreamPoint>(StreamPoint{.clock = capture.lanes[stream->lane].clock,
                                                   .capture = stream->capture,
                                                   .node = capture.graph.nodes.size() - 1});
}

CUresult capture_wait(CUstream stream, const StreamPoint& point) {
  if (stream->capture && stream->capture != point.capture) {
    stream->capture->is_broken = true;
    return broken("a capturing stream waits for an event from outside its capture",
                  point.capture ? CUDA_ERROR_STREAM_CAPTURE_MERGE : CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
  }
  if (!streams().captures.contains(point.capture))
    return broken("a stream waits for an event of a capture that has ended", CUDA_ERROR_INVALID_VALUE);
  if (!stream->capture) add_lane(point.capture, stream);
  point.capture->graph.nodes.push_back({NodeKind::Wait, stream->lane, nullptr, point.node});
  point.capture->lanes[stream->lane].clock.merge(point.clock);
  return CUDA_SUCCESS;
}

bool is_capturing(CUstream stream) {
  const std::scoped_lock lock(streams().mutex);
  return stream != nullptr && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD && stream->capture;
}

CUresult forbid_during_capture(const char* call) {
  const std::scoped_lock lock(streams().mutex);
  if (streams().captures.empty() || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
  for (const auto& capture : streams().captures) capture->is_broken = true;
  return broken(std::string(call) + " during graph capture", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

Exports graph_exports() {
  return {
      STAND_IN_EXPORT(cuThreadExchangeStreamCaptureMode, 10010,
                      [](CUstreamCaptureMode* mode) {
                        std::swap(*mode, capture_mode);
                        return CUDA_SUCCESS;
                      }),
      STAND_IN_EXPORT(cuStreamIsCapturing, 10000,
                      [](CUstream stream, CUstreamCaptureStatus* status) {
                        *status = is_capturing(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                       : CU_STREAM_CAPTURE_STATUS_NONE;
                        return obstacle();
                      }),
      STAND_IN_EXPORT(cuStreamGetCaptureInfo, 10010,
                      [](CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id) {
                        const bool is_active = is_capturing(stream);
                        *status = is_active ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
                        if (is_active) *id = stream->capture->id;
                        return obstacle();
                      }),
      STAND_IN_EXPORT(cuStreamBeginCapture, 10010, begin_capture),
      STAND_IN_EXPORT(cuStreamEndCapture, 10000, end_capture),
      STAND_IN_EXPORT(cuGraphInstantiateWithFlags, 11040, instantiate),
      STAND_IN_EXPORT(cuGraphLaunch, 10000, launch_graph),
      STAND_IN_EXPORT(cuGraphDestroy, 10000,
                      [](CUgraph graph) {
                        delete graph;
                        return CUDA_SUCCESS;
                      }),
      STAND_IN_EXPORT(cuGraphExecDestroy, 10000,
                      [](CUgraphExec executable) {
                        delete executable;
                        return CUDA_SUCCESS;
                      }),
  };
}

}  // namespace stand_in
