#include <array>
#include <cerrno>
#include <fstream>
#include <system_error>

#include "ops/access.h"
#include "text/parser.h"
#include "text/suggestion.h"

namespace meshfuse {
namespace {

constexpr size_t kMaxProgramBytes = size_t{16} << 20;

void check_defaults_are_used(const Fusion& fusion, const ReadOptions& options) {
  const SizeValues sizes = fusion.default_sizes();
  const ScalarValues scalars = fusion.default_scalars();
  for (const auto& [name, unused] : options.defaults) {
    if (sizes.contains(name) || scalars.contains(name)) continue;
    std::vector<std::string_view> known;
    for (const auto& entry : sizes) known.emplace_back(entry.first);
    for (const auto& entry : scalars) known.emplace_back(entry.first);
    fail("{} has no dim or scalar named '{}'{}", options.file_name, name, text::suggestion(name, known));
  }
}

}  // namespace

Fusion read_program(std::string_view text, const ReadOptions& options) {
  if (text.size() > kMaxProgramBytes)
    fail("{} is past the limit of {} MiB for a program", options.file_name, kMaxProgramBytes >> 20);
  text::Program program{options};
  try {
    const text::Position end = text::run_statements(text, program);
    if (program.fusion.outputs().empty())
      text::fail_at(end, "the program has no output; name one with output(y)");
  } catch (const text::SourceError& error) {
    fail("{}:{}:{}: error: {}", options.file_name, error.position.line, error.position.column, error.what());
  }
  check_defaults_are_used(program.fusion, options);
  program.fusion.set_origin({});
  ops::Access::builder(program.fusion).is_program_file = true;
  return std::move(program.fusion);
}

Fusion read_program_file(const std::string& path, const ScalarValues& defaults,
                         const std::vector<ExternalOp>& external_ops) {
  std::ifstream file(path, std::ios::binary);
  std::string text;
  std::array<char, 1 << 14> block{};
  while (file && text.size() <= kMaxProgramBytes) {
    file.read(block.data(), block.size());
    text.append(block.data(), file.gcount());
  }
  if (!file && !file.eof()) fail("cannot read {}: {}", path, std::generic_category().message(errno));
  return read_program(text, {path, defaults, external_ops});
}

}  // namespace meshfuse
