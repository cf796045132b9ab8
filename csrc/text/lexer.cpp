#include "text/lexer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace meshfuse::text {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

constexpr auto kOperatorsOnlyInPython =
    std::to_array<std::pair<std::string_view, std::string_view>>({{"==", "eq"},
                                                                  {"!=", "ne"},
                                                                  {"<=", "le"},
                                                                  {">=", "ge"},
                                                                  {"<<", "bitwise_left_shift"},
                                                                  {">>", "bitwise_right_shift"},
                                                                  {"<", "lt"},
                                                                  {">", "gt"},
                                                                  {"@", "matmul"},
                                                                  {"&", "bitwise_and"},
                                                                  {"|", "bitwise_or"},
                                                                  {"^", "bitwise_xor"},
                                                                  {"~", "bitwise_not"}});

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_ascii_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }
bool is_continuation_byte(char c) { return (static_cast<unsigned char>(c) & 0xC0) == 0x80; }

struct Character {
  char32_t code = 0;
  size_t bytes = 0;  ///< 0 where `text` does not start with UTF-8 beyond ASCII
};

Character wide_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.empty() ? '\0' : text[0]);
  const auto bytes = static_cast<size_t>(std::countl_one(lead));
  if (bytes < 2 || bytes > 4 || bytes > text.size()) return {};
  char32_t code = lead & (0x7FU >> bytes);
  for (const char c : text.substr(1, bytes - 1)) {
    if (!is_continuation_byte(c)) return {};
    code = (code << 6) | (static_cast<unsigned char>(c) & 0x3FU);
  }
  const char32_t least = bytes == 2 ? 0x80 : 1U << (5 * bytes - 4);
  return code < least ? Character{} : Character{code, bytes};
}

/// The world's scripts, without the blocks of spaces, dashes and quotes that word processors put in.
bool is_wide_letter(char32_t code) {
  return (code >= 0xC0 && code < 0x2000 && code != 0xD7 && code != 0xF7) || (code >= 0x3040 && code < 0xD800);
}

}  // namespace

size_t name_length(std::string_view text) {
  size_t length = 0;
  while (length < text.size()) {
    if (is_ascii_letter(text[length]) || (length > 0 && is_digit(text[length]))) {
      ++length;
    } else if (const Character wide = wide_character(text.substr(length)); is_wide_letter(wide.code)) {
      length += wide.bytes;
    } else {
      break;
    }
  }
  return length;
}

Lexer::Lexer(std::string_view text) : rest_(text) {
  if (rest_.starts_with(kByteOrderMark)) rest_.remove_prefix(kByteOrderMark.size());
}

Token Lexer::next() {
  skip_blanks();
  if (rest_.empty()) return take(Token::Kind::FileEnd, 0);
  if (line_end_length() > 0) {
    const Token token = take(Token::Kind::LineEnd, 0);
    skip_line_end();
    return token;
  }
  if (const size_t length = name_length(rest_)) return take(Token::Kind::Name, length);
  if (is_digit(at()) || (at() == '.' && is_digit(at(1)))) return take(Token::Kind::Number, number_length());
  if (at() == '"' || at() == '\'') return take(Token::Kind::String, string_length());
  if (rest_.starts_with("//") || rest_.starts_with("**")) return take(Token::Kind::Symbol, 2);
  for (const auto& [symbol, op] : kOperatorsOnlyInPython) {
    if (rest_.starts_with(symbol)) fail_at(position_, "there is no operator {}; use {}(...)", symbol, op);
  }
  if (std::string_view("()[]+-*/%,=.").find(at()) == std::string_view::npos) refuse_character();
  if (at() == '(' || at() == '[') ++open_brackets_;
  if (at() == ')' || at() == ']') --open_brackets_;
  return take(Token::Kind::Symbol, 1);
}

size_t Lexer::line_end_length(size_t ahead) const {
  if (at(ahead) == '\r') return at(ahead + 1) == '\n' ? 2 : 1;
  return at(ahead) == '\n' ? 1 : 0;
}

void Lexer::advance(size_t bytes) {
  position_.column +=
      static_cast<int>(bytes - std::ranges::count_if(rest_.substr(0, bytes), is_continuation_byte));
  rest_.remove_prefix(bytes);
}

void Lexer::skip_line_end() {
  rest_.remove_prefix(line_end_length());
  position_ = {position_.line + 1, 1};
}

void Lexer::skip_blanks() {
  while (true) {
    if (at() == ' ' || at() == '\t' || at() == '\f') {
      advance(1);
    } else if (at() == '#') {
      advance(std::min(rest_.find_first_of("\r\n"), rest_.size()));
    } else if (at() == '\\' && line_end_length(1) > 0) {
      advance(1);
      skip_line_end();
    } else if (open_brackets_ > 0 && line_end_length() > 0) {
      skip_line_end();
    } else {
      return;
    }
  }
}

Token Lexer::take(Token::Kind kind, size_t bytes) {
  const Token token{kind, rest_.substr(0, bytes), position_};
  advance(bytes);
  return token;
}

/// Takes in trailing letters too, so that "4k" is one bad number.
size_t Lexer::number_length() const {
  const bool hexadecimal = at(1) == 'x' || at(1) == 'X';
  size_t length = 1;
  const auto is_exponent_sign = [&] {
    return !hexadecimal && (at(length) == '-' || at(length) == '+') &&
           (at(length - 1) == 'e' || at(length - 1) == 'E');
  };
  while (is_digit(at(length)) || is_ascii_letter(at(length)) || at(length) == '.' || is_exponent_sign())
    ++length;
  return length;
}

size_t Lexer::string_length() const {
  for (size_t length = 1; length < rest_.size() && line_end_length(length) == 0; ++length) {
    if (at(length) == at()) return length + 1;
    if (at(length) == '\\') ++length;
  }
  fail_at(position_, "this string is never closed");
}

void Lexer::refuse_character() const {
  const auto byte = static_cast<unsigned char>(at());
  if (byte > ' ' && byte < 0x7F) fail_at(position_, "unexpected character '{}'", at());
  if (const Character wide = wide_character(rest_); wide.bytes > 0) {
    fail_at(position_, "unexpected character U+{:04X}; outside comments, use plain spaces, signs and quotes",
            static_cast<unsigned>(wide.code));
  }
  fail_at(position_, "unexpected byte 0x{:02X}; a program file is UTF-8 text", byte);
}

}  // namespace meshfuse::text
