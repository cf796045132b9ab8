#include <fmt/format.h>

#include <algorithm>

#include "meshfuse/plan_description.h"
#include "report/plan_phrases.h"

namespace meshfuse {
namespace {

using report::printable;
using report::stream_text;
using report::type_text;

std::string dot_label(std::initializer_list<std::string> lines) {
  std::string label;
  for (const std::string& line : lines) {
    if (!label.empty()) label += "\\n";
    for (const char c : printable(line)) {
      if (c == '"' || c == '\\') label += '\\';
      label += c;
      if (c == '&') label += "amp;";
    }
  }
  return "label=\"" + label + "\"";
}

}  // namespace

std::string to_dot(const PlanDescription& plan) {
  std::string text = "digraph plan {\n  node [shape=box];\n";
  std::vector<bool> drawn(plan.tensors.size());
  const auto draw = [&](size_t id, std::string_view indent) {
    if (drawn[id]) return;  // a tensor that several kernels compute appears in the first
    drawn[id] = true;
    const TensorDescription& tensor = plan.tensors[id];
    text += fmt::format("{}t{} [{}];\n", indent, id,
                        dot_label({tensor.name + " = " + tensor.op, type_text(tensor), tensor.sharding}));
  };
  const bool has_streams =
      std::ranges::any_of(plan.steps, [](const StepDescription& step) { return step.stream != 0; });
  for (const StepDescription& step : plan.steps) {
    text += fmt::format("  subgraph cluster_{} {{\n    {};\n    style={};\n", step.id,
                        has_streams ? dot_label({step.label, stream_text(step)}) : dot_label({step.label}),
                        step.bytes_received ? "dashed" : "solid");
    for (const int id : step.computes) draw(id, "    ");
    text += "  }\n";
  }
  for (size_t id = 0; id < plan.tensors.size(); ++id) {
    draw(id, "  ");
    for (const int operand : plan.tensors[id].operands) text += fmt::format("  t{} -> t{};\n", operand, id);
  }
  return text + "}\n";
}

}  // namespace meshfuse
