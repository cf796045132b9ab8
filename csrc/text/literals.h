#pragma once

#include <string>
#include <string_view>

#include "meshfuse/dtype.h"
#include "text/lexer.h"

// Numbers and strings, from tokens and back to text.
namespace meshfuse::text {

Number read_number(const Token& token);
std::string read_string(const Token& token);

std::string write_number(const Number& value);
/// Printable ASCII only, whatever the bytes are.
std::string write_string(std::string_view bytes);

}  // namespace meshfuse::text
