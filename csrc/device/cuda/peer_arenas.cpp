#include "device/cuda/peer_arenas.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <random>

#include "device/cuda/peer_table.h"
#include "support/check.h"
#include "support/fork.h"
#include "support/peer_layout.h"

namespace meshfuse::cuda {
namespace {

/// What lies in front of the bytes that support/peer_layout.h describes. Peers write all but the table.
struct alignas(256) ArenaHead {
  PeerTable table;
  alignas(256) std::array<std::uint32_t, peer::kMaxMembers> marks;
  alignas(128) std::uint32_t stop;
};
static_assert(sizeof(ArenaHead) - offsetof(ArenaHead, stop) == kStopBeforeArena);
static_assert(std::extent_v<decltype(PeerTable::arenas)> == peer::kMaxMembers);

struct ArenaHandle {
  std::array<std::uint64_t, 2> process;
  std::byte* memory;
  int gpu;
  std::uint32_t uses;
  CUresult export_result;  ///< a failure matters only to members in other processes
  CUipcMemHandle exported;
};

/// Containers on one host may have equal process ids, and a forked child has its parent's random number.
std::array<std::uint64_t, 2> this_process() {
  const ForkDelay delay;
  static const std::uint64_t drawn = [] {
    std::random_device random;
    return std::uniform_int_distribution<std::uint64_t>()(random);
  }();
  return {drawn, static_cast<std::uint64_t>(getpid())};
}

std::byte* head_of(std::byte* arena) { return arena - sizeof(ArenaHead); }
std::byte* arena_in(CUdeviceptr allocation) {
  return reinterpret_cast<std::byte*>(allocation + sizeof(ArenaHead));  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

class PeerArenas::Arena final : public PeerArena {
 public:
  Arena(PeerArenas& owner, std::size_t arena_bytes)
      : owner_(owner), stream_(owner.stream()), block_(owner.take_block(arena_bytes)) {
    // These copies have ended when they return, so no peer's signal can come before them.
    const std::vector<std::byte> zeros(peer::kFirstSlab);
    device_.copy_from_host(block_.memory, zeros.data(), zeros.size(), stream_);
    write_head(block_.memory, 0, ArenaHead{});
    failure_word().store(0);
  }

  std::string handle() const override {
    ArenaHandle own{this_process(), block_.memory, device_.ordinal(), block_.uses};
    const ContextScope scope(context_);
    const BesideCapture beside(driver_);
    own.export_result = driver_.IpcGetMemHandle.unchecked(&own.exported, as_address(head_of(block_.memory)));
    return {reinterpret_cast<const char*>(&own), sizeof own};
  }

  void connect(std::span<const Member> members, int position, std::chrono::nanoseconds deadline) override {
    MESHFUSE_ASSERT(mappings_.empty() && std::ssize(members) <= peer::kMaxMembers);
    position_ = position;
    PeerTable table{.own = reinterpret_cast<unsigned char*>(block_.memory),
                    .failure = reinterpret_cast<unsigned*>(block_.failure.address()),
                    .deadline_nanoseconds = deadline.count(),
                    .position = position,
                    .members = static_cast<int>(members.size())};
    for (size_t i = 0; i < members.size(); ++i)
      table.arenas[i] = reinterpret_cast<unsigned char*>(mappings_.emplace_back(map(members[i])).memory);
    write_head(block_.memory, offsetof(ArenaHead, table), table);
    block_.members = table.members;
  }

  std::uint64_t kernel_argument() const override {
    return as_address(head_of(block_.memory) + offsetof(ArenaHead, table));
  }
  std::byte* memory_of(int member) const override { return mappings_.at(member).memory; }

  std::optional<MissedDeadline> failure() const override {
    const std::int32_t word = failure_word().load(std::memory_order_relaxed);
    if (word == 0) return std::nullopt;
    return MissedDeadline{static_cast<int>(word & kMemberInCause), word >> kCauseBits,
                          (word & kMemberGaveUp) != 0};
  }

  // The failure word ends this rank's waits even if the copies cannot get through. If it is set already, so
  // are the stop words.
  void abandon() noexcept override {
    const std::uint32_t cause = kMemberGaveUp | position_;
    if (std::int32_t none = 0;
        !failure_word().compare_exchange_strong(none, static_cast<std::int32_t>(cause)))
      return;
    for (const Mapping& member : mappings_) tell(member, offsetof(ArenaHead, stop), cause);
  }

  // An arena that could not connect needs no marks: no kernel runs until every member has connected.
  void disconnect() noexcept override {
    for (const Mapping& member : std::exchange(mappings_, {})) {
      tell(member, offsetof(ArenaHead, marks) + position_ * sizeof member.uses, member.uses);
      if (!member.is_imported) continue;
      const BesideCapture beside(driver_);
      context_.destroy(driver_.IpcCloseMemHandle, as_address(head_of(member.memory)));
    }
    owner_.put_back(block_);
  }

 private:
  struct Mapping {
    std::byte* memory;
    std::uint32_t uses;
    bool is_imported;
  };

  std::atomic_ref<std::int32_t> failure_word() const { return std::atomic_ref(*block_.failure.address()); }

  template <typename Value>
  void write_head(std::byte* arena, std::size_t place, const Value& value) const {
    device_.copy_from_host(head_of(arena) + place, &value, sizeof value, stream_);
  }
  void tell(const Mapping& member, std::size_t place, std::uint32_t word) const noexcept {
    try {
      write_head(member.memory, place, word);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the GPU is lost; peers have deadlines
    }
  }

  Mapping map(const Member& member) const {
    ArenaHandle theirs{};
    MESHFUSE_ASSERT(member.handle.size() == sizeof theirs);
    std::memcpy(&theirs, member.handle.data(), sizeof theirs);
    const ContextScope scope(context_);
    const BesideCapture beside(driver_);
    if (theirs.process == this_process()) {
      if (theirs.gpu != device_.ordinal()) enable_access_to(theirs.gpu);
      return {theirs.memory, theirs.uses, false};
    }
    if (theirs.export_result != CUDA_SUCCESS)
      refuse(theirs.export_result, fmt::format("cuIpcGetMemHandle on rank {}", member.rank).c_str());
    CUdeviceptr address = 0;
    const CUresult result =
        driver_.IpcOpenMemHandle.unchecked(&address, theirs.exported, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    if (result != CUDA_SUCCESS)
      refuse(result, fmt::format("cuIpcOpenMemHandle for the arena of rank {}", member.rank).c_str());
    return {arena_in(address), theirs.uses, true};
  }

  // It stays enabled, since the caller's framework may rely on that too.
  void enable_access_to(int gpu) const {
    const Context theirs(gpu);
    int is_possible = 0;
    driver_.DeviceCanAccessPeer(&is_possible, context_.device, theirs.device);
    if (is_possible == 0) fail("cuda:{} cannot reach the memory of cuda:{}", device_.ordinal(), gpu);
    const CUresult result = driver_.CtxEnablePeerAccess.unchecked(theirs.handle, 0);
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
      refuse(result, "cuCtxEnablePeerAccess");
  }

  PeerArenas& owner_;
  DeviceImpl& device_ = owner_.device_;
  const Context& context_ = owner_.context_;
  const Driver& driver_ = context_.driver;
  Stream stream_;
  Block block_;
  int position_ = 0;
  std::vector<Mapping> mappings_;  ///< by position
};

std::unique_ptr<PeerArena> PeerArenas::create(std::size_t staging_bytes) {
  return std::make_unique<Arena>(*this, peer::kArenaBytes + staging_bytes);
}

Stream PeerArenas::stream() {
  const std::scoped_lock lock(mutex_);
  if (!stream_) stream_ = device_.create_stream(StreamPriority::Highest);
  return stream_.get();
}

// Not from the pool, whose memory has no IPC handles.
PeerArenas::Block PeerArenas::take_block(std::size_t arena_bytes) {
  const auto is_free = [&](const Block& block) {
    if (block.arena_bytes != arena_bytes) return false;
    decltype(ArenaHead::marks) marks{};
    device_.copy_to_host(marks.data(), head_of(block.memory) + offsetof(ArenaHead, marks), sizeof marks,
                         stream_.get());
    return std::ranges::count(std::span(marks).first(block.members), block.uses) == block.members;
  };
  const std::scoped_lock lock(mutex_);
  if (const auto found = std::ranges::find_if(spare_, is_free); found != spare_.end()) {
    Block block{found->memory, arena_bytes, found->failure, found->uses + 1};
    spare_.erase(found);
    return block;
  }
  const ContextScope scope(context_);
  const BesideCapture beside(context_.driver);
  const std::size_t bytes = arena_bytes + sizeof(ArenaHead);
  CUdeviceptr address = 0;
  if (const CUresult result = context_.driver.MemAlloc.unchecked(&address, bytes); result != CUDA_SUCCESS)
    refuse(result, fmt::format("allocating {} bytes on cuda:{}", bytes, device_.ordinal()).c_str());
  return {arena_in(address), arena_bytes, device_.create_error_flag(), 1};
}

void PeerArenas::put_back(Block block) {
  const std::scoped_lock lock(mutex_);
  spare_.push_back(std::move(block));
}

}  // namespace meshfuse::cuda
