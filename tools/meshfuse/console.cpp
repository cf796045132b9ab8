#include "console.h"

#include <algorithm>

#include "refuse.h"

namespace meshfuse::command {

void print_message(std::FILE* stream, std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char c) { return (c < ' ' && c != '\n' && c != '\t') || c == 0x7f; }, '?');
  if (!text.ends_with('\n')) text += '\n';
  std::fwrite(text.data(), 1, text.size(), stream);
}

void flush_standard_output() {
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) refuse_file("write", "standard output");
}

}  // namespace meshfuse::command
