#include "fuzz/shrink.h"

#include <algorithm>
#include <cctype>
#include <set>
#include <vector>

#include "fuzz/draft.h"
#include "fuzz/external_ops.h"

namespace meshfuse::fuzz {
namespace {

/// Words, and the single characters between them.
using Tokens = std::vector<std::string>;
using Lines = std::vector<Tokens>;

Lines split_lines(const std::string& text) {
  const auto in_word = [](char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; };
  Lines lines(1);
  for (const char c : text) {
    Tokens& line = lines.back();
    if (c == '\n') {
      lines.emplace_back();
    } else if (!line.empty() && in_word(c) && in_word(line.back().back())) {
      line.back() += c;
    } else {
      line.emplace_back(1, c);
    }
  }
  std::erase(lines, Tokens{});
  return lines;
}

std::string join_lines(const Lines& lines) {
  std::string text;
  for (const Tokens& line : lines) {
    for (const std::string& token : line) text += token;
    text += '\n';
  }
  return text;
}

bool binds_name(const Tokens& line) { return line.size() > 4 && line[2] == "="; }

/// Meshes stay, since a program uses its first without naming it.
Lines without_unused(Lines lines) {
  std::set<std::string> used;
  for (size_t i = lines.size(); i-- > 0;) {
    const Tokens& line = lines[i];
    const bool about_name = (binds_name(line) && line[4] != "mesh") || (line.size() > 1 && line[1] == ".");
    if (about_name && !used.contains(line[0])) {
      lines.erase(lines.begin() + static_cast<std::ptrdiff_t>(i));
    } else {
      used.insert(line.begin(), line.end());
    }
  }
  return lines;
}

Lines substituted(Lines lines, size_t first_line, const std::string& from, const std::string& to) {
  for (size_t i = first_line; i < lines.size(); ++i) std::ranges::replace(lines[i], from, to);
  return lines;
}

/// The call `input(...)` for a tensor like the one that line `at` binds; nothing for any other line.
Tokens input_in_place_of(const Lines& lines, std::ptrdiff_t at) {
  try {
    const std::string text = join_lines({lines.begin(), lines.begin() + at + 1});
    const OutputDescription tensor =
        read_with_external_ops(text + "output(" + lines[at][0] + ")").outputs().back();
    Extents shape;
    for (const Size& size : tensor.shape) shape.push_back({size.evaluate()});
    return split_lines(call_text("input", {spelled(tensor.dtype), shape_text(shape)})).front();
  } catch (const std::exception&) {
    return {};
  }
}

/// One past the argument or list entry that follows the comma at `comma`.
Tokens::const_iterator end_of_entry(Tokens::const_iterator comma, Tokens::const_iterator end) {
  int depth = 0;
  return std::find_if(comma + 1, end, [&](const std::string& token) {
    depth += static_cast<int>(token == "(" || token == "[") - static_cast<int>(token == ")" || token == "]");
    return depth < 0 || (depth == 0 && token == ",");
  });
}

/// Simpler programs that differ in or from line `at`, the boldest first. Many are not valid.
std::vector<Lines> edits_of(const Lines& lines, std::ptrdiff_t at) {
  const Tokens& line = lines[at];
  std::vector<Lines> edits{lines};
  edits[0].erase(edits[0].begin() + at);
  if (line[0] == "#") return edits;
  if (binds_name(line)) {
    const std::string& name = line[0];
    for (auto token = line.begin() + 5; token != line.end(); ++token) {
      if (std::isdigit(static_cast<unsigned char>(token->back())) != 0)
        edits.push_back(substituted(lines, at + 1, name, *token));
    }
    if (const Tokens input = input_in_place_of(lines, at); !input.empty() && line[4] != "input") {
      Lines& edit = edits.emplace_back(substituted(lines, at, name, "x" + name.substr(1)));
      edit[at].resize(4);
      edit[at].insert(edit[at].end(), input.begin(), input.end());
    }
  }
  for (auto token = line.begin(); token != line.end(); ++token) {
    if (*token == ",") {
      Tokens& shorter = edits.emplace_back(lines)[at];
      shorter.assign(line.begin(), token);
      shorter.insert(shorter.end(), end_of_entry(token, line.end()), line.end());
    } else if (token->find_first_not_of("0123456789") == std::string::npos && std::stoll(*token) > 4) {
      for (const long long smaller : {2LL, 3LL, std::stoll(*token) / 2})
        edits.push_back(substituted(lines, 0, *token, std::to_string(smaller)));
    }
  }
  return edits;
}

bool is_readable(const std::string& text) {
  try {
    return !read_with_external_ops(text).outputs().empty();
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

std::string shrink_program(const std::string& text,
                           const std::function<bool(const std::string&)>& still_fails) {
  Lines best = split_lines(text);
  std::set<std::string> tried{text};
  const auto improve = [&](std::ptrdiff_t at) {
    for (const Lines& edit : edits_of(best, at)) {
      Lines lines = without_unused(edit);
      const std::string candidate = join_lines(lines);
      if (!tried.insert(candidate).second || !is_readable(candidate) || !still_fails(candidate)) continue;
      best = std::move(lines);
      return true;
    }
    return false;
  };
  for (bool improved = true; improved;) {
    improved = false;
    for (std::ptrdiff_t at = std::ssize(best); at-- > 0;) {
      while (at < std::ssize(best) && improve(at)) improved = true;
    }
  }
  return join_lines(best);
}

}  // namespace meshfuse::fuzz
