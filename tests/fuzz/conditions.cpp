#include "fuzz/conditions.h"

#include <fmt/format.h>

#include <vector>

#include "harness/draws.h"
#include "support/features.h"

namespace meshfuse::fuzz {
namespace {

/// What follows "# NAME: " on its line.
std::optional<std::string> setting_of(const std::string& text, std::string_view name) {
  const std::string marker = fmt::format("# {}: ", name);
  const size_t line = text.find(marker);
  if (line == std::string::npos) return std::nullopt;
  return text.substr(line + marker.size(), text.find('\n', line) - line - marker.size());
}

/// On a slow machine, small tensors meet the choices that only large ones would on a real one.
std::string random_links(harness::Draws& draws) {
  std::vector<std::string> fields;
  for (const char* field :
       {R"("ranks_per_node": 2)", R"("intra_node_bandwidth": 1e6)", R"("intra_node_latency": 1e-9)",
        R"("memory_bandwidth": 1e7)", R"("launch_latency": 1e-9)", R"("matmul_flops": 1e9)"}) {
    if (draws.chance(40)) fields.emplace_back(field);
  }
  return fmt::format("{{{}}}", fmt::join(fields, ", "));
}

std::string random_disabled(harness::Draws& draws) {
  const int percent = draws.one_of({10, 10, 50});
  std::vector<std::string> names;
  for (const std::string_view name : Features::names()) {
    if (draws.chance(percent)) names.emplace_back(name);
  }
  return fmt::format("{}", fmt::join(names, ","));
}

std::string random_forced(harness::Draws& draws, Scale scale) {
  std::vector<std::string> names;
  for (const auto& [name, percent] : {std::pair("fused_collectives", 60), std::pair("two_shots", 35),
                                      std::pair("turns", 35), std::pair("chunked_matmuls", 50)}) {
    // Tiles of 64 elements would take the emulator too long on a large tensor.
    if (draws.chance(percent) && (scale != Scale::Large || name != std::string_view("turns")))
      names.emplace_back(name);
  }
  return fmt::format("{}", fmt::join(names, ","));
}

}  // namespace

Conditions conditions_of(const std::string& text) {
  using harness::CallKind;
  const std::optional<std::string> peers = setting_of(text, "peers"), call = setting_of(text, "call");
  Conditions conditions{.run = {.arch = setting_of(text, "arch").value_or("sm_90"),
                                .peer_memory = peers.has_value(),
                                .links = read_link_model(setting_of(text, "links").value_or("{}")),
                                .call = call == "on_demand" ? CallKind::OnDemand
                                        : call == "tuned"   ? CallKind::Tuned
                                                            : CallKind::Profiled,
                                .has_real_addends = true},
                        .order = setting_of(text, "order").value_or("0"),
                        .disabled = setting_of(text, "disable").value_or(""),
                        .forced = peers.value_or(""),
                        .calls_twice = setting_of(text, "calls") == "2",
                        .passes_apart = setting_of(text, "passes") == "apart"};
  if (const auto bytes = setting_of(text, "memory")) conditions.run.memory_budget = std::stoll(*bytes);
  if (const auto bytes = setting_of(text, "budget")) conditions.run.overlap_budget = std::stoll(*bytes);
  return conditions;
}

std::string random_conditions(std::uint64_t seed, Scale scale) {
  harness::Draws draws(~seed);
  std::string lines;
  const auto add = [&](std::string_view name, const auto& value) {
    lines += fmt::format("# {}: {}\n", name, value);
  };
  const std::vector<std::string> architectures = Target::names();
  add("arch", draws.chance(30) ? "sm_90" : architectures[draws.index(architectures.size())]);
  add("order", draws.index(1000));
  if (draws.chance(30)) add("calls", 2);
  if (draws.chance(50)) add("budget", draws.one_of({0, 0, 256, 1024, 4096, 1 << 20}));
  if (draws.chance(30)) add("links", random_links(draws));
  if (draws.chance(20)) add("disable", random_disabled(draws));
  if (scale == Scale::Peers || draws.chance(35)) add("peers", random_forced(draws, scale));
  if (draws.chance(scale == Scale::Large ? 50 : 25)) {
    add("call", "on_demand");  // only a large tensor is written over
  } else if (draws.chance(1)) {
    add("call", "tuned");
  }
  return lines;
}

}  // namespace meshfuse::fuzz
