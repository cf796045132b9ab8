// Kernels that share a launch all get the registers and the shared memory of the hungriest. So of the kernels
// in one wave, these share:
//
//   - a *family*: the pieces of one tensor, or the same ops on different tensors;
//   - large families that go over the same input, and are light on both;
//   - a small family with any other that it does not burden.
//
// Each such *party* then agrees on a block size, and takes as many launches as its table needs.
#include <algorithm>
#include <map>
#include <unordered_set>
#include <utility>

#include "codegen/batch_writer.h"
#include "host/kernel_generator.h"
#include "host/wave_finder.h"
#include "ir/op_info.h"
#include "support/integers.h"

namespace meshfuse::host {
namespace {

/// Moving this much takes about as long as a launch.
constexpr int64_t kSmallBytes = int64_t{8} << 20;
/// One block moves this much in that time.
constexpr int64_t kBytesOfOneBlock = int64_t{128} << 10;
/// Up to these, a kernel leaves an SM enough threads to keep its memory busy.
constexpr int64_t kLightRegisterWords = 96;
constexpr int kLightSharedBytes = 4096;
/// In blocks of up to this many, a thread can have all the registers that it can name.
constexpr int kCommonThreads = 256;
/// One batch compiles on one core.
constexpr int kMostBodies = 24;

/// A kernel on its way into a batch.
struct Candidate {
  StepId step = 0;
  const codegen::GeneratedKernel* kernel = nullptr;  ///< the step's own, or one for the batch's block size
  int64_t bytes = 0;
};

struct Party {
  std::vector<Candidate> members;
  int64_t bytes = 0, register_words = 0;
  int shared_bytes = 0;
  bool is_closed = false;
  std::optional<dataflow::BufferId> main_input;  ///< its largest read

  bool is_small() const { return bytes <= kSmallBytes; }
  bool burdens(const Party& other) const {
    return register_words > std::max(other.register_words, kLightRegisterWords) ||
           shared_bytes > std::max(other.shared_bytes, kLightSharedBytes);
  }
  bool may_join(const Party& other) const {
    if (is_closed || other.is_closed) return false;
    if (is_small()) return other.is_small() || !burdens(other);
    return main_input && main_input == other.main_input && !burdens(other) && !other.burdens(*this);
  }
  void add(const Candidate& member) {
    members.push_back(member);
    bytes += member.bytes;
    register_words = std::max(register_words, member.kernel->body->register_words);
    shared_bytes = std::max(shared_bytes, member.kernel->shared_bytes);
  }
};

/// One step of the result.
struct Batch {
  std::vector<Candidate> members;
  int threads = 0;
};

class Batcher {
 public:
  Batcher(Program& program, const KernelOptions& options, Guards& guards)
      : program_(program),
        options_(options),
        guards_(guards),
        max_words_(options.target.max_parameter_bytes / 8),
        generator_(program, options, guards) {}

  void run() {
    const WaveFinder finder(program_, guards_);
    const auto count = static_cast<StepId>(program_.steps.size());
    // One that talks to its peers keeps its grid, and its place among the collectives.
    const auto is_kernel = [&](StepId id) {
      return program_.steps[id].as<Launch>() != nullptr && !launch_of(id).segment.peers;
    };
    for (StepId first = 0, end = 0; first < count; first = end) {
      for (++end; end < count && is_kernel(first) && is_kernel(end) && program_.steps[end].after.empty();)
        ++end;
      const size_t start = batches_.size();
      if (end - first > 1) {
        for (const std::vector<StepId>& wave : finder.waves(first, end)) add_wave(wave);
      }
      // Where nothing is gained, the kernels keep their order.
      if (const size_t launches = batches_.size() - start;
          launches == 0 || launches == static_cast<size_t>(end - first)) {
        batches_.resize(start);
        for (StepId id = first; id < end; ++id) batches_.push_back({{{id}}});
      }
      waits_.emplace_back(start, std::exchange(program_.steps[first].after, {}));
      new_ids_.resize(end, static_cast<StepId>(batches_.size()) - 1);
    }
    replace_steps();
    for (auto& [id, awaited] : waits_) {
      for (StepId& earlier : awaited) earlier = new_ids_[earlier];
      program_.steps[id].after = std::move(awaited);
    }
  }

 private:
  Launch& launch_of(StepId id) const { return std::get<Launch>(program_.steps[id].work); }

  codegen::GeneratedKernel generate_for_batch(StepId id, int wished_threads) {
    return generator_.generate_or_copy(launch_of(id).segment, id, {{wished_threads}});
  }

  int64_t bytes_of(const Region& region) const { return guards_.hint(region.bytes); }

  /// A cluster hastens one long row. Where many kernels have one each, they keep the GPU as busy side by
  /// side.
  std::vector<Candidate> candidates_in(std::span<const StepId> wave) {
    const auto with_clusters =
        std::ranges::count_if(wave, [&](StepId id) { return launch_of(id).kernel.has_clusters; });
    std::vector<Candidate> candidates;
    for (const StepId id : wave) {
      const Launch& launch = launch_of(id);
      Candidate& candidate = candidates.emplace_back(Candidate{id, &launch.kernel});
      for (const Region& region : program_.steps[id].regions()) candidate.bytes += bytes_of(region);
      if (launch.kernel.has_clusters && wave.size() > 1 &&
          candidate.bytes <= std::min(with_clusters * kBytesOfOneBlock, kSmallBytes) &&
          std::ranges::count(launch.segment.members, dataflow::Member::Role::CrossReduction,
                             &dataflow::Member::role) == 0)
        candidate.kernel = &(adapted_[id] = generate_for_batch(id, 0));
    }
    return candidates;
  }

  /// A hand schedule gets the very launch that it asks for.
  bool needs_own_launch(const Candidate& candidate) const {
    const ir::TensorId result = launch_of(candidate.step).segment.members.back().tensor;
    return candidate.kernel->has_clusters || !program_.graph[result].hand_schedule.empty();
  }

  std::string family_of(const Launch& launch) const {
    if (launch.part_of) return std::to_string(*launch.part_of);
    std::string family = launch.kernel.scheduler;
    for (const ir::TensorId id : launch.kernel.computes) {
      const ir::Tensor& tensor = program_.graph[id];
      if (ir::execution_of(tensor) == ir::Execution::View || tensor.as<ir::Reshard>() != nullptr) continue;
      family.append(" ").append(ir::op_name(tensor));
    }
    return family;
  }

  std::vector<Party> families_of(std::span<const Candidate> candidates) const {
    std::vector<Party> families;
    std::unordered_map<std::string, size_t> positions;
    for (const Candidate& candidate : candidates) {
      const bool is_alone = needs_own_launch(candidate);
      const size_t position =
          is_alone
              ? families.size()
              : positions.try_emplace(family_of(launch_of(candidate.step)), families.size()).first->second;
      if (position == families.size()) {
        Party& family = families.emplace_back(Party{.is_closed = is_alone});
        if (const std::vector<Region>& reads = program_.steps[candidate.step].reads; !reads.empty())
          family.main_input =
              std::ranges::max(reads, {}, [&](const Region& read) { return bytes_of(read); }).buffer;
      }
      families[position].add(candidate);
    }
    return families;
  }

  void add_wave(std::span<const StepId> wave) {
    std::vector<Party> families = families_of(candidates_in(wave)), parties;
    std::ranges::stable_partition(families, [](const Party& family) { return !family.is_small(); });
    for (Party& family : families) {
      const auto host =
          std::ranges::find_if(parties, [&](const Party& party) { return family.may_join(party); });
      if (host == parties.end()) {
        parties.push_back(std::move(family));
      } else {
        for (const Candidate& member : family.members) host->add(member);
      }
    }
    for (Party& party : parties) {
      while (!party.members.empty()) add_batches(take_one_block_size(party.members));
    }
  }

  /// The largest kernel that cannot adapt decides.
  static int choose_threads(std::span<const Candidate> members) {
    const auto is_rigid = [](const Candidate& member) {
      return member.bytes > kSmallBytes &&
             (member.kernel->needs_whole_block() || member.kernel->threads() > kCommonThreads);
    };
    const auto threads_of = [](const Candidate& member) { return member.kernel->threads(); };
    const Candidate leader = std::ranges::max(
        members, {}, [&](const Candidate& member) { return std::pair(is_rigid(member), member.bytes); });
    const auto [fewest, most] = std::ranges::minmax(members, {}, threads_of);
    if (is_rigid(leader) || threads_of(fewest) == threads_of(most)) return threads_of(leader);
    return std::min(static_cast<int>(power_of_two_above(threads_of(most))), kCommonThreads);
  }

  static bool runs_in(const codegen::GeneratedKernel& kernel, int threads) {
    if (kernel.threads() == threads) return true;
    return !kernel.needs_whole_block() && kernel.threads() < threads &&
           (threads <= kCommonThreads || kernel.body->register_words <= kLightRegisterWords / 2);
  }

  /// A small reduction is as fast with other threads than it would choose.
  bool adapt(Candidate& member, int threads) {
    if (runs_in(*member.kernel, threads)) return true;
    const dataflow::KernelSegment& segment = launch_of(member.step).segment;
    if (member.bytes > kSmallBytes || !is_power_of_two(threads) ||
        std::ranges::none_of(segment.members, &dataflow::Member::reduces))
      return false;
    codegen::GeneratedKernel adapted = generate_for_batch(member.step, threads);
    if (!runs_in(adapted, threads) ||
        adapted.shared_bytes > std::max(member.kernel->shared_bytes, kLightSharedBytes))
      return false;
    member.kernel = &(adapted_[member.step] = std::move(adapted));
    return true;
  }

  Batch take_one_block_size(std::vector<Candidate>& members) {
    Batch batch{.threads = choose_threads(members)};
    std::vector<Candidate> left;
    for (Candidate& member : members) (adapt(member, batch.threads) ? batch.members : left).push_back(member);
    if (batch.members.empty()) {
      batch.members.push_back(left.front());
      left.erase(left.begin());
    }
    members = std::move(left);
    return batch;
  }

  /// Kernels with one body stay together, so that each launch has few bodies to compile. Those with little
  /// to do come first, and have ended by the time that the others do.
  static std::vector<std::vector<Candidate>> by_body(std::span<const Candidate> members) {
    std::vector<std::vector<Candidate>> bodies;
    std::unordered_map<std::string, size_t> by_key;
    std::unordered_map<const codegen::KernelBody*, size_t> by_address;
    for (const Candidate& member : members) {
      const auto [entry, is_new] = by_address.try_emplace(member.kernel->body.get());
      if (is_new)
        entry->second = by_key.try_emplace(codegen::body_key(*member.kernel), bodies.size()).first->second;
      if (entry->second == bodies.size()) bodies.emplace_back();
      bodies[entry->second].push_back(member);
    }
    std::ranges::stable_sort(bodies, {}, [](const std::vector<Candidate>& body) { return body[0].bytes; });
    return bodies;
  }

  static std::vector<const codegen::GeneratedKernel*> kernels_of(std::span<const Candidate> members) {
    std::vector<const codegen::GeneratedKernel*> kernels;
    for (const Candidate& member : members) kernels.push_back(member.kernel);
    return kernels;
  }

  void add_batches(const Batch& all) {
    if (all.members.size() == 1) return batches_.push_back(all);
    // No sum of blocks can then pass the grid's limit, or overflow an index.
    const int64_t most_blocks = options_.target.max_grid[0] / (max_words_ / 2);
    int words = max_words_, bodies = 0;
    std::vector<Batch> huge;
    for (const std::vector<Candidate>& body : by_body(all.members)) {
      const int words_each = codegen::words_in_table(kernels_of(body));
      ++bodies;
      for (const Candidate& member : body) {
        if (!guards_.holds(le(product(member.kernel->grid), most_blocks))) {
          huge.push_back({{member}});
          continue;
        }
        if (words + words_each > max_words_ || bodies > kMostBodies) {
          batches_.push_back({.threads = all.threads});
          words = bodies = 1;
        }
        batches_.back().members.push_back(member);
        words += words_each;
      }
    }
    batches_.insert(batches_.end(), huge.begin(), huge.end());
  }

  Step merged(const Batch& batch) {
    Step step{Launch{}};
    std::unordered_set<dataflow::BufferId> read, written;
    for (const Candidate& member : batch.members) {
      const Step& part = program_.steps[member.step];
      for (const Region& region : part.reads) {
        if (read.insert(region.buffer).second) step.reads.push_back(region);
      }
      for (const Region& region : part.writes) {
        if (written.insert(region.buffer).second) step.writes.push_back(region);
      }
      Launch& launch = launch_of(member.step);
      if (member.kernel != &launch.kernel) launch.kernel = std::move(adapted_.at(member.step));
      std::get<Launch>(step.work).batched.push_back(std::move(launch));
    }
    return step;
  }

  void replace_steps() {
    std::vector<Step> steps;
    for (const Batch& batch : batches_)
      steps.push_back(batch.members.size() > 1 ? merged(batch)
                                               : std::move(program_.steps[batch.members[0].step]));
    program_.steps = std::move(steps);
    for (StepId id = 0; id < std::ssize(program_.steps); ++id) {
      auto* launch = std::get_if<Launch>(&program_.steps[id].work);
      if (launch == nullptr) continue;
      if (launch->kernel.original) launch->kernel = generator_.generate(launch->segment, id);
      std::vector<const codegen::GeneratedKernel*> parts;
      for (Launch& part : launch->batched.empty() ? std::span(launch, 1) : std::span(launch->batched)) {
        part.kernel.move_to_step(id, program_.error_number(id, parts.size()));
        parts.push_back(&part.kernel);
      }
      if (parts.size() > 1)
        launch->kernel = codegen::write_batch(parts, batches_[id].threads, max_words_, id);
    }
  }

  Program& program_;
  const KernelOptions& options_;
  Guards& guards_;
  int max_words_;
  KernelGenerator generator_;
  std::map<StepId, codegen::GeneratedKernel> adapted_;
  std::vector<Batch> batches_;
  /// By old step: the last new one of the stretch in which it has moved.
  std::vector<StepId> new_ids_;
  /// Each is a new step, and the old ones that it waits for.
  std::vector<std::pair<size_t, std::vector<StepId>>> waits_;
};

}  // namespace

Program batch_kernels(Program program, const KernelOptions& options, Guards& guards) {
  Batcher(program, options, guards).run();
  return program;
}

}  // namespace meshfuse::host
