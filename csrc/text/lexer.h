#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "support/check.h"

namespace meshfuse::text {

/// Both count from 1; a column is a character, not a byte.
struct Position {
  int line = 1;
  int column = 1;
};

/// An error that knows its place. The reader adds the file's name.
struct SourceError : Error {
  SourceError(Position where, const std::string& message) : Error(message), position(where) {}
  Position position;
};

template <typename... Args>
[[noreturn]] void fail_at(Position position, fmt::format_string<Args...> message, Args&&... args) {
  throw SourceError(position, fmt::format(message, std::forward<Args>(args)...));
}

struct Token {
  enum class Kind : std::uint8_t { Name, Number, String, Symbol, LineEnd, FileEnd };
  Kind kind = Kind::FileEnd;
  std::string_view text;
  Position position;

  bool is(std::string_view symbol) const { return kind == Kind::Symbol && text == symbol; }
  bool ends_statement() const { return kind == Kind::LineEnd || kind == Kind::FileEnd; }
};

/// Cuts program text into tokens. As in Python, a line does not end inside brackets.
class Lexer {
 public:
  explicit Lexer(std::string_view text);
  Token next();

 private:
  char at(size_t ahead = 0) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }
  size_t line_end_length(size_t ahead = 0) const;
  void advance(size_t bytes);
  void skip_line_end();
  void skip_blanks();
  Token take(Token::Kind kind, size_t bytes);
  size_t number_length() const;
  size_t string_length() const;
  [[noreturn]] void refuse_character() const;

  std::string_view rest_;
  Position position_;
  int open_brackets_ = 0;
};

/// The bytes of the name that `text` starts with; 0 if there is none.
size_t name_length(std::string_view text);

}  // namespace meshfuse::text
