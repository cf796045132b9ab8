#include "codegen/prelude.h"

#include <algorithm>
#include <initializer_list>

namespace meshfuse {

namespace embedded {
std::string_view prelude_core();
std::string_view prelude_narrow_floats();
std::string_view prelude_math();
std::string_view prelude_reductions();
std::string_view prelude_random();
}  // namespace embedded

std::string prelude_for(std::string_view body) {
  const auto mentions = [&](std::initializer_list<std::string_view> words) {
    return std::ranges::any_of(
        words, [&](std::string_view word) { return body.find(word) != std::string_view::npos; });
  };
  const bool reduces = mentions({"combine_", "add_lanes_"});
  std::string text(embedded::prelude_core());
  const auto include_if = [&](bool needed, std::string_view part) {
    if (needed) text.append("\n").append(part);
  };
  include_if(mentions({"f16(", "_f8e"}), embedded::prelude_narrow_floats());
  include_if(reduces || mentions({"op::", "fast::"}), embedded::prelude_math());
  include_if(reduces, embedded::prelude_reductions());
  include_if(mentions({"random_uniform("}), embedded::prelude_random());
  return text + "\n";
}

}  // namespace meshfuse
