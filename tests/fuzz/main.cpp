// The differential fuzzer: random programs on the emulator, against the reference evaluator.
#include <fmt/core.h>

#include <cstdio>
#include <fstream>
#include <functional>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "device/cuda/nvrtc.h"
#include "device/files.h"
#include "fuzz/check.h"
#include "fuzz/generator.h"
#include "fuzz/shrink.h"
#include "support/check.h"
#include "support/environment.h"

namespace meshfuse::fuzz {
namespace {

constexpr std::string_view kUsage = R"(Usage: random_programs COMMAND ...
  run FIRST COUNT [N]    plan and emulate the programs of COUNT seeds; compile every Nth with NVRTC (default 1)
  large FIRST COUNT [N]  the same, with tensors large enough for each scheduler's other modes
  sums FIRST COUNT [N]   the same, with several reductions of one tensor
  layers FIRST COUNT [N] the same, with layers of parallel models, whose collectives are grouped and hidden
  peers FIRST COUNT [N]  the same, with row code between random shardings, and always with peer memory
  grad FIRST COUNT [N]   the same, with the gradient of a result
  mixed FIRST COUNT [N]  the same, with one of those six kinds for each seed
  plan FIRST COUNT       only plan, with larger programs, which is many times faster
  show SEED [COMMAND]    print the program that `run`, or that command, makes of a seed
  replay FILE...         plan, emulate and compile these programs
  shrink FILE            print a smaller program that fails as this one does
A seed that fails is written to fault_SEED.fusion, shrunk if it is the first to fail in its way,
unless MESHFUSE_TEST_SHRINK is 0.
)";

std::string shrunk(const std::string& text, const Verdict& fault) {
  const Checks checks{
      .emulate = !fault.message.starts_with("planning") && !fault.message.starts_with("compiling"),
      .nvrtc = fault.message.starts_with("compiling")};
  return shrink_program(text, [&](const std::string& candidate) {
    return check_program(candidate, checks).signature() == fault.signature();
  });
}

using ScaleOfSeed = std::function<Scale(std::uint64_t)>;

const std::map<std::string, ScaleOfSeed>& commands() {
  const auto always = [](Scale scale) { return [scale](std::uint64_t) { return scale; }; };
  static const std::map<std::string, ScaleOfSeed> table{
      {"run", always(Scale::Emulated)},   {"large", always(Scale::Large)},
      {"layers", always(Scale::Layers)},  {"peers", always(Scale::Peers)},
      {"grad", always(Scale::Gradients)}, {"sums", always(Scale::Reductions)},
      {"plan", always(Scale::Planned)},   {"mixed", mixed_scale}};
  return table;
}

int check_seeds(std::uint64_t first, std::uint64_t count, const ScaleOfSeed& scale_of,
                std::uint64_t nvrtc_period) {
  const bool emulates = scale_of(first) != Scale::Planned;
  const bool compiles = emulates && nvrtc_period > 0 && nvrtc_available();
  if (compiles) compile_with_nvrtc("", Target::named("sm_90"));  // loaded once, for all child processes
  int passed = 0, compiled = 0, unvectorized = 0, faults = 0;
  std::map<std::string, int> reached{
      {"two streams", 0}, {"grouped collectives", 0}, {"kernels among peers", 0}};
  std::set<std::string> signatures;
  for (std::uint64_t seed = first; seed < first + count; ++seed) {
    const std::string text = generate_program(seed, scale_of(seed));
    const Checks checks{.emulate = emulates, .nvrtc = compiles && seed % nvrtc_period == 0};
    const Verdict verdict = check_program(text, checks);
    if (verdict.kind != Verdict::Kind::Fault) {
      ++passed;
      compiled += static_cast<int>(checks.nvrtc);
      unvectorized += static_cast<int>(verdict.kind == Verdict::Kind::Unvectorized);
      for (const std::string& name : verdict.reached) ++reached[name];
    } else {
      ++faults;
      // A crash in the smaller program would prove nothing where the larger was never run.
      const bool shrinks = environment("MESHFUSE_TEST_SHRINK") != "0" &&
                           signatures.insert(verdict.signature()).second &&
                           (emulates || verdict.message.starts_with("planning"));
      fmt::print("seed {}: {}\n", seed, verdict.message);
      std::fflush(stdout);
      std::ofstream(fmt::format("fault_{}.fusion", seed)) << (shrinks ? shrunk(text, verdict) : text);
    }
  }
  fmt::print(
      "seeds {} to {}: {} passed ({}, {} also compiled by NVRTC, {} with unroll for a refused vectorize), {} "
      "faults\n",
      first, first + count - 1, passed, emulates ? "run" : "planned", compiled, unvectorized, faults);
  for (const auto& [name, programs] : reached) fmt::print("{:>8} with {}\n", programs, name);
  const bool refusals_are_rare = reached[kPastALimit] <= 1 + (passed / 500);
  return faults == 0 && passed > 0 && refusals_are_rare ? 0 : 1;
}

std::string text_of(const std::string& path) {
  std::optional<std::string> text = read_file(path);
  if (!text) fail("cannot read {}", path);
  return std::move(*text);
}

int replay(std::span<const std::string> paths) {
  int status = 0;
  for (const std::string& path : paths) {
    const Verdict verdict = check_program(text_of(path), {.emulate = true, .nvrtc = nvrtc_available()});
    fmt::print("{}: {}\n", path, verdict.kind == Verdict::Kind::Passed ? "passed" : verdict.message);
    if (verdict.kind != Verdict::Kind::Passed) status = 1;
  }
  return status;
}

int dispatch(const std::string& command, std::span<const std::string> arguments) {
  const auto number = [&](size_t i) { return std::stoull(arguments[i]); };
  if (commands().contains(command) && (arguments.size() == 2 || arguments.size() == 3))
    return check_seeds(number(0), number(1), commands().at(command), arguments.size() == 3 ? number(2) : 1);
  if (command == "replay" && !arguments.empty()) return replay(arguments);
  if (command == "show" &&
      (arguments.size() == 1 || (arguments.size() == 2 && commands().contains(arguments[1])))) {
    const ScaleOfSeed& scale_of = commands().at(arguments.size() == 1 ? "run" : arguments[1]);
    fmt::print("{}", generate_program(number(0), scale_of(number(0))));
    return 0;
  }
  if (command == "shrink" && arguments.size() == 1) {
    const std::string text = text_of(arguments[0]);
    const Verdict verdict = check_program(text, {.emulate = true, .nvrtc = nvrtc_available()});
    if (verdict.kind != Verdict::Kind::Fault) fail("{} does not fail", arguments[0]);
    fmt::print("{}", shrunk(text, verdict));
    return 0;
  }
  fmt::print(stderr, "{}", kUsage);
  return 2;
}

}  // namespace
}  // namespace meshfuse::fuzz

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> words(argv + 1, argv + argc);
    return words.empty() ? meshfuse::fuzz::dispatch("", {})
                         : meshfuse::fuzz::dispatch(words[0], std::span(words).subspan(1));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "random_programs: %s\n", error.what());
    return 1;
  }
}
