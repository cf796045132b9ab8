// The caller's allocator knows only the caller's stream. A block that the communication stream touches must
// therefore come before an event that this stream waits for, and go after the caller's has waited in turn:
//
//   step  work          stream  after  before it    after it
//   0     h = x @ w1    0              acquire h    release x, w1; acquire s
//   1     s = sum h     1       0
//   2     g = u @ w2    0              acquire g    release u, w2
//   3     y = s + g     0       1      release h;   release s, g
//                                      acquire y
#include "runtime/block_schedule.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "ir/external_function.h"
#include "runtime/external_step.h"

namespace meshfuse {
namespace {

struct Life {
  Moment first = Moment::end(), last = Moment::start();

  void include(const Life& other) { *this = {std::min(first, other.first), std::max(last, other.last)}; }
};

/// By step: how long the memory that it touches must be held.
std::vector<Life> lives_of_steps(const LoadedPlan& plan) {
  const std::vector<host::Step>& steps = plan.call.plan().steps;
  std::vector<Life> lives(steps.size());
  Moment followed = Moment::start();  // the latest that the communication stream has waited for
  std::vector<host::StepId> running;  // on that stream, and not waited for
  for (host::StepId id = 0; id < std::ssize(steps); ++id) {
    if (plan.uses_two_streams && steps[id].stream != host::kCallersStream) {
      for (const host::StepId awaited : steps[id].after)
        followed = std::max(followed, Moment::after(awaited));
      lives[id] = {followed, Moment::end()};
      running.push_back(id);
      continue;
    }
    lives[id] = {Moment::before(id), Moment::after(id)};
    for (const host::StepId awaited : steps[id].after) {
      const auto ended = std::ranges::upper_bound(running, awaited);
      std::for_each(running.begin(), ended,
                    [&](host::StepId step) { lives[step].last = Moment::before(id); });
      running.erase(running.begin(), ended);
    }
  }
  return lives;
}

class BlockScheduler {
 public:
  BlockScheduler(const compile::Program& program, const LoadedPlan& plan)
      : program_(program), plan_(plan), call_(plan.call), host_(plan.call.plan()) {
    schedule_.places.resize(call_.buffers.size());
    schedule_.delegated_as.assign(host_.steps.size(), BlockSchedule::kNone);
    place_arguments();
  }

  BlockSchedule step_by_step(const DeviceImpl& device, const OnDemandCall::Delegates& delegates) && {
    place_temporaries();
    place_scratch();
    find_lives();
    find_dying_blocks();
    for (host::StepId id = 0; delegates && id < std::ssize(host_.steps); ++id)
      delegate(id, device, delegates);
    list_changes();
    reuse_dead_temporaries();
    return std::move(schedule_);
  }

  BlockSchedule around_call() && {
    const int workspace = add_temporary(DType::U8, call_.workspace_bytes);
    for (size_t id = 0; id < call_.buffers.size(); ++id) {
      if (call_.buffers[id].argument < 0)
        schedule_.places[id] = {workspace, call_.buffers[id].workspace_offset};
    }
    place_scratch();
    lives_.assign(schedule_.blocks.size(), {Moment::start(), Moment::end()});
    list_changes();
    return std::move(schedule_);
  }

 private:
  int add_temporary(DType dtype, std::int64_t bytes) {
    schedule_.blocks.push_back({.dtype = dtype, .bytes = static_cast<size_t>(bytes)});
    return static_cast<int>(schedule_.blocks.size()) - 1;
  }

  void place_arguments() {
    const auto inputs = static_cast<int>(program_.inputs().size());
    for (int i = 0; i < std::ssize(program_.arguments()); ++i) {
      schedule_.blocks.push_back({i < inputs ? Block::Role::Input : Block::Role::Output,
                                  i < inputs ? i : i - inputs, program_.arguments()[i].dtype,
                                  static_cast<size_t>(call_.argument_spans[i].size())});
    }
    for (size_t id = 0; id < call_.buffers.size(); ++id) {
      if (const int argument = call_.buffers[id].argument; argument >= 0)
        schedule_.places[id].block = program_.arguments()[argument].into.value_or(argument);
    }
  }

  /// The buffers of a bucket share a block, and lie in it as they would in the workspace.
  void place_temporaries() {
    for (dataflow::BufferId id = 0; id < std::ssize(call_.buffers); ++id) {
      const compile::CallPlan::Buffer& buffer = call_.buffers[id];
      if (buffer.argument >= 0 || host_.buffers()[id].last_use < 0) continue;
      const dataflow::BufferId first = buffer.first_of_bucket.value_or(id);
      int& block = schedule_.places[first].block;
      if (block == BlockSchedule::kNone)
        block = add_temporary(host_.graph[host_.buffers()[id].tensor].dtype, 0);
      const std::int64_t offset = buffer.workspace_offset - call_.buffers[first].workspace_offset;
      schedule_.places[id] = {block, offset};
      size_t& bytes = schedule_.blocks[block].bytes;
      bytes = std::max(bytes, static_cast<size_t>(offset + buffer.span.end));
    }
  }

  void place_scratch() {
    if (const std::int64_t bytes = plan_.workspace_bytes - call_.workspace_bytes; bytes > 0)
      schedule_.scratch = add_temporary(DType::U8, bytes);
  }

  const ir::External* external_op_of(host::StepId id) const {
    const auto* library = host_.steps[id].as<host::LibraryCall>();
    return library != nullptr ? host_.graph[library->tensor].as<ir::External>() : nullptr;
  }

  void find_lives() {
    lives_.resize(schedule_.blocks.size());
    const std::vector<Life> of_steps = lives_of_steps(plan_);
    for (host::StepId id = 0; id < std::ssize(host_.steps); ++id) {
      const host::Step& step = host_.steps[id];
      for (const host::Region& region : step.regions())
        lives_[schedule_.places[region.buffer].block].include(of_steps[id]);
      if (schedule_.scratch != BlockSchedule::kNone && step.as<host::LibraryCall>() != nullptr &&
          external_op_of(id) == nullptr)
        lives_[schedule_.scratch].include(of_steps[id]);
    }
  }

  /// The plan knows what a kernel allows. The sizes, and the lives of whole blocks, are known only here.
  void find_dying_blocks() {
    const auto fills_its_block = [&](dataflow::BufferId id) {
      const compile::CallPlan::Buffer& buffer = call_.buffers[id];
      return buffer.span.begin == 0 && buffer.span.end == buffer.tensor_bytes &&
             schedule_.blocks[schedule_.places[id].block].bytes == static_cast<size_t>(buffer.tensor_bytes);
    };
    for (dataflow::BufferId id = 0; id < std::ssize(call_.buffers); ++id) {
      const dataflow::PlanBuffer& buffer = host_.buffers()[id];
      if (!buffer.may_replace || !fills_its_block(id) || !fills_its_block(*buffer.may_replace)) continue;
      const int block = schedule_.places[id].block, dying = schedule_.places[*buffer.may_replace].block;
      if (schedule_.blocks[block].bytes == schedule_.blocks[dying].bytes &&
          lives_[block].first == Moment::before(buffer.first_use) &&
          lives_[dying].last == Moment::after(buffer.first_use))
        dying_for_[block] = dying;
    }
  }

  /// Of a step's read number `region`, or of a write, which follow the reads. Nothing unless its block has
  /// its dtype.
  std::optional<BlockView> view_of(host::StepId id, size_t region, const ExternalTensor& piece) const {
    const BlockSchedule::Place& place = schedule_.places[host_.steps[id].regions()[region].buffer];
    if (schedule_.blocks[place.block].dtype != piece.dtype) return std::nullopt;
    const std::int64_t offset = place.offset + call_.region_offsets[call_.slots[id].first_region + region];
    return BlockView{place.block, offset / size_of(piece.dtype), piece.shape, piece.strides};
  }

  bool is_new_block(const BlockView& result, host::StepId id) const {
    const Block& block = schedule_.blocks[result.block];
    const compile::MemoryView view{result.shape, result.strides, size_of(block.dtype)};
    return block.role != Block::Role::Input && lives_[result.block].first == Moment::before(id) &&
           result.offset == 0 && static_cast<size_t>(view.span().end) == block.bytes;
  }

  void delegate(host::StepId id, const DeviceImpl& device, const OnDemandCall::Delegates& delegates) {
    const ir::External* external = external_op_of(id);
    if (external == nullptr || !delegates(*external->function->definition)) return;
    const FunctionCall function = function_call_of(call_, id).value();
    if (has_no_work(function)) return;

    const ExternalCall pieces = lend_pieces(function, device, nullptr);
    DelegatedStep step{external->function->definition, call_.reusable->step_origins[id].title};
    size_t region = 0;
    for (size_t i = 0; i < pieces.operands.size(); ++i) {
      std::optional<BlockView>& view = step.operands.emplace_back();
      if (host_.graph[function.op.operands[i]].is_number) continue;
      view = view_of(id, region++, pieces.operands[i]);
      if (!view) return;
    }
    for (const ExternalTensor& result : pieces.results) {
      const std::optional<BlockView> view = view_of(id, region++, result);
      if (!view || !is_new_block(*view, id)) return;
      step.results.push_back(*view);
    }
    for (const BlockView& result : step.results) made_by_steps_.insert(result.block);
    schedule_.delegated_as[id] = static_cast<int>(schedule_.delegated_steps.size());
    schedule_.delegated_steps.push_back(std::move(step));
  }

  /// An input that no step touches goes at the start, and such an output comes at the end.
  void list_changes() {
    for (int id = 0; id < std::ssize(schedule_.blocks); ++id) {
      const Block& block = schedule_.blocks[id];
      bool comes = !made_by_steps_.contains(id), goes = true;
      if (block.role == Block::Role::Input) {
        comes = false;
        goes = !program_.inputs()[block.position].overwritten_by;
      } else if (block.role == Block::Role::Output) {
        comes = comes && call_.outputs[block.position] && !program_.outputs()[block.position].into;
        goes = false;
      }
      const int dying = dying_for_.contains(id) ? dying_for_.at(id) : BlockSchedule::kNone;
      if (comes) schedule_.changes.push_back({lives_[id].first, true, id, dying});
      if (goes) schedule_.changes.push_back({lives_[id].last, false, id});
    }
    std::ranges::sort(schedule_.changes);
  }

  /// A temporary takes over the block of a dead one of its size, if nothing has been allocated since that one
  /// died. So a chain of equal tensors allocates two blocks in all, and the peak is what it was.
  void reuse_dead_temporaries() {
    using Change = BlockSchedule::Change;
    const std::vector<Change> wanted = std::exchange(schedule_.changes, {});
    std::vector<int> stand_in(schedule_.blocks.size());
    std::iota(stand_in.begin(), stand_in.end(), 0);
    std::vector<Change> dead;
    std::set<int> offered;  // whose memory may live on in another block
    for (const auto& [block, dying] : dying_for_) offered.insert(dying);
    const auto release_dead = [&] {
      std::ranges::move(std::exchange(dead, {}), back_inserter(schedule_.changes));
    };
    const auto is_own_temporary = [&](int id) {
      return schedule_.blocks[id].role == Block::Role::Temporary && !made_by_steps_.contains(id);
    };
    const auto reuses = [&](int id) {
      const Block& block = schedule_.blocks[id];
      const auto found = std::ranges::find_if(dead, [&](const Change& death) {
        const Block& other = schedule_.blocks[death.block];
        return other.bytes == block.bytes && other.dtype == block.dtype;
      });
      if (!is_own_temporary(id) || dying_for_.contains(id) || found == dead.end()) return false;
      stand_in[id] = found->block;
      dead.erase(found);
      return true;
    };

    host::StepId next_step = 0;
    for (auto change = wanted.begin(); change != wanted.end();) {
      const Moment now = change->moment;
      for (; next_step < std::ssize(host_.steps) && Moment::after(next_step) <= now; ++next_step) {
        if (external_op_of(next_step) != nullptr) release_dead();  // its function may allocate
      }
      bool allocates = false;
      for (; change != wanted.end() && change->moment == now; ++change) {
        if (!change->acquires) {
          (is_own_temporary(change->block) && !offered.contains(change->block) ? dead : schedule_.changes)
              .push_back({now, false, stand_in[change->block]});
        } else if (!reuses(change->block)) {
          schedule_.changes.push_back(*change);
          allocates = true;
        }
      }
      if (allocates) release_dead();
    }
    release_dead();
    std::ranges::sort(schedule_.changes);
    replace_blocks(stand_in);
  }

  /// Drops each block that another stands in for, which must come before it in time.
  void replace_blocks(const std::vector<int>& stand_in) {
    std::vector<int> new_ids(stand_in.size());
    const std::vector<Block> old = std::exchange(schedule_.blocks, {});
    for (int id = 0; id < std::ssize(old); ++id) {
      if (stand_in[id] != id) continue;
      new_ids[id] = static_cast<int>(schedule_.blocks.size());
      schedule_.blocks.push_back(old[id]);
    }
    const auto renumber = [&](int& id) { id = id == BlockSchedule::kNone ? id : new_ids[stand_in[id]]; };
    renumber(schedule_.scratch);
    for (BlockSchedule::Place& place : schedule_.places) renumber(place.block);
    for (BlockSchedule::Change& change : schedule_.changes) {
      renumber(change.block);
      renumber(change.dying);
    }
    for (DelegatedStep& step : schedule_.delegated_steps) {
      for (BlockView& result : step.results) renumber(result.block);
      for (std::optional<BlockView>& operand : step.operands) {
        if (operand) renumber(operand->block);
      }
    }
  }

  const compile::Program& program_;
  const LoadedPlan& plan_;
  const compile::CallPlan& call_;
  const compile::Plan& host_;
  BlockSchedule schedule_;
  std::vector<Life> lives_;  ///< by block
  std::set<int> made_by_steps_;
  std::map<int, int> dying_for_;  ///< by block: the one whose memory it may take
};

}  // namespace

BlockSchedule schedule_blocks(const compile::Program& program, const LoadedPlan& plan,
                              const DeviceImpl& device, const OnDemandCall::Delegates& delegates) {
  return BlockScheduler(program, plan).step_by_step(device, delegates);
}

BlockSchedule schedule_blocks_around_call(const compile::Program& program, const LoadedPlan& plan) {
  return BlockScheduler(program, plan).around_call();
}

}  // namespace meshfuse
