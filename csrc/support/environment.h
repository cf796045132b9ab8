#pragma once

#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace meshfuse {

/// The variable's value; empty if it is unset.
std::string environment(const char* name);
/// The folders in a variable such as PATH.
std::vector<std::string> search_path(const char* name);

/// Nothing unless all of `text` is a number that `T` can hold.
template <typename T>
std::optional<T> parse_number(std::string_view text) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

}  // namespace meshfuse
