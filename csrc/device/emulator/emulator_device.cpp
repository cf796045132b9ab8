#include "device/emulator/emulator_device.h"

#include <chrono>
#include <cstring>
#include <new>
#include <unordered_map>

#include "device/compile_in_parallel.h"
#include "device/emulator/emulated_arena.h"
#include "device/emulator/host_attention.h"
#include "device/emulator/host_compiler.h"
#include "device/emulator/host_gemm.h"
#include "device/emulator/launch.h"
#include "device/emulator/pages.h"
#include "device/emulator/stream_queues.h"
#include "device/launch_limits.h"
#include "meshfuse/emulator_time.h"
#include "support/check.h"
#include "support/fork.h"

namespace meshfuse {
namespace {

using emulator::run_on_stream;
using emulator::StreamQueues;
using emulator::WorkKind;

thread_local std::chrono::duration<double> time_emulating{};
thread_local bool skips_emulation = false;

template <typename Action>
void count_as_emulation(const Action& action) {
  if (skips_emulation) return;
  const auto start = std::chrono::steady_clock::now();
  action();
  time_emulating += std::chrono::steady_clock::now() - start;
}

/// For work that a GPU would do, whose time is therefore not the host's.
template <typename Work>
void emulate(Stream stream, const Work& work, WorkKind kind = WorkKind::Local) {
  if (StreamQueues::current() == nullptr)
    return count_as_emulation([&] { run_on_stream(stream, std::cref(work), kind); });
  run_on_stream(stream, [work](Footprint* footprint) { count_as_emulation([&] { work(footprint); }); }, kind);
}

class EmulatedKernel final : public Kernel {
 public:
  EmulatedKernel(const KernelSource& source, const Target& target) : source_(source), target_(target) {
    check_block(source, target);
    module_ = emulator::load_module(source);
    source_.text = std::string();
    if (const int threads = source.block[0] * source.block[1] * source.block[2];
        threads > module_->max_threads) {
      fail("kernel {}: a block of {} threads is over its launch bound of {}", source.name, threads,
           module_->max_threads);
    }
    if (const auto blocks = static_cast<int>(module_->cluster.x * module_->cluster.y * module_->cluster.z);
        blocks < 1 || blocks > target.max_cluster_blocks) {
      fail("kernel {}: a cluster of {} blocks is outside the limits of 1 to {} on {}", source.name, blocks,
           target.max_cluster_blocks, target.arch());
    }
    if (module_->parameter_bytes > target.max_parameter_bytes) {
      fail("kernel {}: {} bytes of parameters are over the limit of {}", source.name,
           module_->parameter_bytes, target.max_parameter_bytes);
    }
  }

  void launch(const Grid& grid, void** arguments, Stream stream, const LaunchChecks& checks) const override {
    check_grid(source_.name, grid, target_);
    const auto run = [this, grid, arguments, checks](Footprint* footprint) {
      emulator::run_grid(*module_, source_, target_, grid, arguments,
                         {checks.bounds, checks.counts, footprint != nullptr ? footprint : checks.footprint});
    };
    emulate(stream, run, module_->peers_parameter >= 0 ? WorkKind::WithOtherRanks : WorkKind::Local);
  }

 private:
  KernelSource source_;
  Target target_;
  std::shared_ptr<const emulator::Module> module_;
};

class HostEvent final : public Event {
 public:
  explicit HostEvent(bool timed) : timed_(timed) {}

  void record(Stream stream) override {
    if (timed_) run_on_stream(stream, [this](Footprint*) { time_ = std::chrono::steady_clock::now(); });
    if (StreamQueues* queues = StreamQueues::current()) queues->record(*this, stream);
  }
  void hold(Stream stream) override {
    if (StreamQueues* queues = StreamQueues::current()) queues->hold(*this, stream);
  }
  bool reached() override {
    return StreamQueues::current() == nullptr || StreamQueues::current()->reached(*this);
  }
  double seconds_since(Event& start) override {
    if (StreamQueues* queues = StreamQueues::current()) {
      queues->synchronize(start);
      queues->synchronize(*this);
    }
    return std::chrono::duration<double>(time_ - dynamic_cast<HostEvent&>(start).time_).count();
  }

 private:
  bool timed_;
  std::chrono::steady_clock::time_point time_;
};

/// Small blocks come from the heap, where sanitizers see them; large ones are poisoned lazily.
std::shared_ptr<void> poisoned_block(std::size_t bytes) {
  if (bytes >= std::size_t{16} << 20) return emulator::poisoned_pages(bytes);
  static constexpr std::align_val_t kAlignment{256};
  return {std::memset(operator new(bytes, kAlignment), emulator::kPoison, bytes),
          [](void* memory) { operator delete(memory, kAlignment); }};
}

class EmulatorDevice final : public DeviceImpl {
 public:
  explicit EmulatorDevice(const Target& target) : target_(target) {}

  DeviceKind kind() const override { return DeviceKind::Emulator; }
  int ordinal() const override { return 0; }
  const Target& target() const override { return target_; }
  std::string description() const override { return fmt::format("emulator ({})", target_.arch()); }

  void* allocate(std::size_t bytes, Stream /*stream*/) override {
    if (bytes == 0) return nullptr;
    const std::shared_ptr<void> block = poisoned_block(bytes);
    const std::scoped_lock lock(mutex_);
    blocks_.emplace(block.get(), block);
    return block.get();
  }
  void free(void* memory, Stream /*stream*/) override {
    const std::scoped_lock lock(mutex_);
    if (memory != nullptr && blocks_.erase(memory) == 0) {
      fail("cannot free {}: this device did not allocate it, or has freed it already", memory);
    }
  }
  void copy_from_host(void* target, const void* source, std::size_t bytes, Stream stream) override {
    copy(target, source, bytes, stream);
    synchronize(stream);
  }
  void copy_to_host(void* target, const void* source, std::size_t bytes, Stream stream) override {
    copy(target, source, bytes, stream);
    synchronize(stream);
  }
  void copy(void* target, const void* source, std::size_t bytes, Stream stream) override {
    if (bytes == 0) return;
    emulate(stream, [=](Footprint* footprint) {
      std::memmove(target, source, bytes);
      if (footprint == nullptr) return;
      footprint->read(source, bytes);
      footprint->write(target, bytes);
    });
  }
  void clear(void* memory, std::size_t bytes, Stream stream) override { fill(memory, 0, bytes, stream); }
  void discard(void* memory, std::size_t bytes, Stream stream) override {
    fill(memory, emulator::kPoison, bytes, stream);
  }
  void evict_cache(int /*passes*/, Stream /*stream*/) override {}
  std::unique_ptr<PeerArena> create_peer_arena(std::size_t staging_bytes) override {
    return emulator::create_emulated_arena(staging_bytes);
  }
  ErrorFlag create_error_flag() override { return ErrorFlag(std::make_shared<std::int32_t>(0)); }

  std::shared_ptr<void> create_stream(StreamPriority /*priority*/) override {
    return std::make_shared<char>();
  }
  std::unique_ptr<Event> create_event(bool timed) override { return std::make_unique<HostEvent>(timed); }
  void synchronize(Stream stream) override {
    if (StreamQueues* queues = StreamQueues::current()) queues->synchronize(stream);
  }
  bool is_capturing(Stream /*stream*/) override { return false; }

  std::vector<std::shared_ptr<const Kernel>> compile(std::span<const KernelSource> sources) override {
    return compile_in_parallel(sources, [&](const KernelSource& source) {
      return std::make_shared<EmulatedKernel>(source, target_);
    });
  }

  void gemm(const Gemm& gemm, Stream stream) override {
    check_supported(gemm, target_);
    emulate(stream, [gemm](Footprint* footprint) {
      emulator::host_gemm(gemm);
      if (footprint != nullptr) emulator::add_to_footprint(gemm, *footprint);
    });
  }
  std::size_t gemm_workspace_bytes() const override { return 0; }

  std::string why_no_fused_attention() override { return {}; }
  std::size_t attention_workspace_bytes(const FusedAttention& /*attention*/) override { return 0; }
  void attention(const FusedAttention& attention, Stream stream) override {
    check_supported(attention);
    emulate(stream, [attention](Footprint* footprint) {
      emulator::host_attention(attention);
      if (footprint != nullptr) emulator::add_to_footprint(attention, *footprint);
    });
  }

 private:
  static void fill(void* memory, int byte, std::size_t bytes, Stream stream) {
    if (bytes == 0) return;
    emulate(stream, [=](Footprint* footprint) {
      std::memset(memory, byte, bytes);
      if (footprint != nullptr) footprint->write(memory, bytes);
    });
  }

  Target target_;
  ForkSafeMutex mutex_;
  std::unordered_map<void*, std::shared_ptr<void>> blocks_;
};

}  // namespace

double emulator_seconds() { return time_emulating.count(); }

void skip_emulation(bool on) { skips_emulation = on; }

std::shared_ptr<DeviceImpl> open_emulator(const Target& target) {
  return std::make_shared<EmulatorDevice>(target);
}

}  // namespace meshfuse
