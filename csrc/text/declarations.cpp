// The statements of program files that declare, name or place something.

#include <cmath>

#include "text/builtins.h"
#include "text/literals.h"

namespace meshfuse::text {
namespace {

Parameter optional_parameter(std::string_view name) { return {name, Value{}}; }

std::string declared_name(const Invocation& call, const Given& name) {
  if (const auto given = name.as<std::optional<std::string>>()) return *given;
  if (call.target.empty())
    fail("{0}(...) needs a name: write it on a line of its own, as x = {0}(...)", call.function.text);
  return std::string(call.target);
}

/// The caller's new default for `name`, in the type of the one that it replaces.
std::optional<Number> new_default(const Program& program, const std::string& name, const Number& old) {
  const auto found = program.options.defaults.find(name);
  if (found == program.options.defaults.end()) return std::nullopt;
  if (found->second.index() == old.index()) return found->second;
  const double value = std::visit([](auto held) { return static_cast<double>(held); }, found->second);
  if (std::holds_alternative<double>(old)) return value;
  if (std::holds_alternative<bool>(old)) {
    if (value == 0 || value == 1) return value == 1;
    fail("{} is True or False, and cannot be set to {}", name, write_number(found->second));
  }
  if (value == std::trunc(value) && std::fabs(value) < 0x1p63) return static_cast<std::int64_t>(value);
  fail("{} is an integer, and cannot be set to {}", name, write_number(found->second));
}

/// Its keywords are the axes. The three options are told from axes of their name by their values' types.
Value declare_mesh(const Invocation& call) {
  Program& program = call.program;
  if (!call.positional.empty())
    fail_at(call.positional[0].position, "mesh takes named axes, as in mesh(dp=2, tp=4)");
  std::vector<std::pair<std::string, std::int64_t>> axes;
  std::vector<Token> axis_tokens;
  std::optional<std::vector<int>> devices;
  std::optional<std::vector<std::string>> axis_names;
  std::string name(call.target);
  for (const auto& [keyword, value] : call.keywords) {
    const Given given{value, program.fusion, "mesh", keyword.text};
    const bool is_option = !value.as<Size>();
    if (is_option && keyword.text == "devices" && !devices) {
      devices = given.as<std::vector<int>>();
      if (value.list() && value.list()->items.empty()) fail_at(value.position, "mesh: devices lists no rank");
    } else if (is_option && keyword.text == "axis_names" && !axis_names) {
      axis_names = given.as<std::vector<std::string>>();
    } else if (is_option && keyword.text == "name") {
      name = given.as<std::string>();
    } else {
      axes.emplace_back(keyword.text, given.as<std::int64_t>());
      axis_tokens.push_back(keyword);
    }
  }
  if (axis_names) {
    if (axis_names->size() != axes.size())
      fail("mesh: axis_names needs one entry for each of {} axes", axes.size());
    for (size_t i = 0; i < axes.size(); ++i) axes[i].first = (*axis_names)[i];
  }
  const Mesh mesh = program.fusion.mesh(axes, devices.value_or(std::vector<int>()), name);
  for (size_t i = 0; i < axes.size(); ++i)
    program.bind(axis_tokens[i].text, {mesh[axes[i].first]}, axis_tokens[i].position);
  return {mesh};
}

Value declare_dim(const Invocation& call) {
  const std::vector parameters{optional_parameter("default"), optional_parameter("name")};
  const Arguments arguments(call, parameters);
  auto value = arguments[0].as<std::optional<std::int64_t>>();
  const std::string name = declared_name(call, arguments[1]);
  if (const auto replaced = new_default(call.program, name, std::int64_t{0}))
    value = std::get<std::int64_t>(*replaced);
  return {call.program.fusion.dim(name, value)};
}

Value declare_scalar(const Invocation& call) {
  const std::vector<Parameter> parameters{{"default"}, optional_parameter("name")};
  const Arguments arguments(call, parameters);
  const auto value = arguments[0].as<Number>();
  const std::string name = declared_name(call, arguments[1]);
  return {call.program.fusion.scalar(name, new_default(call.program, name, value).value_or(value))};
}

Value declare_input(const Invocation& call) {
  const std::vector<Parameter> parameters{{"dtype"},
                                          {"shape"},
                                          optional_parameter("shard"),
                                          optional_parameter("partial"),
                                          optional_parameter("mesh"),
                                          optional_parameter("order"),
                                          optional_parameter("strides"),
                                          {"offset", Value{Size(0)}},
                                          optional_parameter("name")};
  const Arguments arguments(call, parameters);
  const auto dtype = arguments[0].as<DType>();
  const auto shape = arguments[1].as<std::vector<Size>>();
  const InputOptions options{.shard = arguments[2].as<std::vector<Shard>>(),
                             .partial = arguments[3].as<std::vector<Partial>>(),
                             .mesh = arguments[4].as<std::optional<Mesh>>(),
                             .order = arguments[5].as<std::vector<int>>(),
                             .strides = arguments[6].as<std::vector<Size>>(),
                             .offset = arguments[7].as<Size>()};
  return {call.program.fusion.input(declared_name(call, arguments[8]), dtype, shape, options)};
}

Value declare_output(const Invocation& call) {
  const std::vector<Parameter> parameters{{"y"},
                                          optional_parameter("shard"),
                                          optional_parameter("partial"),
                                          optional_parameter("mesh"),
                                          optional_parameter("order"),
                                          optional_parameter("into"),
                                          optional_parameter("name")};
  const Arguments arguments(call, parameters);
  const auto tensor = arguments[0].as<Tensor>();
  const OutputOptions options{.shard = arguments[1].as<std::vector<Shard>>(),
                              .partial = arguments[2].as<std::vector<Partial>>(),
                              .mesh = arguments[3].as<std::optional<Mesh>>(),
                              .order = arguments[4].as<std::vector<int>>(),
                              .into = arguments[5].as<std::optional<Tensor>>()};
  const auto name = arguments[6].as<std::optional<std::string>>();
  if (!name && arguments[0].value.name.empty())
    fail("output needs a name: write y = ... first, then output(y)");
  call.program.fusion.output(name.value_or(std::string(arguments[0].value.name)), tensor, options);
  return {};
}

Value call_reshard(const Invocation& call) {
  const std::vector<Parameter> parameters{
      {"x"}, {"shard"}, optional_parameter("mesh"), optional_parameter("partial")};
  const Arguments arguments(call, parameters);
  const auto x = arguments[0].as<Tensor>();
  const auto shard = arguments[1].as<std::vector<Shard>>();
  return {reshard(
      x, shard,
      {.partial = arguments[3].as<std::vector<Partial>>(), .mesh = arguments[2].as<std::optional<Mesh>>()})};
}

Value call_from_local(const Invocation& call) {
  const std::vector<Parameter> parameters{{"x"}, {"shard"}, optional_parameter("partial")};
  const Arguments arguments(call, parameters);
  const auto x = arguments[0].as<Tensor>();
  const auto shard = arguments[1].as<std::vector<Shard>>();
  return {from_local(x, shard, arguments[2].as<std::vector<Partial>>())};
}

Value call_to_local(const Invocation& call) {
  const std::vector<Parameter> parameters{{"x"}, {"shard"}};
  const Arguments arguments(call, parameters);
  const auto x = arguments[0].as<Tensor>();
  return {to_local(x, arguments[1].as<std::vector<Shard>>())};
}

Value call_cyclic(const Invocation& call) {
  const std::vector<Parameter> parameters{{"axis"}, {"block"}};
  const Arguments arguments(call, parameters);
  const auto axis = arguments[0].as<MeshAxis>();
  return {cyclic(axis, arguments[1].as<std::int64_t>())};
}

}  // namespace

void add_declarations(Functions& table) {
  table["mesh"] = declare_mesh;
  table["dim"] = declare_dim;
  table["scalar"] = declare_scalar;
  table["input"] = declare_input;
  table["output"] = declare_output;
  table["reshard"] = call_reshard;
  table["from_local"] = call_from_local;
  table["to_local"] = call_to_local;
  table["cyclic"] = call_cyclic;
}

void Program::bind(std::string_view name, Value value, Position position) {
  if (name == "None" || name == "True" || name == "False") fail_at(position, "{} cannot be assigned", name);
  value.position = position;
  const auto [entry, is_new] = names.emplace(name, std::move(value));
  if (!is_new)
    fail_at(position, "'{}' is bound already, on line {}; each name is bound once", name,
            entry->second.position.line);
}

}  // namespace meshfuse::text
