#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "cost/predict.h"
#include "meshfuse/plan_description.h"
#include "report/plan_phrases.h"
#include "report/timeline.h"
#include "report/units.h"

namespace meshfuse {
namespace {

using report::bytes_text;
using report::printable;
using report::seconds_text;
using report::stream_text;
using report::type_text;

/// Those that have a name in the program, and those that a step mentions.
std::vector<std::string> tensor_lines(const PlanDescription& plan) {
  std::vector<bool> shown(plan.tensors.size());
  std::set<std::string_view> mentioned;
  for (const StepDescription& step : plan.steps) {
    for (const TensorUse& use : step.tensors) mentioned.insert(use.name);
    for (const CollectivePart& part : step.parts) {
      shown[part.tensor] = true;
      shown[plan.tensors[part.tensor].operands[0]] = true;
    }
  }
  std::vector<std::array<std::string, 4>> rows;
  std::array<size_t, 4> widths{};
  for (size_t i = 0; i < plan.tensors.size(); ++i) {
    const TensorDescription& tensor = plan.tensors[i];
    if (!tensor.named && !shown[i] && !mentioned.contains(tensor.name)) continue;
    rows.push_back({tensor.name, type_text(tensor), tensor.sharding,
                    tensor.local_shape ? fmt::format("holds [{}]", fmt::join(*tensor.local_shape, ", "))
                                       : "holds nothing"});
    if (!tensor.origin.empty()) rows.back().back() += "  from " + tensor.origin;
    for (size_t column = 0; column < widths.size(); ++column) {
      widths[column] = std::max(widths[column], rows.back()[column].size());
    }
  }
  std::vector<std::string> lines;
  lines.reserve(rows.size());
  // The compiler's views and copies of a tensor keep its name, and often all else that a row shows.
  std::set<std::array<std::string, 4>> printed;
  for (const auto& row : rows) {
    if (!printed.insert(row).second) continue;
    lines.push_back(fmt::format("  {:{}}  {:{}}  {:{}}  {}", row[0], widths[0], row[1], widths[1], row[2],
                                widths[2], row[3]));
  }
  return lines;
}

std::string part_text(const PlanDescription& plan, const CollectivePart& part) {
  const TensorDescription& result = plan.tensors[part.tensor];
  return fmt::format("{} to {}, receives {}", plan.tensors[result.operands[0]].sharding, result.sharding,
                     bytes_text(part.bytes_received));
}

/// `is_timed` is for a plan that communicates. In any other, the steps simply follow each other.
std::vector<std::string> step_lines(const PlanDescription& plan, const StepDescription& step, bool is_timed) {
  std::string head = step.label + ": ";
  if (step.kind == "kernel") {
    if (step.kernels > 1) head += fmt::format("{} kernels in one launch, ", step.kernels);
    head += fmt::format("grid {}, block {}, ", fmt::join(step.grid, "x"), fmt::join(step.block, "x"));
    if (step.shared_bytes > 0) head += bytes_text(step.shared_bytes) + " shared, ";
    if (step.exchanges > 0)
      head += fmt::format("{} exchange{} with its peers, ", step.exchanges, step.exchanges > 1 ? "s" : "");
  } else if (step.parts.size() == 1) {
    head += part_text(plan, step.parts[0]) + ", ";
  } else if (step.bytes_received) {
    head += fmt::format("{} parts in one launch, receives {}, ", step.parts.size(),
                        bytes_text(*step.bytes_received));
  }
  std::vector<std::string> lines{head + "estimated " + seconds_text(step.estimated_seconds)};
  for (const std::string& origin : step.origins) lines.push_back("  from " + origin);
  if (is_timed) {
    lines.push_back(fmt::format("  {}, predicted from {} to {}", stream_text(step),
                                seconds_text(step.predicted_start), seconds_text(step.predicted_end)));
  }
  if (step.exposed_seconds > 0)
    lines.push_back(
        fmt::format("  exposed for {}: {}", seconds_text(step.exposed_seconds), step.exposed_reason));
  if (step.parts.size() > 1 || step.kind == "kernel") {
    for (const CollectivePart& part : step.parts) {
      const TensorDescription& result = plan.tensors[part.tensor];
      lines.push_back(fmt::format("  {} of {}: {}", result.op, result.name, part_text(plan, part)));
    }
  }
  for (const TensorUse& use : step.tensors) {
    const std::string subject =
        fmt::format("  {} {} ({})", use.written ? "writes" : "reads ", use.name, bytes_text(use.local_bytes));
    if (use.accesses.empty()) lines.push_back(subject);
    for (const AccessDescription& access : use.accesses) {
      const std::string line =
          fmt::format("{}: width {} of {}. {}", subject, access.width, access.limit, access.reason);
      if (line != lines.back()) lines.push_back(line);
    }
  }
  if (step.accesses_proved) {
    lines.push_back(fmt::format("  moves {}; {:.0f}% of its accesses are proved in bounds",
                                bytes_text(step.bytes_moved), std::floor(100 * *step.accesses_proved)));
  }
  if (step.coalescing) {
    lines.push_back(fmt::format("  counted by the emulator: coalescing {:.3f}, {} bank conflicts",
                                *step.coalescing, step.bank_conflicts.value_or(0)));
  }
  return lines;
}

std::string network_text(const LinkModel& links) {
  const bool published_rates = cost::uses_published_bandwidth(links),
             published_latencies = cost::uses_published_latency(links);
  const std::string inside =
      published_rates && published_latencies
          ? "published H100 times"
          : fmt::format(
                "{} and {}",
                published_rates ? "published H100 rates"
                                : fmt::format("{:g} GB/s", links.intra_node_bandwidth / 1e9),
                published_latencies ? "published H100 latencies" : seconds_text(links.intra_node_latency));
  return fmt::format(
      "  and nodes of {} ranks: {} inside one, {:g} GB/s and {} between them{}", links.ranks_per_node, inside,
      links.inter_node_bandwidth / 1e9, seconds_text(links.inter_node_latency),
      links.collectives.empty()
          ? ""
          : fmt::format(", except where the {} given table(s) apply", links.collectives.size()));
}

}  // namespace

std::string to_text(const PlanDescription& plan) {
  std::string text;
  const auto add = [&](const std::string& line) { text += printable(line) + "\n"; };
  std::string sizes;
  for (const auto& [name, value] : plan.sizes) sizes += fmt::format(", {}={}", name, value);
  add(fmt::format("rank {} of {}, {}{}", plan.rank, plan.world_size, plan.arch, sizes));
  for (const std::string& note : plan.notes) add("note: " + note);
  std::ranges::for_each(tensor_lines(plan), add);
  const bool communicates = std::ranges::any_of(plan.steps, report::communicates);
  for (const StepDescription& step : plan.steps)
    std::ranges::for_each(step_lines(plan, step, communicates), add);
  add(fmt::format("workspace {}, peak memory {}, estimated {}", bytes_text(plan.workspace_bytes),
                  bytes_text(plan.peak_bytes), seconds_text(plan.estimated_seconds)));
  if (communicates) {
    add(fmt::format(
        "  of that predicted time, {} ({:.1f}%) is exposed communication, and compute loses {} beside "
        "collectives",
        seconds_text(plan.exposed_seconds), 100 * plan.exposed_share(), seconds_text(plan.slowdown_seconds)));
  }
  const LinkModel& links = plan.links;
  add(fmt::format("estimates assume: memory {:g} GB/s, launch {}, matmul {:g} TFLOP/s",
                  links.memory_bandwidth / 1e9, seconds_text(links.launch_latency),
                  links.matmul_flops / 1e12));
  if (plan.world_size > 1) add(network_text(links));
  return text;
}

}  // namespace meshfuse
