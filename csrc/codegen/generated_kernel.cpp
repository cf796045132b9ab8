#include "codegen/generated_kernel.h"

#include <algorithm>
#include <cctype>

namespace meshfuse::codegen {

std::string GeneratedKernel::readable_function() const {
  const auto is_in_word = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  std::string text;
  for (auto at = source.begin() + static_cast<std::ptrdiff_t>(function_start); at != source.end();) {
    const auto end = std::max(std::find_if_not(at, source.end(), is_in_word), at + 1);
    const std::string word(at, end);
    const auto readable = readable_names.find(word);
    text += readable != readable_names.end() ? readable->second : word;
    at = end;
  }
  return text;
}

}  // namespace meshfuse::codegen
