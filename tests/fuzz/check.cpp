#include "fuzz/check.h"

#include <fmt/format.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <sstream>

#include "fuzz/conditions.h"
#include "fuzz/external_ops.h"
#include "fuzz/local_code.h"
#include "harness/draws.h"
#include "harness/run_program.h"
#include "harness/scoped_variable.h"
#include "meshfuse/program_text.h"
#include "support/check.h"
#include "support/dtype.h"
#include "support/environment.h"

namespace meshfuse::fuzz {
namespace {

constexpr rlim_t kProcessorSeconds = 60;
constexpr unsigned kWallSeconds = 600;

bool uses_both_streams(const PlanDescription& plan) {
  return std::ranges::any_of(plan.steps, [](const StepDescription& step) { return step.stream != 0; });
}

void note_what_is_reached(const PlanDescription& plan, std::set<std::string>& reached) {
  if (uses_both_streams(plan)) reached.insert("two streams");
  for (const StepDescription& step : plan.steps) {
    reached.insert(step.kind == "kernel" ? "scheduler " + step.scheduler : step.kind);
    if (step.kind != "kernel" && step.parts.size() > 1) reached.insert("grouped collectives");
    if (step.exchanges > 0) reached.insert("kernels among peers");
    if (step.kernels > 1) reached.insert("batches");
  }
}

void note_what_is_reached(const std::string& cuda, std::set<std::string>& reached) {
  if (cuda.find("\nCLUSTER_KERNEL(") != std::string::npos) reached.insert("clusters");
  if (cuda.find("  commit_copies();") != std::string::npos) reached.insert("prefetch");
}

/// Atomic additions land in any order, so their sums may differ from run to run.
bool adds_atomically(const PlanDescription& plan) {
  return std::ranges::count(plan.tensors, "scatter_add", &TensorDescription::op) > 0;
}

void compare_with_one_stream(const Fusion& fusion, const harness::RunSettings& settings,
                             const harness::ProgramRun& overlapped) {
  if (settings.call == harness::CallKind::Tuned)
    return;  // another configuration may win, and round otherwise
  const ScopedVariable disabled("MESHFUSE_DISABLE", environment("MESHFUSE_DISABLE") + ",overlap");
  const harness::ProgramRun serial = harness::run_fusion(fusion, settings);
  if (std::ranges::any_of(serial.ranks, uses_both_streams))
    fail("overlap is disabled, but a plan has two streams");
  for (const auto& [name, tensor] : overlapped.outputs) {
    if (tensor.bytes != serial.outputs.at(name).bytes) fail("overlap changes the bits\nof {}", name);
  }
}

/// Each element is a function of its random value alone, so elements that overlap in memory still agree.
HostTensors inputs_of(const Fusion& fusion, const SizeValues& sizes) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  HostTensors inputs = random_inputs(fusion, 0, {.sizes = sizes});
  for (auto& [name, tensor] : inputs) {
    if ((name.front() != 'x' && name.front() != 's') || tensor.dtype == DType::Bool) continue;
    for (std::int64_t i = 0, count = tensor.element_count(); i < count; ++i) {
      if (!is_floating(tensor.dtype)) {
        tensor.set(i, ((std::get<std::int64_t>(tensor.get(i)) + 5) % 9) - 4);
        continue;
      }
      const double whole = std::round(1.25 * std::get<double>(tensor.get(i)));
      const bool special = name.front() == 's' && std::fabs(whole) >= 3;
      tensor.set(i, !special ? whole : (whole == 4 ? std::nan("") : whole * kInfinity));
    }
  }
  return inputs;
}

void emulate_call(const Fusion& fusion, harness::RunSettings settings) {
  const Fusion& reference = settings.reference.value();
  settings.inputs = inputs_of(reference, settings.sizes);
  const harness::ProgramRun run = harness::run_fusion(fusion, settings);
  if (!run.mismatches.empty()) fail("wrong result\n{}", run.mismatches.front());
  // With peer memory, which collectives leave the library depends on which are hidden.
  if (std::ranges::any_of(run.ranks, uses_both_streams) && !adds_atomically(run.ranks[0]) &&
      !settings.peer_memory)
    compare_with_one_stream(fusion, settings, run);
  const auto spell = [](const Number& x) {
    return std::visit([](auto v) { return fmt::format("{}", v); }, x);
  };
  for (const auto& [name, wanted] :
       evaluate_reference(reference, settings.inputs, {.sizes = settings.sizes})) {
    const HostTensor& got = run.outputs.at(name);
    if (name.front() == 'r' || got.bytes == wanted.bytes) continue;
    for (std::int64_t i = 0, count = wanted.element_count(); i < count; ++i) {
      const Number a = got.get(i), b = wanted.get(i);
      const auto is_nan = [](const Number& x) {
        return std::holds_alternative<double>(x) && std::isnan(std::get<double>(x));
      };
      if (a != b && !(is_nan(a) && is_nan(b)))
        fail("wrong result\nelement {} of {} is {}, expected exactly {}", i, name, spell(a), spell(b));
    }
  }
}

/// With two sets of sizes, each follows the other on one executor: a guard that a plan lacks shows as a
/// fault.
void emulate(const Fusion& fusion, harness::RunSettings settings, bool calls_twice) {
  const Fusion& reference = settings.reference.value();
  const SizeValues defaults = fusion.default_sizes(),
                   smaller = calls_twice ? smaller_sizes(reference) : defaults;
  // Peer memory outlasts a call, and two calls use both of its slabs.
  const auto run_earlier = [&](const SizeValues& first, const SizeValues& second) {
    if (settings.peer_memory)
      settings.earlier_runs = {{first, inputs_of(reference, first)}, {second, inputs_of(reference, second)}};
  };
  run_earlier(defaults, defaults);
  if (smaller == defaults) return emulate_call(fusion, settings);
  for (const auto& [sizes, earlier] : {std::pair(defaults, smaller), std::pair(smaller, defaults)}) {
    settings.sizes = sizes;
    settings.earlier_sizes = earlier;
    run_earlier(sizes, earlier);
    emulate_call(fusion, settings);
  }
}

void emulate_passes_apart(const Fusion& fusion, std::optional<std::int64_t> saved_bytes) {
  std::optional<ForwardAndBackward> passes;
  try {
    passes = split_passes(fusion, {.saved_bytes = saved_bytes});
  } catch (const Error& error) {
    if (std::string_view(error.what()).starts_with("split_passes: ")) return;  // one pass has nothing to do
    throw;
  }
  const std::vector<std::string> mismatches =
      harness::run_passes(fusion, *passes, {.inputs = inputs_of(fusion, {})});
  if (!mismatches.empty()) fail("wrong result of two passes\n{}", mismatches.front());
}

/// The conditions as they hold for this program on this machine.
Conditions conditions_for(const std::string& text) {
  Conditions conditions = conditions_of(text);
  conditions.run.reference = read_with_external_ops(without_local_tensors(text));
  conditions.run.peer_memory &= conditions.run.reference->world_size() > 1;
  // Tuning runs a call many times, and each would start from what the last has written.
  if (conditions.run.call == harness::CallKind::Tuned && text.find("into=") != std::string::npos)
    conditions.run.call = harness::CallKind::Profiled;
  return conditions;
}

void run_checks(const Fusion& fusion, const std::string& text, const Conditions& conditions) {
  harness::RunSettings settings = conditions.run;
  if (environment("MESHFUSE_TEST_DEVICE") == "cuda" && !settings.peer_memory && !calls_external_ops(text))
    settings.arch.clear();
  // A record of tuning would change what later programs are checked with.
  std::optional<ScopedVariable> no_disk_cache;
  if (settings.call == harness::CallKind::Tuned) no_disk_cache.emplace("MESHFUSE_CACHE_MB", "0");
  emulate(fusion, settings, settings.peer_memory || conditions.calls_twice);
  if (conditions.passes_apart) emulate_passes_apart(fusion, settings.memory_budget);
}

Verdict check_here(const std::string& text, const Checks& checks) {
  std::string_view stage = "reading";
  try {
    const Fusion fusion = read_with_external_ops(text);
    const std::string written = write_program(fusion);
    if (write_program(read_with_external_ops(written)) != written)
      fail("its text changes when it is read again");
    const Conditions conditions = conditions_for(text);
    const harness::RunSettings& settings = conditions.run;
    const ScopedVariable order("MESHFUSE_EMULATOR_SEED", conditions.order);
    const ScopedVariable forced("MESHFUSE_FORCE", conditions.forced);
    const ScopedVariable disabled("MESHFUSE_DISABLE",
                                  environment("MESHFUSE_DISABLE") + "," + conditions.disabled);
    stage = "planning";
    const Planner planner(fusion, {.links = settings.links,
                                   .overlap_budget = settings.overlap_budget,
                                   .peer_memory = settings.peer_memory,
                                   .memory_budget = settings.memory_budget});
    Verdict passed;
    for (int rank = 0; rank < fusion.world_size(); ++rank)
      note_what_is_reached(planner.describe({.rank = rank, .arch = settings.arch}), passed.reached);
    note_what_is_reached(planner.emit_source({.arch = settings.arch}), passed.reached);
    stage = "running";
    if (checks.emulate) run_checks(fusion, text, conditions);
    stage = "compiling";
    for (int rank = 0; checks.nvrtc && rank < fusion.world_size(); ++rank)
      planner.emit(EmitFormat::Cubin, {.rank = rank, .arch = settings.arch});
    return passed;
  } catch (const std::exception& error) {
    // Only a program that is too large to run can have so many blocks in a cyclic layout.
    if (!checks.emulate &&
        std::string_view(error.what()).find("separate runs, and the limit") != std::string_view::npos)
      return {.reached = {kPastALimit}};
    const size_t demand = text.find("vectorize)");
    const bool declined = dynamic_cast<const Error*>(&error) != nullptr && demand != std::string::npos &&
                          std::string_view(error.what()).find("cannot vectorize") != std::string_view::npos;
    if (!declined) return {Verdict::Kind::Fault, fmt::format("{}: {}", stage, error.what())};
    Verdict verdict =
        check_here(std::string(text).replace(demand, std::strlen("vectorize"), "unroll"), checks);
    if (verdict.kind == Verdict::Kind::Passed)
      verdict = {Verdict::Kind::Unvectorized, error.what(), verdict.reached};
    return verdict;
  }
}

[[noreturn]] void check_as_child(const std::string& text, const Checks& checks, int pipe_end) {
  const rlimit limit{kProcessorSeconds, kProcessorSeconds + 1};
  setrlimit(RLIMIT_CPU, &limit);
  alarm(kWallSeconds);
  const Verdict verdict = check_here(text, checks);
  const std::string report = fmt::format("{}{}\n{}", static_cast<int>(verdict.kind),
                                         fmt::join(verdict.reached, ","), verdict.message);
  std::_Exit(write(pipe_end, report.data(), report.size()) == std::ssize(report) ? 0 : 1);
}

Verdict verdict_in(const std::string& report) {
  const size_t line_end = report.find('\n');
  Verdict verdict{static_cast<Verdict::Kind>(report.at(0) - '0'), report.substr(line_end + 1)};
  std::istringstream reached(report.substr(1, line_end - 1));
  for (std::string name; std::getline(reached, name, ',');) verdict.reached.insert(name);
  return verdict;
}

}  // namespace

SizeValues smaller_sizes(const Fusion& fusion) {
  SizeValues sizes = fusion.default_sizes();
  for (auto& [name, size] : sizes) {
    const std::int64_t before = size;
    harness::Draws draws(before + name.back());  // so that a smaller program keeps these sizes
    size = std::max<std::int64_t>(draws.one_of({size - 1, size - 1, size - 4, size / 2, size * 3 / 4}), 0);
    try {
      evaluate_reference(fusion, inputs_of(fusion, sizes), {.sizes = sizes});
    } catch (const Error&) {
      size = before;  // the program ties this dim to another extent, or indexes past its new end
    }
  }
  return sizes;
}

std::string Verdict::signature() const {
  constexpr size_t kLength = 70;
  std::istringstream words(message.substr(0, message.find('\n')));
  std::string result;
  for (std::string word; result.size() < kLength && words >> word;) {
    if (word.find(".cpp:") != std::string::npos) return result + word;
    if (word.find_first_of("0123456789") == std::string::npos) result += word + " ";
  }
  return result;
}

Verdict check_program(const std::string& text, const Checks& checks) {
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) fail("cannot make a pipe");
  const pid_t child = fork();
  if (child < 0) fail("cannot start a process");
  if (child == 0) check_as_child(text, checks, ends[1]);
  close(ends[1]);
  std::string report;
  std::array<char, 4096> piece{};
  for (ssize_t count = 0; (count = read(ends[0], piece.data(), piece.size())) > 0;)
    report.append(piece.data(), count);
  close(ends[0]);
  int status = 0;
  waitpid(child, &status, 0);
  if (status == 0) return verdict_in(report);
  return {Verdict::Kind::Fault,
          fmt::format("crashed: {}", WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "it exited")};
}

}  // namespace meshfuse::fuzz
