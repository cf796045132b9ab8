#include "runtime/rank_agreement.h"

#include <fmt/format.h>

#include "report/options_text.h"
#include "support/check.h"
#include "support/environment.h"
#include "text/writer.h"

namespace meshfuse {
namespace {

/// Without the scalars' defaults, which may differ among ranks, as seeds do.
std::string text_that_ranks_share(const compile::Program& program) {
  text::CallFacts facts;
  for (const ir::ScalarDeclaration& scalar : program.graph().scalars) {
    facts.scalars[scalar.name] =
        std::visit([](auto v) -> Number { return decltype(v){}; }, scalar.default_value);
  }
  return fmt::format("{}strict_communication = {}\n", text::write_repro(program.fusion(), facts),
                     program.options().strict_communication);
}

/// The line of `text` that holds position `at`.
std::string_view line_around(std::string_view text, size_t at) {
  const size_t start = text.substr(0, at).rfind('\n') + 1;  // 0 where there is none
  return text.substr(start, text.find('\n', start) - start);
}

bool check_ranks_flag() {
  const std::string flag = environment("MESHFUSE_CHECK_RANKS");
  return !flag.empty() && flag != "0";
}

}  // namespace

RankAgreement::RankAgreement(const compile::Program& program, Communicator communicator, bool every_call)
    : program_(program),
      communicator_(std::move(communicator)),
      every_call_(every_call || check_ranks_flag()),
      program_text_(text_that_ranks_share(program)),
      options_text_(report::option_lines(program.options())) {}

void RankAgreement::check(const compile::Signature& signature) {
  const auto sizes = std::span(signature.values).first(program_.dims().size());
  if (!needs_comparing(sizes)) return;
  const std::scoped_lock comparing(comparing_);
  if (!needs_comparing(sizes)) return;  // another thread has just done it

  std::vector<std::string> lines;
  for (const auto& [name, value] : program_.named_sizes(sizes))
    lines.push_back(fmt::format("{} = {}", name, value));
  const std::string sizes_text = fmt::to_string(fmt::join(lines, "\n"));
  const std::string what =
      fmt::format("the check that all ranks run this program with the sizes [{}]", fmt::join(lines, ", "));
  const std::hash<std::string> hash;
  const std::string digest =
      fmt::format("{:016x}{:016x}{}", hash(program_text_), hash(options_text_), sizes_text);
  const std::vector<std::string> digests = exchange(digest, what);
  if (std::ranges::count(digests, digest) != std::ssize(digests)) {
    compare_lines(program_text_, "the program", what);
    compare_lines(options_text_, "an option", what);
    compare_lines(sizes_text, "a size", what);
  }
  const std::scoped_lock lock(mutex_);
  agreed_.add(sizes);
}

bool RankAgreement::needs_comparing(std::span<const int64_t> sizes) {
  const std::scoped_lock lock(mutex_);
  return every_call_ || !agreed_.contains(sizes);
}

void RankAgreement::compare_lines(const std::string& text, std::string_view subject,
                                  const std::string& what) const {
  const std::vector<std::string> texts = exchange(text, what);
  for (size_t rank = 1; rank < texts.size(); ++rank) {
    if (texts[rank] == texts[0]) continue;
    const size_t at = std::ranges::mismatch(texts[0], texts[rank]).in1 - texts[0].begin();
    fail("the ranks disagree on {}: rank 0 has `{}` where rank {} has `{}`", subject,
         line_around(texts[0], at), rank, line_around(texts[rank], at));
  }
}

std::vector<std::string> RankAgreement::exchange(const std::string& text, const std::string& what) const {
  try {
    return communicator_.all_gather_host(text, what);
  } catch (const std::exception& error) {
    communicator_.abort(error.what());
    throw;
  }
}

}  // namespace meshfuse
