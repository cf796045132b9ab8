#include "report/plan_phrases.h"

#include <fmt/format.h>

#include <algorithm>

namespace meshfuse::report {

std::string printable(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c == 0x7f; }, '?');
  return text;
}

std::string type_text(const TensorDescription& tensor) {
  return fmt::format("{}[{}]", name_of(tensor.dtype), fmt::join(tensor.shape, ", "));
}

std::string stream_text(const StepDescription& step) {
  return fmt::format("on stream {}{}{}", step.stream, step.after.empty() ? "" : " after step ",
                     fmt::join(step.after, ", "));
}

}  // namespace meshfuse::report
