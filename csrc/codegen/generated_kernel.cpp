#include "codegen/generated_kernel.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "codegen/prelude.h"

namespace meshfuse::codegen {

void GeneratedKernel::set_source(const std::string& function_text) {
  source = prelude_for(function_text);
  function_start = source.size();
  source += function_text;
}

void GeneratedKernel::move_to_step(int step, int error_number) {
  readable_names[function] = name = fmt::format("step{}_{}", step, scheduler);
  const auto set_after = [&](lower::KernelParameter::Kind kind, int value) {
    const auto found = std::ranges::find(parameters, kind, &lower::KernelParameter::kind);
    if (found != parameters.end()) std::next(found)->value = value;
  };
  set_after(lower::KernelParameter::Kind::ErrorFlag, error_number);
  set_after(lower::KernelParameter::Kind::Peers, step);
}

std::string GeneratedKernel::readable_function() const {
  const auto is_in_word = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  std::string text;
  for (auto at = source.begin() + static_cast<std::ptrdiff_t>(function_start); at != source.end();) {
    const auto end = std::max(std::find_if_not(at, source.end(), is_in_word), at + 1);
    const std::string word(at, end);
    const auto readable = readable_names.find(word);
    text += readable != readable_names.end() ? readable->second : word;
    at = end;
  }
  return text;
}

GeneratedKernel twin_of(const std::shared_ptr<const GeneratedKernel>& original) {
  return {.function = original->function,
          .synchronizes = original->synchronizes,
          .has_clusters = original->has_clusters,
          .grid = original->grid,
          .block = original->block,
          .shared_bytes = original->shared_bytes,
          .parameters = original->parameters,
          .accesses = original->accesses,
          .computes = original->computes,
          .scheduler = original->scheduler,
          .body = original->body,
          .original = original};
}

}  // namespace meshfuse::codegen
