#include "fuzz/check.h"

#include <fmt/core.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <sstream>

#include "harness/draws.h"
#include "harness/run_program.h"
#include "meshfuse/program_text.h"
#include "support/check.h"
#include "support/dtype.h"

namespace meshfuse::fuzz {
namespace {

constexpr rlim_t kProcessorSeconds = 60;
constexpr unsigned kWallSeconds = 600;

std::string arch_of(const std::string& text) {
  const std::string_view marker = "# arch: ";
  const size_t line = text.find(marker);
  if (line == std::string::npos) return "sm_90";
  return text.substr(line + marker.size(), text.find('\n', line) - line - marker.size());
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
  settings.inputs = inputs_of(fusion, settings.sizes);
  const harness::ProgramRun run = harness::run_fusion(fusion, settings);
  if (!run.mismatches.empty()) fail("wrong result\n{}", run.mismatches.front());
  const auto spell = [](const Number& x) {
    return std::visit([](auto v) { return fmt::format("{}", v); }, x);
  };
  for (const auto& [name, wanted] : evaluate_reference(fusion, settings.inputs, {.sizes = settings.sizes})) {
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
void emulate(const Fusion& fusion, const std::string& arch, bool calls_twice) {
  const SizeValues defaults = fusion.default_sizes(),
                   smaller = calls_twice ? smaller_sizes(fusion) : defaults;
  if (smaller == defaults) return emulate_call(fusion, {.arch = arch});
  emulate_call(fusion, {.arch = arch, .sizes = defaults, .earlier_sizes = smaller});
  emulate_call(fusion, {.arch = arch, .sizes = smaller, .earlier_sizes = defaults});
}

Verdict check_here(const std::string& text, const Checks& checks) {
  std::string_view stage = "reading";
  try {
    const Fusion fusion = read_program(text);
    const std::string arch = arch_of(text);
    stage = "planning";
    const Planner planner(fusion);
    for (int rank = 0; rank < fusion.world_size(); ++rank) planner.describe({.rank = rank, .arch = arch});
    stage = "running";
    if (checks.emulate) emulate(fusion, arch, text.find("# calls: 2") != std::string::npos);
    stage = "compiling";
    for (int rank = 0; checks.nvrtc && rank < fusion.world_size(); ++rank)
      planner.emit(EmitFormat::Cubin, {.rank = rank, .arch = arch});
    return {};
  } catch (const std::exception& error) {
    const size_t demand = text.find("vectorize)");
    const bool declined = dynamic_cast<const Error*>(&error) != nullptr && demand != std::string::npos &&
                          std::string_view(error.what()).find("cannot vectorize") != std::string_view::npos;
    if (!declined) return {Verdict::Kind::Fault, fmt::format("{}: {}", stage, error.what())};
    Verdict verdict =
        check_here(std::string(text).replace(demand, std::strlen("vectorize"), "unroll"), checks);
    if (verdict.kind == Verdict::Kind::Passed) verdict = {Verdict::Kind::Unvectorized, error.what()};
    return verdict;
  }
}

[[noreturn]] void check_as_child(const std::string& text, const Checks& checks, int pipe_end) {
  const rlimit limit{kProcessorSeconds, kProcessorSeconds + 1};
  setrlimit(RLIMIT_CPU, &limit);
  alarm(kWallSeconds);
  const Verdict verdict = check_here(text, checks);
  const std::string report = static_cast<char>(verdict.kind) + verdict.message;
  std::_Exit(write(pipe_end, report.data(), report.size()) == std::ssize(report) ? 0 : 1);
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
  if (status == 0) return {static_cast<Verdict::Kind>(report.at(0)), report.substr(1)};
  return {Verdict::Kind::Fault,
          fmt::format("crashed: {}", WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "it exited")};
}

}  // namespace meshfuse::fuzz
