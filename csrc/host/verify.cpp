#include <algorithm>
#include <map>
#include <queue>
#include <unordered_set>
#include <utility>

#include "host/passes.h"
#include "support/check.h"

namespace meshfuse::host {
namespace {

using Role = dataflow::PlanBuffer::Role;

class ProgramVerifier {
 public:
  ProgramVerifier(const Program& program, const Guards& guards, std::string_view made_by)
      : program_(program), guards_(guards), made_by_(made_by), buffers_(program.buffers().size()) {}

  void run() {
    for (step_ = 0; step_ < std::ssize(program_.steps); ++step_) {
      const Step& step = program_.steps[step_];
      advance_stream(step);
      check_released_memory();
      for (const Region& region : step.reads) visit(region, false);
      for (const Region& region : step.writes) visit(region, true);
      for (const Region& region : step.writes) check_replacement(step, region.buffer);
      if (const auto* launch = step.as<Launch>()) {
        check_parameters(step, launch->kernel);
        check_independence(launch->batched);
      }
      if (const auto* collective = step.as<Collective>()) check_buckets(step, *collective);
    }
    for (size_t id = 0; id < buffers_.size(); ++id) {
      const dataflow::PlanBuffer& buffer = program_.buffers()[id];
      if (buffer.role != Role::Output || !program_.holds(buffer.tensor) ||
          has_contents(static_cast<dataflow::BufferId>(id), buffers_[id].bytes.value_or(Interval{0, 0})))
        continue;
      if (guards_.hint(program_.graph[buffer.tensor].layout().element_count()) > 0)
        internal_error("the verifier rejects the host program after {}: no step writes output {}", made_by_,
                       buffer.name);
    }
  }

 private:
  struct Access {
    StepId step;
    Interval bytes;
    bool is_part;  ///< any other access counts as one of the whole buffer

    bool meets(const Access& other) const {
      return !is_part || !other.is_part || (bytes.min <= other.bytes.max && other.bytes.min <= bytes.max);
    }
  };
  struct History {
    std::optional<Interval> bytes;
    std::vector<Access> writes;  ///< the last of the whole buffer, and those of parts since
    std::vector<Access> reads;   ///< likewise since the last write of the whole
    bool is_in_bucket = false;
    std::optional<dataflow::BufferId> replaced_by;
  };
  struct Release {
    StepId last_use, user;
    dataflow::BufferId buffer;
    auto operator<=>(const Release&) const = default;
  };
  /// By stream: the last step of it that is known to have ended.
  using Clock = std::map<int, StepId>;

  void require(bool holds, std::string_view otherwise, dataflow::BufferId buffer = -1) const {
    if (holds) return;
    internal_error("the verifier rejects step {} after {}: it {}{}", step_, made_by_, otherwise,
                   buffer < 0 ? "" : " " + program_.buffers()[buffer].name);
  }

  void advance_stream(const Step& step) {
    Clock& clock = streams_[step.stream];
    for (const StepId earlier : step.after) {
      require(0 <= earlier && earlier < step_, "waits for a step that is not launched before it");
      for (const auto& [stream, last] : clocks_[earlier]) {
        StepId& known = clock.try_emplace(stream, last).first->second;
        known = std::max(known, last);
      }
    }
    clock[step.stream] = step_;
    clocks_.push_back(clock);
  }

  bool follows(StepId earlier) const {
    const auto known = clocks_.back().find(program_.steps[earlier].stream);
    return known != clocks_.back().end() && known->second >= earlier;
  }

  void check_replacement(const Step& step, dataflow::BufferId id) {
    const dataflow::PlanBuffer& fresh = program_.buffers()[id];
    if (!fresh.may_replace || fresh.first_use != step_) return;
    const dataflow::BufferId old = *fresh.may_replace;
    require(step.as<Launch>() != nullptr, "is no kernel, and would write over", old);
    require(program_.buffers()[old].last_use == step_ && program_.buffers()[old].role != Role::Output,
            "would write over a buffer that does not end here:", old);
    require(std::exchange(buffers_[old].replaced_by, id).value_or(id) == id, "would write two results over",
            old);
  }

  /// Workspace whose life has ended may be any later step's, so every step that used it must have ended too.
  void check_released_memory() {
    for (; !releases_.empty() && releases_.top().last_use < step_; releases_.pop()) {
      const Release& release = releases_.top();
      Release& latest = released_.try_emplace(program_.steps[release.user].stream, release).first->second;
      if (latest.user < release.user) latest = release;
    }
    for (const auto& [stream, release] : released_)
      require(follows(release.user), "may take the place of a buffer that is still in use:", release.buffer);
  }

  /// An in-place output starts with those of its input.
  bool has_contents(dataflow::BufferId buffer, Interval bytes) const {
    if (program_.buffers()[program_.memory_of(buffer)].role == Role::Input) return true;
    std::vector<Interval> parts;
    for (const Access& write : buffers_[buffer].writes) {
      if (!write.is_part) return true;
      parts.push_back(write.bytes);
    }
    std::ranges::sort(parts, {}, &Interval::min);
    for (const Interval& part : parts) {
      if (part.min <= bytes.min) bytes.min = std::max(bytes.min, part.max + 1);
    }
    return bytes.min > bytes.max;
  }

  bool follows_conflicts(const Access& access, std::span<const Access> earlier) const {
    return std::ranges::all_of(
        earlier, [&](const Access& other) { return !access.meets(other) || follows(other.step); });
  }

  Interval bytes_of(const Region& region) const {
    const int64_t first = guards_.hint(region.offset);
    return {first, first + guards_.hint(region.bytes) - 1};
  }

  /// Most tensors lie as some earlier one does.
  Interval whole_of(ir::TensorId id) {
    const ir::Tensor& tensor = program_.graph[id];
    size_t hash = size_of(tensor.dtype);
    for (const Expr& extent : tensor.shape) hash = hash * 1000003 + extent.hash();
    const auto [entry, is_new] = latest_of_shape_.try_emplace(hash);
    auto& [earlier, bytes] = entry->second;
    const ir::Tensor& other = program_.graph[earlier];
    if (is_new || other.dtype != tensor.dtype || other.shape != tensor.shape ||
        other.sharding != tensor.sharding ||
        program_.memory[earlier].allocation != program_.memory[id].allocation)
      entry->second = {id, bytes_of(program_.region_of(id))};
    return bytes;
  }

  void visit(const Region& region, bool writes) {
    require(0 <= region.buffer && region.buffer < std::ssize(buffers_), "names a buffer that does not exist");
    const Interval bytes = bytes_of(region);
    if (bytes.max < bytes.min) return;
    const dataflow::PlanBuffer& buffer = program_.buffers()[region.buffer];
    History& history = buffers_[region.buffer];
    if (!history.bytes) history.bytes = whole_of(buffer.tensor);
    require(history.bytes->min <= bytes.min && bytes.max <= history.bytes->max, "reaches outside",
            region.buffer);
    require(buffer.last_use < 0 || (buffer.first_use <= step_ && step_ <= buffer.last_use),
            "lies outside the life of", region.buffer);
    if (buffer.role == Role::Workspace && buffer.last_use >= 0)
      releases_.push({buffer.last_use, step_, region.buffer});
    const Access access{step_, bytes, region.part.has_value()};
    require(follows_conflicts(access, history.writes), "is not ordered after the write of", region.buffer);
    if (!writes) {
      require(has_contents(region.buffer, bytes), "comes before any write of", region.buffer);
      return history.reads.push_back(access);
    }
    require(buffer.role != Role::Input, "writes input", region.buffer);
    for (const dataflow::BufferId read : {region.buffer, program_.memory_of(region.buffer)}) {
      require(follows_conflicts(access, buffers_[read].reads), "is not ordered after a read of", read);
    }
    if (!access.is_part) {
      history.reads.clear();
      history.writes.clear();
    }
    history.writes.push_back(access);
  }

  void check_parameters(const Step& step, const codegen::GeneratedKernel& kernel) const {
    std::unordered_set<dataflow::BufferId> read, written;
    for (const Region& region : step.reads) read.insert(region.buffer);
    for (const Region& region : step.writes) written.insert(region.buffer);
    for (const lower::KernelParameter& parameter : kernel.parameters) {
      if (parameter.kind != lower::KernelParameter::Kind::Pointer) continue;
      require((parameter.written ? written : read).contains(parameter.buffer),
              "has no region for its kernel's access to", parameter.buffer);
    }
  }

  void check_independence(std::span<const Launch> parts) const {
    std::unordered_map<dataflow::BufferId, const Launch*> writers;
    for (const bool of_writes : {true, false}) {
      for (const Launch& part : parts) {
        for (const lower::KernelParameter& parameter : part.kernel.parameters) {
          if (parameter.kind != lower::KernelParameter::Kind::Pointer || parameter.written != of_writes)
            continue;
          const Launch*& writer = writers[program_.memory_of(parameter.buffer)];
          require(writer == nullptr || writer == &part || (part.part_of && part.part_of == writer->part_of),
                  "batches kernels that conflict over", parameter.buffer);
          if (of_writes) writer = &part;
        }
      }
    }
  }

  void check_buckets(const Step& step, const Collective& collective) {
    for (size_t i = 0; i < collective.parts.size(); ++i) {
      const Collective::Part& part = collective.parts[i];
      if (!collective.is_in_bucket(i) || !part.read || !part.write) continue;
      for (const Region& region : {step.reads[*part.read], step.writes[*part.write]}) {
        const bool is_its_own = program_.buffers()[region.buffer].role == Role::Workspace &&
                                region.offset == 0 &&
                                !std::exchange(buffers_[region.buffer].is_in_bucket, true);
        require(is_its_own, "cannot lay its bucket out around", region.buffer);
      }
    }
  }

  const Program& program_;
  const Guards& guards_;
  std::string_view made_by_;
  StepId step_ = 0;
  std::vector<History> buffers_;
  std::unordered_map<size_t, std::pair<ir::TensorId, Interval>> latest_of_shape_;
  std::map<int, Clock> streams_;
  std::vector<Clock> clocks_;                                                    ///< by step
  std::priority_queue<Release, std::vector<Release>, std::greater<>> releases_;  ///< that are yet to come
  std::map<int, Release> released_;  ///< by stream: that of its latest step
};

}  // namespace

void verify(const Program& program, const Guards& guards, std::string_view made_by) {
  ProgramVerifier(program, guards, made_by).run();
}

}  // namespace meshfuse::host
