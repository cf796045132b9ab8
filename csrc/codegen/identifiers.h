#pragma once

#include <string>
#include <string_view>
#include <unordered_set>

namespace meshfuse::codegen {

/// Turns any text into distinct C identifiers. This is the only way a user's name reaches a kernel.
class Identifiers {
 public:
  /// `suffix` keeps the name clear of keywords and of the prelude's.
  std::string fresh(std::string_view text, std::string_view suffix);

 private:
  std::unordered_set<std::string> taken_;
};

}  // namespace meshfuse::codegen
