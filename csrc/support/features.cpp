#include "support/features.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <ranges>
#include <sstream>

#include "support/check.h"
#include "support/environment.h"

namespace meshfuse {
namespace {

template <typename Switches>
struct NamedSwitch {
  std::string_view name;
  bool Switches::* is_on;
};
constexpr auto kFeatures =
    std::to_array<NamedSwitch<Features>>({{"overlap", &Features::overlap},
                                          {"reordering", &Features::reordering},
                                          {"grouping", &Features::grouping},
                                          {"batching", &Features::batching},
                                          {"clusters", &Features::clusters},
                                          {"prefetch", &Features::prefetch},
                                          {"tiles", &Features::tiles},
                                          {"folding", &Features::folding},
                                          {"in_place", &Features::in_place},
                                          {"fp8_matmuls", &Features::fp8_matmuls},
                                          {"row_scales", &Features::row_scales},
                                          {"fused_collectives", &Features::fused_collectives},
                                          {"chunked_matmuls", &Features::chunked_matmuls},
                                          {"fused_attention", &Features::fused_attention},
                                          {"replay_order", &Features::replay_order}});
constexpr auto kForced =
    std::to_array<NamedSwitch<Features::Forced>>({{"fused_collectives", &Features::Forced::fused_collectives},
                                                  {"two_shots", &Features::Forced::two_shots},
                                                  {"turns", &Features::Forced::turns},
                                                  {"chunked_matmuls", &Features::Forced::chunked_matmuls}});

/// Gives `value` to each switch that the variable names.
template <typename Switches, size_t Count>
void set_named(const char* variable, const std::array<NamedSwitch<Switches>, Count>& known, bool value,
               Switches& switches) {
  std::string list = environment(variable);
  std::ranges::replace(list, ',', ' ');
  std::istringstream names(list);
  for (std::string name; names >> name;) {
    const auto* const found = std::ranges::find(known, name, &NamedSwitch<Switches>::name);
    if (found == known.end()) {
      fail("{} names '{}', which is none of {}", variable, name,
           fmt::join(known | std::views::transform(&NamedSwitch<Switches>::name), ", "));
    }
    switches.*found->is_on = value;
  }
}

template <typename Switches, size_t Count>
std::string names_with(bool value, const std::array<NamedSwitch<Switches>, Count>& known,
                       const Switches& switches) {
  std::vector<std::string_view> names;
  for (const NamedSwitch<Switches>& each : known) {
    if (switches.*each.is_on == value) names.push_back(each.name);
  }
  return fmt::to_string(fmt::join(names, ","));
}

}  // namespace

std::vector<std::string_view> Features::names() {
  const auto names = kFeatures | std::views::transform(&NamedSwitch<Features>::name);
  return {names.begin(), names.end()};
}

Features Features::from_environment() {
  Features features;
  set_named("MESHFUSE_DISABLE", kFeatures, false, features);
  set_named("MESHFUSE_FORCE", kForced, true, features.forced);
  return features;
}

Target Features::applied_to(Target target) const {
  if (!clusters) target.max_cluster_blocks = 1;
  if (!prefetch) target.has_async_copies = false;
  if (!tiles) target.max_tile_elements = 0;
  if (!folding) target.folds_small_kernels = false;
  if (!fp8_matmuls) target.multiplies_fp8 = false;
  if (!row_scales) target.scales_rows_of_products = false;
  return target;
}

std::string Features::disabled() const { return names_with(false, kFeatures, *this); }

std::string Features::forced_names() const { return names_with(true, kForced, forced); }

}  // namespace meshfuse
