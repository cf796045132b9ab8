#include <algorithm>
#include <nlohmann/json.hpp>

#include "meshfuse/plan_description.h"
#include "report/timeline.h"
#include "support/check.h"

namespace meshfuse {
namespace {

using Json = nlohmann::json;

template <typename T>
void set_if_known(Json& object, const char* key, const std::optional<T>& value) {
  if (value) object[key] = *value;
}

/// By name, so a tensor that is both read and written has one entry.
Json tensor_uses_json(const StepDescription& step) {
  Json all = Json::object();
  for (const TensorUse& use : step.tensors) {
    Json& entry = all[use.name];
    entry["local_bytes"] = use.local_bytes;
    entry[use.written ? "written" : "read"] = true;
    entry["bytes_moved"] = entry.value("bytes_moved", std::int64_t{0}) + use.bytes_moved;
    if (!use.accesses.empty())
      entry["vector_width"] = std::min(use.vector_width, entry.value("vector_width", use.vector_width));
    if (use.counted_bytes) entry["bytes"] = entry.value("bytes", std::int64_t{0}) + *use.counted_bytes;
    for (const AccessDescription& access : use.accesses) {
      entry["accesses"].push_back({{"kind", access.is_store ? "store" : "load"},
                                   {"projected_extent", access.projected_extent},
                                   {"width", access.width},
                                   {"limit", access.limit},
                                   {"reason", access.reason}});
    }
  }
  for (Json& entry : all) {
    if (step.kind == "kernel" && !entry.contains("vector_width")) entry["vector_width"] = 1;
  }
  return all;
}

Json step_json(const PlanDescription& plan, const StepDescription& step) {
  Json json{{"id", step.id},
            {"kind", step.kind},
            {"stream", step.stream},
            {"after", step.after},
            {"bytes_moved", step.bytes_moved},
            {"flops", step.flops},
            {"estimated_seconds", step.estimated_seconds},
            {"predicted_start", step.predicted_start},
            {"predicted_end", step.predicted_end},
            {"tensors", tensor_uses_json(step)}};
  if (step.kind == "kernel") {
    json.update({{"name", step.kernel_name},
                 {"scheduler", step.scheduler},
                 {"kernels", step.kernels},
                 {"grid", step.grid},
                 {"block", step.block},
                 {"shared_bytes", step.shared_bytes}});
  }
  if (!step.origins.empty()) json["origins"] = step.origins;
  if (step.exchanges > 0) json["exchanges"] = step.exchanges;
  if (report::communicates(step)) json["exposed_seconds"] = step.exposed_seconds;
  if (!step.exposed_reason.empty()) json["exposed_reason"] = step.exposed_reason;
  for (const CollectivePart& part : step.parts) {
    const TensorDescription& result = plan.tensors[part.tensor];
    json["parts"].push_back(
        {{"name", result.name}, {"kind", result.op}, {"bytes_received", part.bytes_received}});
  }
  set_if_known(json, "measured_start", step.measured_start);
  set_if_known(json, "measured_seconds", step.measured_seconds);
  set_if_known(json, "accesses_proved", step.accesses_proved);
  set_if_known(json, "coalescing", step.coalescing);
  set_if_known(json, "bank_conflicts", step.bank_conflicts);
  set_if_known(json, "bytes_received", step.bytes_received);
  return json;
}

Json rank_json(const PlanDescription& plan) {
  Json json{{"rank", plan.rank},
            {"arch", plan.arch},
            {"sizes", Json::object()},
            {"workspace_bytes", plan.workspace_bytes},
            {"peak_bytes", plan.peak_bytes},
            {"estimated_seconds", plan.estimated_seconds},
            {"exposed_seconds", plan.exposed_seconds},
            {"exposed_share", plan.exposed_share()},
            {"slowdown_seconds", plan.slowdown_seconds},
            {"link_model", Json::parse(write_link_model(plan.links))},
            {"tensors", Json::array()},
            {"steps", Json::array()}};
  if (!plan.notes.empty()) json["notes"] = plan.notes;
  for (const auto& [name, value] : plan.sizes) json["sizes"][name] = value;
  for (const TensorDescription& tensor : plan.tensors) {
    if (!tensor.named) continue;
    Json entry{{"name", tensor.name},
               {"dtype", name_of(tensor.dtype)},
               {"shape", tensor.shape},
               {"sharding", tensor.sharding}};
    if (!tensor.origin.empty()) entry["origin"] = tensor.origin;
    set_if_known(entry, "local_shape", tensor.local_shape);
    json["tensors"].push_back(std::move(entry));
  }
  for (const StepDescription& step : plan.steps) json["steps"].push_back(step_json(plan, step));
  return json;
}

std::string report_text(Json ranks) {
  return Json{{"ranks", std::move(ranks)}}.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace

std::string to_json(std::span<const PlanDescription> ranks) {
  Json all = Json::array();
  for (const PlanDescription& plan : ranks) all.push_back(rank_json(plan));
  return report_text(std::move(all));
}

std::string merge_json_reports(std::span<const std::string> reports) {
  Json all = Json::array();
  try {
    for (const std::string& text : reports) {
      Json report = Json::parse(text);
      for (Json& rank : report.at("ranks")) all.push_back(std::move(rank));
    }
  } catch (const Json::exception& error) {
    fail("cannot merge a report: {}", error.what());
  }
  return report_text(std::move(all));
}

}  // namespace meshfuse
