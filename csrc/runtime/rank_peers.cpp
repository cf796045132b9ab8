#include "runtime/rank_peers.h"

#include <algorithm>

#include "runtime/peer_setup.h"
#include "runtime/warm_products.h"
#include "support/check.h"

namespace meshfuse {
namespace {

using compile::PeerUse;

PeerNeed need_of(const ir::Graph& graph, const layout::PeerGroup& group) {
  PeerNeed need{group.partition()};
  std::ranges::sort(need.partition);  // the order of the groups means nothing
  if (std::ranges::count(graph.staged_groups, group) > 0) need.staging_bytes = peer::kStagingBytes;
  return need;
}

}  // namespace

std::vector<PeerNeed> RankPeers::needs_at(const compile::Signature& signature) const {
  if (!program_.options().peer_memory) return {};
  const auto distribution = program_.distribution(signature.values);
  std::vector<PeerNeed> needs;
  for (const layout::PeerGroup& group : distribution->graph.peer_groups)
    needs.push_back(need_of(distribution->graph, group));
  MESHFUSE_ASSERT(needs.empty() || communicator_ != nullptr);
  return needs;
}

std::optional<PeerUse> RankPeers::known_use(const compile::Signature& signature) const {
  for (const PeerNeed& need : needs_at(signature)) {
    const std::optional<PeerVerdict> verdict = communicator_->peer_memory().find(need);
    if (!verdict) return std::nullopt;
    if (verdict->refusal) return PeerUse::GivenUp;
  }
  return PeerUse::AsAsked;
}

PeerUse RankPeers::settle_use(const compile::Signature& signature, Stream stream) {
  for (const PeerNeed& need : needs_at(signature)) {
    std::optional<PeerVerdict> verdict = communicator_->peer_memory().find(need);
    if (!verdict && communicator_->device().impl().is_capturing(stream)) {
      fail(
          "peer memory cannot be set up on a stream that is being captured in a CUDA graph; bind or run the "
          "call once before the capture");
    }
    if (!verdict) verdict = set_up_peer_memory(*communicator_, need);
    if (!verdict->refusal) continue;
    const std::scoped_lock lock(mutex_);
    if (!fallback_) fallback_ = verdict->refusal;
    return PeerUse::GivenUp;
  }
  return PeerUse::AsAsked;
}

std::optional<std::string> RankPeers::fallback() const {
  const std::scoped_lock lock(mutex_);
  return fallback_;
}

void RankPeers::attach(LoadedPlan& loaded) const {
  compile::CallPlan& call = loaded.call;
  const ir::Graph& graph = call.plan().graph;
  for (const layout::PeerGroup& group : graph.peer_groups)
    loaded.arenas.push_back(communicator_->peer_memory().find(need_of(graph, group)).value().arena);
  for (const auto& [position, kernel] : call.plan().kernels()) {
    if (!kernel->peers) continue;
    const PeerArena* arena = loaded.steps[position].arena = &loaded.arena_of(*kernel->peers);
    for (int index = call.launch(position).first_argument; const auto& parameter : kernel->parameters) {
      if (parameter.kind == lower::KernelParameter::Kind::Peers)
        call.kernel_arguments[index] = arena->kernel_argument();
      ++index;
    }
  }
  if (loaded.uses_peers() && communicator_->seating().threads_share_a_gpu)
    warm_products(communicator_->device(), call, communicator_->peer_memory().order().own_stream());
}

void RankPeers::name_steps(const LoadedPlan& loaded) const {
  for (host::StepId id = 0; id < std::ssize(loaded.steps); ++id) {
    if (const PeerArena* arena = loaded.steps[id].arena)
      communicator_->peer_memory().name_step(*arena, id, loaded.call.reusable->step_origins[id].title);
  }
}

void RankPeers::run_call(Stream stream, const std::function<void(Stream)>& launch) const {
  CallOrder& order = communicator_->peer_memory().order();
  const bool orders_replays = program_.options().features.replay_order;
  order.begin(stream, orders_replays);
  try {
    const bool shares_gpu = communicator_->seating().threads_share_a_gpu;
    shares_gpu && !communicator_->device().impl().is_capturing(stream) ? launch_beside_threads(stream, launch)
                                                                       : launch(stream);
  } catch (const Error&) {
    // The emulator throws from the wait itself, where it knows who has given up, but not why.
    if (communicator_->peer_memory().has_a_rank_given_up()) communicator_->check();
    throw;
  }
  order.end(stream, orders_replays);
}

// Loading a kernel, or allocating, may wait for everything that runs in the GPU's context, and may keep other
// threads out of the driver meanwhile. If what runs is a kernel that waits for a launch of one of those
// threads, nothing moves. So all finish such work before any launches, and all launch before any goes on.
// Which calls load differs among the ranks, so they meet at every one.
//
// They may also have been given one stream, such as the default one, where their kernels could never run at
// once. So each launches on its own, and none makes the caller's wait before all have forked from it.
void RankPeers::launch_beside_threads(Stream callers, const std::function<void(Stream)>& launch) const {
  constexpr std::string_view kMeeting = "a call that uses peer memory";
  CallOrder& order = communicator_->peer_memory().order();
  order.fork_from(callers);
  communicator_->all_gather_host("", kMeeting);
  try {
    launch(order.own_stream());
    communicator_->all_gather_host("", kMeeting);
  } catch (...) {
    order.join_into(callers);  // the caller frees the workspace next
    throw;
  }
  order.join_into(callers);
}

}  // namespace meshfuse
