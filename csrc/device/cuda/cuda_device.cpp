#include "device/cuda/cuda_device.h"

#include <fmt/format.h>

#include <array>
#include <bit>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "device/compile_in_parallel.h"
#include "device/cuda/cache_sweep.h"
#include "device/cuda/cublaslt.h"
#include "device/cuda/driver.h"
#include "device/cuda/loaded_modules.h"
#include "device/cuda/memory_pool.h"
#include "device/cuda/nvrtc.h"
#include "device/cuda/peer_arenas.h"
#include "device/cudnn/cudnn.h"
#include "device/launch_limits.h"
#include "support/check.h"

namespace meshfuse {
namespace {

using cuda::as_address;
using cuda::as_stream;
using cuda::BesideCapture;
using cuda::Context;
using cuda::ContextScope;
using cuda::Driver;
using cuda::LoadedModules;

int attribute_of(const Context& context, CUdevice_attribute attribute) {
  int value = 0;
  context.driver.DeviceGetAttribute(&value, attribute, context.device);
  return value;
}

Target fit_to_driver(const Driver& driver, Target target) {
  int version = 0;
  driver.DriverGetVersion(&version);
  if (version < 12010) target.max_parameter_bytes = kMaxParameterBytesOfCuda120;
  return target;
}

Target target_of(const Context& context) {
  const int capability = 10 * attribute_of(context, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                         attribute_of(context, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  return fit_to_nvrtc(
      Target::of(capability, attribute_of(context, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                 attribute_of(context, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)));
}

/// With a context current.
bool is_being_captured(const Driver& driver, Stream stream) {
  // The default stream never is, and asking fails while another stream captures.
  if (stream == nullptr || stream == CU_STREAM_LEGACY) return false;
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  driver.StreamIsCapturing(as_stream(stream), &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

class CudaKernel final : public Kernel {
 public:
  CudaKernel(const Context& context, const Target& target, const KernelSource& source,
             std::shared_ptr<LoadedModules::Module> module, CUfunction function)
      : context_(context),
        target_(target),
        name_(source.name),
        block_(source.block),
        shared_bytes_(source.shared_bytes),
        module_(std::move(module)),
        function_(function) {}

  void launch(const Grid& grid, void** arguments, Stream stream,
              const LaunchChecks& /*checks*/) const override {
    if (grid[0] == 0 || grid[1] == 0 || grid[2] == 0) return;
    check_grid(name_, grid, target_);
    const ContextScope scope(context_);
    if (!module_->is_in_a_graph && is_being_captured(context_.driver, stream)) module_->is_in_a_graph = true;
    const CUresult result = context_.driver.LaunchKernel.unchecked(
        function_, static_cast<unsigned>(grid[0]), static_cast<unsigned>(grid[1]),
        static_cast<unsigned>(grid[2]), block_[0], block_[1], block_[2], shared_bytes_, as_stream(stream),
        arguments, nullptr);
    if (result != CUDA_SUCCESS) cuda::refuse(result, ("launching " + name_).c_str());
  }

 private:
  const Context& context_;
  const Target& target_;
  std::string name_;
  std::array<int, 3> block_;
  int shared_bytes_;
  std::shared_ptr<LoadedModules::Module> module_;
  CUfunction function_;
};

class CudaEvent final : public Event {
 public:
  CudaEvent(const Context& context, bool timed) : context_(context) {
    const ContextScope scope(context_);
    context_.driver.EventCreate(&event_, timed ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING);
  }
  ~CudaEvent() override { context_.destroy(context_.driver.EventDestroy, event_); }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;

  void record(Stream stream) override {
    const ContextScope scope(context_);
    context_.driver.EventRecord(event_, as_stream(stream));
  }
  void hold(Stream stream) override {
    const ContextScope scope(context_);
    context_.driver.StreamWaitEvent(as_stream(stream), event_, CU_EVENT_WAIT_DEFAULT);
  }
  void record_at_replay(Stream stream) override {
    const ContextScope scope(context_);
    context_.driver.EventRecordWithFlags(event_, as_stream(stream), CU_EVENT_RECORD_EXTERNAL);
  }
  void hold_at_replay(Stream stream) override {
    const ContextScope scope(context_);
    context_.driver.StreamWaitEvent(as_stream(stream), event_, CU_EVENT_WAIT_EXTERNAL);
  }
  bool reached() override {
    const ContextScope scope(context_);
    const BesideCapture beside(context_.driver);
    const CUresult result = context_.driver.EventQuery.unchecked(event_);
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY) cuda::refuse(result, "cuEventQuery");
    return result == CUDA_SUCCESS;
  }
  double seconds_since(Event& start) override {
    const ContextScope scope(context_);
    const BesideCapture beside(context_.driver);
    CUevent earlier = dynamic_cast<CudaEvent&>(start).event_;
    context_.driver.EventSynchronize(earlier);
    context_.driver.EventSynchronize(event_);
    float milliseconds = 0;
    context_.driver.EventElapsedTime(&milliseconds, earlier, event_);
    return milliseconds / 1e3;
  }

 private:
  const Context& context_;
  CUevent event_ = nullptr;
};

/// One for each GPU, for the life of the process: a CUDA graph may use its kernels and flags at any time.
class CudaDevice final : public DeviceImpl {
 public:
  explicit CudaDevice(int ordinal)
      : ordinal_(ordinal), context_(ordinal), target_(fit_to_driver(driver_, target_of(context_))) {
    if (attribute_of(context_, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) != 0) pool_.emplace(context_);
  }

  void release_unused_memory() const {
    if (pool_) pool_->trim();
  }
  void open_memory_to(const CudaDevice& other) const {
    if (pool_) pool_->open_to(other.context_.device);
  }

  DeviceKind kind() const override { return DeviceKind::Cuda; }
  int ordinal() const override { return ordinal_; }
  const Target& target() const override { return target_; }
  std::string description() const override {
    std::array<char, 256> name{};
    driver_.DeviceGetName(name.data(), static_cast<int>(name.size() - 1), context_.device);
    return fmt::format("cuda:{} ({}, {})", ordinal_, name.data(), target_.arch());
  }

  std::string gpu_identity() const override {
    CUuuid uuid{};
    driver_.DeviceGetUuid(&uuid, context_.device);
    return fmt::format("{:02x}", fmt::join(std::bit_cast<std::array<unsigned char, sizeof uuid>>(uuid), ""));
  }

  void* allocate(std::size_t bytes, Stream stream) override {
    if (bytes == 0) return nullptr;
    if (!pool_) fail("{} has no stream-ordered memory; give the executor an allocator", description());
    return pool_->allocate(bytes, as_stream(stream));
  }
  void free(void* memory, Stream stream) override {
    if (memory == nullptr) return;
    const ContextScope scope(context_);
    const BesideCapture beside(driver_);
    driver_.MemFreeAsync(as_address(memory), as_stream(stream));
  }
  void copy_from_host(void* target, const void* source, std::size_t bytes, Stream stream) override {
    if (bytes == 0) return;
    copy_with_host(stream, "copy from the host",
                   [&] { driver_.MemcpyHtoDAsync(as_address(target), source, bytes, as_stream(stream)); });
  }
  void copy_to_host(void* target, const void* source, std::size_t bytes, Stream stream) override {
    if (bytes == 0) return;
    copy_with_host(stream, "copy to the host",
                   [&] { driver_.MemcpyDtoHAsync(target, as_address(source), bytes, as_stream(stream)); });
  }
  void copy(void* target, const void* source, std::size_t bytes, Stream stream) override {
    if (bytes == 0) return;
    const ContextScope scope(context_);
    driver_.MemcpyDtoDAsync(as_address(target), as_address(source), bytes, as_stream(stream));
  }
  void clear(void* memory, std::size_t bytes, Stream stream) override {
    if (bytes == 0) return;
    const ContextScope scope(context_);
    driver_.MemsetD8Async(as_address(memory), static_cast<unsigned char>(0), bytes, as_stream(stream));
  }
  void discard(void* /*memory*/, std::size_t /*bytes*/, Stream /*stream*/) override {}
  void evict_cache(int passes, Stream stream) override {
    if (!pool_) return;  // there is nowhere to take the scratch memory from
    cuda::sweep_cache(*this, attribute_of(context_, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE), passes, stream);
  }

  std::unique_ptr<PeerArena> create_peer_arena(std::size_t staging_bytes) override {
    return peer_arenas_.create(staging_bytes);
  }
  // Flags are never freed, which would wait for the whole GPU. With unified addressing, kernels use the
  // host's pointer.
  ErrorFlag create_error_flag() override {
    constexpr size_t kFlagsPerPage = 1024;
    const std::scoped_lock lock(mutex_);
    if (spare_flags_.empty()) {
      const ContextScope scope(context_);
      const BesideCapture beside(driver_);
      void* page = nullptr;
      driver_.MemHostAlloc(&page, kFlagsPerPage * sizeof(std::int32_t),
                           CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
      spare_flags_ = {static_cast<std::int32_t*>(page), kFlagsPerPage};
    }
    std::int32_t& flag = spare_flags_[0] = 0;
    spare_flags_ = spare_flags_.subspan(1);
    return ErrorFlag({&flag, [](std::int32_t* /*flag*/) {}});
  }

  std::shared_ptr<void> create_stream(StreamPriority priority) override {
    const ContextScope scope(context_);
    int lowest = 0, highest = 0;
    if (priority == StreamPriority::Highest) driver_.CtxGetStreamPriorityRange(&lowest, &highest);
    CUstream stream = nullptr;
    driver_.StreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, highest);
    return {stream, [this](CUstream doomed) { context_.destroy(driver_.StreamDestroy, doomed); }};
  }
  std::unique_ptr<Event> create_event(bool timed) override {
    return std::make_unique<CudaEvent>(context_, timed);
  }
  void synchronize(Stream stream) override {
    const ContextScope scope(context_);
    refuse_under_capture(stream, "synchronize");
    const BesideCapture beside(driver_);
    driver_.StreamSynchronize(as_stream(stream));
  }
  bool is_capturing(Stream stream) override {
    if (stream == nullptr) return false;
    const ContextScope scope(context_);
    return is_being_captured(driver_, stream);
  }
  std::optional<std::uint64_t> capture_of(Stream stream) override {
    if (!is_capturing(stream)) return std::nullopt;
    const ContextScope scope(context_);
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cuuint64_t capture = 0;
    driver_.StreamGetCaptureInfo(as_stream(stream), &status, &capture);
    return capture;
  }

  std::vector<std::shared_ptr<const Kernel>> compile(std::span<const KernelSource> sources) override {
    return compile_in_parallel(sources, [&](const KernelSource& source) {
      check_block(source, target_);
      const auto module = modules_.get(source.text);
      return std::make_shared<CudaKernel>(context_, target_, source, module,
                                          function_in(module->handle, source));
    });
  }
  void unload_idle_kernels(Stream stream) override {
    if (!is_capturing(stream)) modules_.unload_idle();
  }

  void gemm(const Gemm& gemm, Stream stream) override {
    check_supported(gemm, target_);
    const ContextScope scope(context_);
    const BesideCapture beside(driver_);  // the first call makes a handle, and any may load kernels
    cublaslt_.multiply(gemm, stream);
  }
  void with_context(const std::function<void()>& work) override {
    const ContextScope scope(context_);
    work();
  }
  std::size_t gemm_workspace_bytes() const override {
    return std::size_t{target_.compute_capability >= 90 ? 32U : 4U} << 20;  // as cuBLAS's manual advises
  }

  std::string why_no_fused_attention() override {
    const ContextScope scope(context_);
    const BesideCapture beside(driver_);
    return cudnn_.why_missing();
  }
  std::size_t attention_workspace_bytes(const FusedAttention& attention) override {
    check_supported(attention);
    const ContextScope scope(context_);
    const BesideCapture beside(driver_);
    return cudnn_.workspace_bytes(attention);
  }
  void attention(const FusedAttention& attention, Stream stream) override {
    check_supported(attention);
    const ContextScope scope(context_);
    const BesideCapture beside(driver_);  // it may load kernels
    cudnn_.run(attention, stream);
  }

 private:
  /// Behind unfinished work, a copy of pageable memory would wait inside the driver, where it can hold up
  /// other threads' calls. One of those may launch the kernel that this work waits for, or abort it.
  template <typename Copy>
  void copy_with_host(Stream stream, std::string_view action, const Copy& copy) {
    const ContextScope scope(context_);
    refuse_under_capture(stream, action);
    const BesideCapture beside(driver_);
    driver_.StreamSynchronize(as_stream(stream));
    copy();
    driver_.StreamSynchronize(as_stream(stream));
  }

  /// Before the driver would, so that the capture survives.
  void refuse_under_capture(Stream stream, std::string_view action) {
    if (is_capturing(stream)) fail("cannot {} on a stream that is being captured in a CUDA graph", action);
  }

  CUfunction function_in(CUmodule module, const KernelSource& source) {
    const ContextScope scope(context_);
    const BesideCapture beside(driver_);
    CUfunction function = nullptr;
    driver_.ModuleGetFunction(&function, module, source.symbol().c_str());
    if (source.shared_bytes > 48 * 1024) {
      driver_.FuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                               target_.max_shared_bytes);
    }
    return function;
  }

  const Driver& driver_ = Driver::get();
  int ordinal_;
  Context context_;
  Target target_;
  std::optional<cuda::MemoryPool> pool_;
  LoadedModules modules_{context_, target_};
  cuda::CublasLt cublaslt_{*this};
  cuda::Cudnn cudnn_{target_.compute_capability};
  cuda::PeerArenas peer_arenas_{*this, context_};
  std::mutex mutex_;
  std::span<std::int32_t> spare_flags_;
};

int count_gpus() {
  int count = 0;
  Driver::get().Init(0);
  Driver::get().DeviceGetCount(&count);
  return count;
}

int current_gpu() {
  CUdevice device = 0;  // a CUdevice is the ordinal
  return Driver::get().CtxGetDevice.unchecked(&device) == CUDA_SUCCESS ? device : 0;
}

}  // namespace

int cuda_device_count() {
  static const int count = [] {
    try {
      return count_gpus();
    } catch (const Error&) {
      return 0;  // asking for a GPU gives the reason
    }
  }();
  return count;
}

std::shared_ptr<DeviceImpl> open_cuda_device(int ordinal) {
  const int count = count_gpus();
  if (ordinal < 0) ordinal = current_gpu();
  if (ordinal >= count) fail("there is no cuda:{}: this process sees {} GPUs", ordinal, count);

  struct Opened {
    CudaDevice device;
    std::weak_ptr<DeviceImpl> users;
    explicit Opened(int ordinal) : device(ordinal) {}
  };
  static std::mutex mutex;
  static auto& opened = *new std::map<int, Opened>;
  const std::scoped_lock lock(mutex);
  Opened& gpu = opened.try_emplace(ordinal, ordinal).first->second;
  std::shared_ptr<DeviceImpl> device = gpu.users.lock();
  if (!device) {
    gpu.users = device =
        std::shared_ptr<CudaDevice>(&gpu.device, [](CudaDevice* idle) { idle->release_unused_memory(); });
  }
  return device;
}

void share_memory_in_process(DeviceImpl& gpu) {
  static std::mutex mutex;
  static auto& sharing = *new std::set<const CudaDevice*>;
  const auto& newcomer = dynamic_cast<const CudaDevice&>(gpu);
  const std::scoped_lock lock(mutex);
  if (sharing.contains(&newcomer)) return;
  for (const CudaDevice* other : sharing) {
    newcomer.open_memory_to(*other);
    other->open_memory_to(newcomer);
  }
  sharing.insert(&newcomer);
}

}  // namespace meshfuse
