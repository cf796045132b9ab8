#pragma once

#include <cstdio>
#include <string>

namespace meshfuse::command {

/// Prints a message for people, and ends its line. Control characters, which a user's names may hold,
/// become '?'. A failure only marks the stream, so that this can report other failures.
void print_message(std::FILE* stream, std::string text);

/// Refuses if anything written to standard output has been lost.
void flush_standard_output();

}  // namespace meshfuse::command
