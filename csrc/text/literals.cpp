#include "text/literals.h"

#include <charconv>
#include <cmath>
#include <limits>

namespace meshfuse::text {
namespace {

template <typename T, typename... Base>
std::errc parse_whole(std::string_view digits, T& value, Base... base) {
  const auto result = std::from_chars(digits.data(), digits.data() + digits.size(), value, base...);
  return result.ptr == digits.data() + digits.size() ? result.ec : std::errc::invalid_argument;
}

}  // namespace

Number read_number(const Token& token) {
  std::string digits(token.text);
  std::erase(digits, '_');
  const bool hexadecimal = digits.starts_with("0x") || digits.starts_with("0X");
  const bool is_real = !hexadecimal && digits.find_first_of(".eE") != std::string::npos;
  double real = 0;
  std::int64_t integer = 0;
  const std::errc status = is_real ? parse_whole(digits, real)
                                   : parse_whole(std::string_view(digits).substr(hexadecimal ? 2 : 0),
                                                 integer, hexadecimal ? 16 : 10);
  if (status == std::errc::result_out_of_range)
    fail_at(token.position, "{:.40} does not fit 64 bits", token.text);
  if (status != std::errc()) fail_at(token.position, "{:.40} is not a number", token.text);
  return is_real ? Number(real) : Number(integer);
}

std::string read_string(const Token& token) {
  const std::string_view inside = token.text.substr(1, token.text.size() - 2);
  std::string bytes;
  for (size_t i = 0; i < inside.size(); ++i) {
    if (inside[i] != '\\') {
      bytes += inside[i];
      continue;
    }
    const char escape = inside[++i];
    unsigned char code = 0;
    if (escape == '\\' || escape == '"' || escape == '\'') {
      bytes += escape;
    } else if (escape == 'x' && i + 2 < inside.size() &&
               parse_whole(inside.substr(i + 1, 2), code, 16) == std::errc()) {
      bytes += static_cast<char>(code);
      i += 2;
    } else {
      fail_at(token.position, R"(a string knows only the escapes \\, \", \' and \xNN)");
    }
  }
  return bytes;
}

std::string write_number(const Number& value) {
  if (const auto* truth = std::get_if<bool>(&value)) return *truth ? "True" : "False";
  if (const auto* integer = std::get_if<std::int64_t>(&value)) {
    // The least integer has no literal, since its magnitude does not fit.
    return *integer == std::numeric_limits<std::int64_t>::min() ? fmt::format("({} - 1)", *integer + 1)
                                                                : std::to_string(*integer);
  }
  const double real = std::get<double>(value);
  const std::string shortest = fmt::format("{}", real);
  return std::isfinite(real) && shortest.find_first_of(".e") == std::string::npos ? shortest + ".0"
                                                                                  : shortest;
}

std::string write_string(std::string_view bytes) {
  std::string text = "\"";
  for (const char c : bytes) {
    if (c == '"' || c == '\\') text += '\\';
    text +=
        c >= ' ' && c <= '~' ? std::string(1, c) : fmt::format("\\x{:02x}", static_cast<unsigned char>(c));
  }
  return text + '"';
}

}  // namespace meshfuse::text
