#include "codegen/identifiers.h"

namespace meshfuse::codegen {

std::string Identifiers::fresh(std::string_view text, std::string_view suffix) {
  constexpr size_t kMaxLength = 40;
  std::string stem;
  for (const char c : text.substr(0, kMaxLength)) {
    const bool is_letter = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
    if (is_letter || (!stem.empty() && c >= '0' && c <= '9')) {
      stem += c;
    } else if (!stem.empty() && stem.back() != '_') {
      stem += '_';
    }
  }
  while (!stem.empty() && stem.back() == '_') stem.pop_back();
  stem = (stem.empty() ? "t" : stem) + std::string(suffix);
  std::string name = stem;
  for (int count = 2; !taken_.insert(name).second; ++count) name = stem + std::to_string(count);
  return name;
}

}  // namespace meshfuse::codegen
