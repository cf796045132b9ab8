// Timelines in Chrome's Trace Event Format, which Perfetto opens.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "meshfuse/plan_description.h"
#include "report/timeline.h"
#include "support/check.h"

namespace meshfuse {
namespace {

using Json = nlohmann::json;

/// In whole nanoseconds, which is what Perfetto keeps. It drops a slice that starts inside the one before.
struct TraceSlice {
  double start = 0, end = 0;
};

std::vector<TraceSlice> slices_of(const PlanDescription& plan, bool measured) {
  std::vector<TraceSlice> slices;
  std::map<int, double> stream_ends;
  for (const StepDescription& step : plan.steps) {
    if (measured && !(step.measured_start && step.measured_seconds))
      fail("a measured trace needs the result of `profile`, and rank {}'s {} has no times", plan.rank,
           step.label);
    const double start = measured ? *step.measured_start : step.predicted_start;
    const double end = measured ? start + *step.measured_seconds : step.predicted_end;
    double& stream_end = stream_ends[step.stream];
    const double first = std::max(stream_end, std::round(start * 1e9));
    stream_end = std::max(first, std::round(end * 1e9));
    slices.push_back({first, stream_end});
  }
  return slices;
}

/// A kernel's own name says little, so its results go with it.
std::string slice_name(const StepDescription& step) {
  if (step.kind != "kernel") return step.label;
  std::vector<std::string_view> results;
  for (const TensorUse& use : step.tensors) {
    if (use.written) results.push_back(use.name);
  }
  return fmt::format("{}: {}", step.label, fmt::join(results, ", "));
}

Json slice_details(const StepDescription& step, bool measured) {
  Json details{{"step", step.id},
               {"kind", step.kind},
               {"after", step.after},
               {"bytes_moved", step.bytes_moved},
               {"predicted_microseconds_alone", step.estimated_seconds * 1e6}};
  for (const TensorUse& use : step.tensors) details[use.written ? "writes" : "reads"].push_back(use.name);
  if (!step.origins.empty()) details["origins"] = step.origins;
  if (step.flops > 0) details["flops"] = step.flops;
  if (step.bytes_received) details["bytes_received"] = *step.bytes_received;
  if (!measured && step.exposed_seconds > 0) {
    details["exposed_microseconds"] = step.exposed_seconds * 1e6;
    details["exposed_reason"] = step.exposed_reason;
  }
  return details;
}

void add_rank_events(const PlanDescription& plan, bool measured, Json& events) {
  // Perfetto takes id 0 for the idle task, and wants all threads' ids to differ from each other and from
  // those of processes.
  constexpr int64_t kFirstThread = 1 << 24, kThreadsARank = 8;
  const int process = plan.rank + 1;
  const auto event = [&](const char* phase, int stream, const std::string& name, const Json& rest) {
    Json made{{"ph", phase},
              {"pid", process},
              {"tid", kFirstThread + plan.rank * kThreadsARank + stream},
              {"name", name}};
    made.update(rest);
    events.push_back(std::move(made));
  };
  const char* source = !measured       ? "predicted"
                       : plan.emulated ? "measured on the emulator, which says nothing of a GPU"
                                       : "measured";
  event("M", 0, "process_name", {{"args", {{"name", fmt::format("rank {} ({})", plan.rank, source)}}}});
  event("M", 0, "process_sort_index", {{"args", {{"sort_index", plan.rank}}}});
  int streams = 1;
  for (const StepDescription& step : plan.steps) streams = std::max(streams, step.stream + 1);
  for (int stream = 0; stream < streams; ++stream) {
    const std::string name =
        fmt::format("stream {} ({})", stream, stream == 0 ? "the caller's" : "communication");
    event("M", stream, "thread_name", {{"args", {{"name", name}}}});
  }

  const std::vector<TraceSlice> slices = slices_of(plan, measured);
  const auto middle_of = [&](int id) { return (slices[id].start + slices[id].end) / 2e3; };
  int64_t arrow = int64_t{plan.rank} << 32;
  for (const StepDescription& step : plan.steps) {
    const TraceSlice& slice = slices[step.id];
    event("X", step.stream, slice_name(step),
          {{"cat", report::communicates(step) ? "communication" : "compute"},
           {"ts", slice.start / 1e3},
           {"dur", (slice.end - slice.start) / 1e3},
           {"args", slice_details(step, measured)}});
    // Each end of an arrow belongs to the slice that is open at its time.
    for (const int awaited : step.after) {
      ++arrow;
      event("s", plan.steps[awaited].stream, "wait",
            {{"cat", "wait"}, {"id", arrow}, {"ts", middle_of(awaited)}});
      event("f", step.stream, "wait",
            {{"cat", "wait"}, {"id", arrow}, {"ts", middle_of(step.id)}, {"bp", "e"}});
    }
  }
}

/// An event a line, so that the file can be searched and compared.
std::string trace_text(const Json& events) {
  std::vector<std::string> lines;
  for (const Json& event : events)
    lines.push_back(event.dump(-1, ' ', false, Json::error_handler_t::replace));
  return fmt::format("{{\"traceEvents\": [\n{}\n]}}\n", fmt::join(lines, ",\n"));
}

std::string trace_of(std::span<const PlanDescription> ranks, bool measured) {
  Json events = Json::array();
  for (const PlanDescription& plan : ranks) add_rank_events(plan, measured, events);
  return trace_text(events);
}

}  // namespace

std::string to_predicted_trace(std::span<const PlanDescription> ranks) { return trace_of(ranks, false); }
std::string to_measured_trace(std::span<const PlanDescription> ranks) { return trace_of(ranks, true); }

std::string merge_traces(std::span<const std::string> traces) {
  Json events = Json::array();
  try {
    for (const std::string& text : traces) {
      Json trace = Json::parse(text);
      for (Json& event : trace.at("traceEvents")) events.push_back(std::move(event));
    }
  } catch (const Json::exception& error) {
    fail("cannot merge a trace: {}", error.what());
  }
  return trace_text(events);
}

}  // namespace meshfuse
