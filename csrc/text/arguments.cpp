#include <algorithm>

#include "text/builtins.h"
#include "text/suggestion.h"

namespace meshfuse::text {

Arguments::Arguments(const Invocation& call, std::span<const Parameter> parameters)
    : call_(call), parameters_(parameters), values_(parameters.size()) {
  const std::string_view function = call.function.text;
  const auto signature = [&] {
    std::string text;
    for (const Parameter& parameter : parameters)
      text.append(text.empty() ? "" : ", ").append(parameter.name);
    return fmt::format("{}({})", function, text);
  };
  if (call.positional.size() > parameters.size()) {
    fail_at(call.positional[parameters.size()].position, "too many arguments for {}", signature());
  }
  std::ranges::transform(call.positional, values_.begin(), [](const Value& value) { return &value; });

  for (const auto& [name, value] : call.keywords) {
    const auto parameter = std::ranges::find(parameters, name.text, &Parameter::name);
    if (parameter == parameters.end()) {
      std::vector<std::string_view> known(parameters.size());
      std::ranges::transform(parameters, known.begin(), &Parameter::name);
      fail_at(name.position, "{} has no parameter '{}'{}", signature(), name.text,
              suggestion(name.text, known));
    }
    const Value*& slot = values_[parameter - parameters.begin()];
    if (slot) fail_at(name.position, "{}: '{}' is given twice", function, name.text);
    slot = &value;
  }

  for (size_t i = 0; i < parameters.size(); ++i) {
    const std::optional<Value>& fallback = parameters[i].default_value;
    if (values_[i]) continue;
    if (!fallback) fail_at(call.function.position, "{} is missing '{}'", signature(), parameters[i].name);
    values_[i] = &*fallback;
  }
}

Given Arguments::operator[](size_t position) const {
  return {*values_[position], call_.program.fusion, call_.function.text, parameters_[position].name};
}

}  // namespace meshfuse::text
