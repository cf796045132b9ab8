// The only file that includes cuDNN's frontend, which is slow to compile. The frontend spells attention as
// the graph of primitive ops that each version of cuDNN knows it by, and works around the faults of those
// versions.
#include "device/cudnn/cudnn.h"

#include <cudnn_frontend.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <set>

#include "device/cuda/shared_library.h"
#include "support/check.h"

/// Where the frontend looks cuDNN's functions up.
void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace meshfuse::cuda {
namespace {

namespace frontend = cudnn_frontend;
using GraphTensor = std::shared_ptr<frontend::graph::Tensor_attributes>;

/// The frontend refuses 9.10.0 and 9.10.1, and earlier versions cannot mask a single query.
constexpr size_t kOldestVersion = 91002;
constexpr int kOldestComputeCapability = 80;
/// Each holds kernels of its own. Those that a CUDA graph has captured come on top.
constexpr size_t kMostGraphs = 1024;

/// The ids by which a graph's tensors get their addresses.
enum TensorUid : std::uint8_t {
  kQueries = 1,
  kKeys,
  kValues,
  kScale,
  kOutput,
  kStatistics,
  kOutputGradient,
  kQueryGradient,
  kKeyGradient,
  kValueGradient,
};

struct CudnnLibrary {
  /// The frontend opens the runtime by its name alone, which finds it once it is loaded.
  SharedLibrary runtime{std::array{fmt::format("libcudart.so.{}", CUDART_VERSION / 1000)},
                        "Install the CUDA runtime, from the CUDA Toolkit or with pip (nvidia-cuda-runtime)"};
  SharedLibrary library{std::array<std::string, 1>{"libcudnn.so.9"},
                        "Install cuDNN 9, from NVIDIA or with pip (nvidia-cudnn-cu12 or nvidia-cudnn-cu13)"};
  MESHFUSE_IMPORT(cudnnGetVersion);
  MESHFUSE_IMPORT(cudnnGetErrorString);
  MESHFUSE_IMPORT(cudnnCreate);
  MESHFUSE_IMPORT(cudnnSetStream);
  decltype(&::cudaStreamIsCapturing) stream_is_capturing =
      reinterpret_cast<decltype(stream_is_capturing)>(runtime.require("cudaStreamIsCapturing"));
  cudnnHandle_t handle = nullptr;  ///< lasts as long as the process, like its device

  CudnnLibrary() {
    if (const size_t version = cudnnGetVersion(); version < kOldestVersion) {
      fail("{} is cuDNN {}.{}.{}, and 9.10.2 or later is needed", library.path(), version / 10000,
           version / 100 % 100, version % 100);
    }
    static std::once_flag told;
    std::call_once(told, [&] { frontend::cudnn_dlhandle = library.handle(); });
    check(cudnnCreate(&handle));
  }
  void check(cudnnStatus_t status) const {
    if (status != CUDNN_STATUS_SUCCESS) fail("cuDNN failed: {}", cudnnGetErrorString(status));
  }
  /// The default stream never is, and asking fails while another stream captures. Any other failure to ask
  /// is left for the launch to report.
  bool is_capturing(cudaStream_t stream) const {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    if (stream != nullptr && stream != cudaStreamLegacy) stream_is_capturing(stream, &status);
    return status != cudaStreamCaptureStatusNone;
  }
};

/// The frontend returns some errors, and throws others.
template <typename Call>
void call_frontend(const FusedAttention& a, const Call& call) {
  std::string message;
  try {
    frontend::error_t status = call();
    if (status.is_good()) return;
    message = status.get_message();
  } catch (const std::runtime_error& error) {
    message = error.what();
  }
  fail(
      "attention: cuDNN failed for {} queries and {} keys in heads of width {}: {}. "
      "MESHFUSE_DISABLE=fused_attention does without it",
      a.queries, a.keys, a.width, message);
}

/// The mask that ends in the last key is the one that cuDNN's kernels are tuned for.
template <typename Attributes>
void set_mask(const FusedAttention& a, Attributes& attributes) {
  if (!a.causal_offset) return;
  const bool ends_in_last_key = *a.causal_offset > 0 && *a.causal_offset + a.queries == a.keys;
  attributes.set_diagonal_alignment(ends_in_last_key ? frontend::DiagonalAlignment_t::BOTTOM_RIGHT
                                                     : frontend::DiagonalAlignment_t::TOP_LEFT);
  attributes.set_diagonal_band_right_bound(ends_in_last_key ? 0 : static_cast<int>(*a.causal_offset));
}

class GraphMaker {
 public:
  GraphMaker(const FusedAttention& attention, frontend::graph::Graph& graph) : a_(attention), graph_(graph) {}

  void add_attention() {
    graph_
        .set_io_data_type(a_.dtype == DType::F16 ? frontend::DataType_t::HALF
                                                 : frontend::DataType_t::BFLOAT16)
        .set_intermediate_data_type(frontend::DataType_t::FLOAT)
        .set_compute_data_type(frontend::DataType_t::FLOAT);
    const GraphTensor q = by_query(input(), kQueries, a_.q, a_.width),
                      k = by_key(input(), kKeys, a_.k, a_.width),
                      v = by_key(input(), kValues, a_.v, a_.value_width);
    // As a tensor on the host, so that one graph serves every scale.
    const GraphTensor scale = described(input(), kScale, {nullptr, 1, 1, 1}, {1, 1, 1, 1});
    scale->set_is_pass_by_value(true).set_data_type(frontend::DataType_t::FLOAT);
    a_.is_backward ? add_backward(q, k, v, scale) : add_forward(q, k, v, scale);
  }

 private:
  void add_forward(const GraphTensor& q, const GraphTensor& k, const GraphTensor& v,
                   const GraphTensor& scale) {
    frontend::graph::SDPA_attributes attributes;
    attributes.set_name("attention").set_generate_stats(true).set_attn_scale(scale);
    set_mask(a_, attributes);
    const auto [output, logsumexp] = graph_.sdpa(q, k, v, attributes);
    by_query(output, kOutput, a_.output, a_.value_width)->set_output(true);
    statistics(logsumexp)->set_output(true);
  }

  void add_backward(const GraphTensor& q, const GraphTensor& k, const GraphTensor& v,
                    const GraphTensor& scale) {
    frontend::graph::SDPA_backward_attributes attributes;
    attributes.set_name("attention_gradients").set_attn_scale(scale);
    set_mask(a_, attributes);
    const GraphTensor output = by_query(input(), kOutput, a_.output, a_.value_width);
    const GraphTensor output_gradient =
        by_query(input(), kOutputGradient, a_.output_gradient, a_.value_width);
    const auto [of_q, of_k, of_v] =
        graph_.sdpa_backward(q, k, v, output, output_gradient, statistics(input()), attributes);
    by_query(of_q, kQueryGradient, a_.q_gradient, a_.width)->set_output(true);
    by_key(of_k, kKeyGradient, a_.k_gradient, a_.width)->set_output(true);
    by_key(of_v, kValueGradient, a_.v_gradient, a_.value_width)->set_output(true);
  }

  GraphTensor input() { return graph_.tensor(frontend::graph::Tensor_attributes()); }

  static GraphTensor described(GraphTensor tensor, TensorUid uid, const HeadsView& view,
                               const std::vector<int64_t>& extents) {
    tensor->set_uid(uid).set_dim(extents).set_stride(
        {view.batch_stride, view.head_stride, view.row_stride, 1});
    return tensor;
  }
  GraphTensor by_query(GraphTensor tensor, TensorUid uid, const HeadsView& view, int64_t width) const {
    return described(std::move(tensor), uid, view, {a_.batches, a_.heads, a_.queries, width});
  }
  GraphTensor by_key(GraphTensor tensor, TensorUid uid, const HeadsView& view, int64_t width) const {
    return described(std::move(tensor), uid, view, {a_.batches, a_.key_heads, a_.keys, width});
  }
  GraphTensor statistics(GraphTensor tensor) const {
    tensor->set_data_type(frontend::DataType_t::FLOAT).set_alignment(a_.statistics_alignment);
    return by_query(std::move(tensor), kStatistics, a_.statistics_view(), 1);
  }

  const FusedAttention& a_;
  frontend::graph::Graph& graph_;
};

/// All that a graph depends on.
FusedAttention without_addresses(FusedAttention a) {
  for (HeadsView* view :
       {&a.q, &a.k, &a.v, &a.output, &a.output_gradient, &a.q_gradient, &a.k_gradient, &a.v_gradient})
    view->data = nullptr;
  a.statistics = nullptr;
  a.workspace = nullptr;
  a.scale = 1;
  return a;
}

}  // namespace

class Cudnn::State {
 public:
  explicit State(int compute_capability) : compute_capability_(compute_capability) {}

  std::string why_missing() {
    if (compute_capability_ < kOldestComputeCapability)
      return fmt::format("cuDNN's kernels need sm_80 or later, and the GPU is sm_{}", compute_capability_);
    const std::scoped_lock lock(mutex_);
    try {
      library();
    } catch (const Error& error) {
      return error.what();
    }
    return {};
  }

  std::size_t workspace_bytes(const FusedAttention& a) {
    const std::scoped_lock lock(mutex_);
    const frontend::graph::Graph& graph = *graph_for(a).graph;
    int64_t bytes = 0;
    call_frontend(a, [&] { return graph.get_workspace_size(bytes); });
    return bytes;
  }

  // A handle has one stream, and may not be used by two threads at once.
  void run(const FusedAttention& a, void* stream) {
    const std::scoped_lock lock(mutex_);
    const KnownGraph& known = graph_for(a);
    const frontend::graph::Graph& graph = *known.graph;
    if (library().is_capturing(static_cast<cudaStream_t>(stream))) captured_.insert(known.graph);
    auto scale = static_cast<float>(a.scale);
    std::unordered_map<int64_t, void*> addresses{{kQueries, a.q.data},     {kKeys, a.k.data},
                                                 {kValues, a.v.data},      {kScale, &scale},
                                                 {kOutput, a.output.data}, {kStatistics, a.statistics}};
    if (a.is_backward) {
      addresses.insert({{kOutputGradient, a.output_gradient.data},
                        {kQueryGradient, a.q_gradient.data},
                        {kKeyGradient, a.k_gradient.data},
                        {kValueGradient, a.v_gradient.data}});
    }
    library().check(library().cudnnSetStream(library().handle, static_cast<cudaStream_t>(stream)));
    call_frontend(a, [&] { return graph.execute(library().handle, addresses, a.workspace); });
  }

 private:
  struct KnownGraph {
    std::shared_ptr<const frontend::graph::Graph> graph;
    std::uint64_t last_use = 0;
  };

  const CudnnLibrary& library() {
    if (!library_) library_ = std::make_unique<const CudnnLibrary>();
    return *library_;
  }

  const KnownGraph& graph_for(const FusedAttention& a) {
    const FusedAttention key = without_addresses(a);
    auto found = graphs_.find(key);
    if (found == graphs_.end()) {
      if (graphs_.size() == kMostGraphs)
        graphs_.erase(std::ranges::min_element(graphs_, {}, [](const auto& x) { return x.second.last_use; }));
      found = graphs_.emplace(key, KnownGraph{build_graph(a)}).first;
    }
    found->second.last_use = ++uses_;
    return found->second;
  }

  std::shared_ptr<const frontend::graph::Graph> build_graph(const FusedAttention& a) {
    // cuDNN 9.28 crashes while it plans this, and 9.19 does not.
    if (a.is_backward && a.batches * a.heads * a.queries == 1 && library().cudnnGetVersion() >= 92000) {
      fail(
          "attention: this cuDNN cannot take the gradients of one query of one head. "
          "MESHFUSE_DISABLE=fused_attention does without it");
    }
    cudnnHandle_t handle = library().handle;
    // The stream of the last run may have been destroyed since.
    library().check(library().cudnnSetStream(handle, nullptr));
    auto graph = std::make_shared<frontend::graph::Graph>();
    call_frontend(a, [&] {
      graph->set_sm_version(compute_capability_);
      GraphMaker(a, *graph).add_attention();
      return graph->build(handle, {frontend::HeurMode_t::A, frontend::HeurMode_t::FALLBACK});
    });
    return graph;
  }

  int compute_capability_;
  std::mutex mutex_;
  std::unique_ptr<const CudnnLibrary> library_;
  std::map<FusedAttention, KnownGraph> graphs_;
  std::uint64_t uses_ = 0;
  /// Never dropped: a CUDA graph may launch their kernels at any time.
  std::set<std::shared_ptr<const frontend::graph::Graph>> captured_;
};

Cudnn::Cudnn(int compute_capability) : state_(std::make_unique<State>(compute_capability)) {}
Cudnn::~Cudnn() = default;

std::string Cudnn::why_missing() { return state_->why_missing(); }
std::size_t Cudnn::workspace_bytes(const FusedAttention& attention) {
  return state_->workspace_bytes(attention);
}
void Cudnn::run(const FusedAttention& attention, void* stream) { state_->run(attention, stream); }

}  // namespace meshfuse::cuda
