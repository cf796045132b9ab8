#include "text/writer.h"

#include <algorithm>
#include <numeric>
#include <unordered_set>

#include "ops/access.h"
#include "ops/number_evaluation.h"
#include "support/overloaded.h"
#include "text/builtins.h"
#include "text/literals.h"

namespace meshfuse::text {
namespace {

using ops::Argument;
using ops::Statement;

template <typename Range, typename Spell>
std::string joined(const Range& items, const Spell& spell, std::string_view separator = ", ") {
  std::string text;
  for (const auto& item : items) {
    const std::string& spelled = spell(item);
    if (!spelled.empty()) text.append(text.empty() ? "" : separator).append(spelled);
  }
  return text;
}

bool is_false_by_default(std::string_view keyword) {
  return keyword == "causal" || keyword == "descending" || keyword == "keepdim" || keyword == "saturate";
}

/// None and [] are the defaults of all keyword parameters that take them.
bool is_default_keyword(const Argument& argument) {
  const auto* list = std::get_if<Argument::List>(&argument.value);
  const auto* number = std::get_if<Number>(&argument.value);
  const auto* size = std::get_if<Expr>(&argument.value);
  return !argument.keyword.empty() &&
         (std::holds_alternative<std::monostate>(argument.value) || (list && list->empty()) ||
          (number && *number == Number(false) && is_false_by_default(argument.keyword)) ||
          (size && *size == Expr(0) && argument.keyword == "offset"));
}

/// Writes the recorded API calls as statements. A name that a program cannot bind goes in a string.
class Writer {
 public:
  Writer(const ops::Builder& builder, const CallFacts& call)
      : graph_(builder.graph), call_(call), tensors_(graph_.size()) {
    for (const Statement& statement : builder.statements) write(statement);
  }
  std::string text() && { return std::move(text_); }

 private:
  void write(const Statement& statement) {
    if (call_.with_origins) write_origin(statement);
    switch (statement.kind) {
      case Statement::Kind::Mesh: return write_mesh(*graph_.meshes[statement.result]);
      case Statement::Kind::Dim: return write_dim(graph_.dims[statement.result]);
      case Statement::Kind::Scalar: return write_scalar(statement.result);
      case Statement::Kind::Input: return write_input(statement);
      case Statement::Kind::Output: return write_output(statement);
      case Statement::Kind::Op: return write_op(statement);
      case Statement::Kind::OpWithResults: return write_op_with_results(statement);
      case Statement::Kind::Method:
        text_ += fmt::format("{}.{}({})\n", spell(statement.arguments[0]), statement.function,
                             spell_all(std::span(statement.arguments).subspan(1)));
    }
  }

  /// A comment that holds for the statements up to the next one.
  void write_origin(const Statement& statement) {
    std::optional<ir::TensorId> made;
    if (statement.kind == Statement::Kind::Op) made = statement.result;
    if (statement.kind == Statement::Kind::Input) made = graph_.inputs[statement.result].tensor;
    if (!statement.results.empty()) made = statement.results.front();
    if (!made || graph_[*made].as<ir::Constant>() != nullptr || graph_[*made].origin == origin_) return;
    origin_ = graph_[*made].origin;
    text_ += fmt::format("# from {}\n", write_string(origin_));
  }

  /// `wanted`, if a program can bind it without hiding anything.
  std::string identifier(const std::string& wanted) {
    const bool usable = !wanted.empty() && name_length(wanted) == wanted.size() && wanted != "version" &&
                        !functions().contains(wanted) && !constants().contains(wanted);
    std::string name = usable ? wanted : fmt::format("v{}", generated_++);
    while (!taken_.insert(name).second) name = fmt::format("v{}", generated_++);
    return name;
  }

  static std::string with_name(std::string arguments, const std::string& identifier,
                               const std::string& name) {
    if (name.empty() || name == identifier) return arguments;
    return arguments.append(arguments.empty() ? "name=" : ", name=").append(write_string(name));
  }

  std::string declare(std::string_view function, const std::string& name, std::string arguments) {
    std::string bound = identifier(name);
    text_ += fmt::format("{} = {}({})\n", bound, function, with_name(std::move(arguments), bound, name));
    return bound;
  }

  void write_mesh(const layout::Mesh& mesh) {
    bool renamed = false;
    std::vector<std::string> arguments;
    for (const layout::MeshAxis& axis : mesh.axes) {
      const std::string& bound = axes_[&mesh].emplace_back(identifier(axis.name));
      renamed = renamed || bound != axis.name;
      arguments.push_back(fmt::format("{}={}", bound, axis.size));
    }
    std::vector<int> in_order(mesh.devices.size());
    std::iota(in_order.begin(), in_order.end(), 0);
    if (mesh.devices != in_order) {
      arguments.push_back("devices=[" + joined(mesh.devices, [](int rank) { return std::to_string(rank); }) +
                          "]");
    }
    if (renamed) {
      arguments.push_back("axis_names=[" +
                          joined(mesh.axes, [](const auto& axis) { return write_string(axis.name); }) + "]");
    }
    meshes_[&mesh] = declare("mesh", mesh.name, joined(arguments, std::identity()));
  }

  void write_dim(const ir::DimDeclaration& dim) {
    const auto given = call_.sizes.find(dim.name);
    const auto value = given != call_.sizes.end() ? given->second : dim.default_value;
    dims_[dim.symbol] = declare("dim", dim.name, value ? std::to_string(*value) : "");
  }

  void write_scalar(ir::TensorId id) {
    const ir::ScalarDeclaration& scalar = graph_.scalars[graph_[id].as<ir::ScalarParameter>()->position];
    const auto given = call_.scalars.find(scalar.name);
    const Number value = given != call_.scalars.end() ? ops::convert_number(given->second, graph_[id].dtype)
                                                      : scalar.default_value;
    tensors_[id] = declare("scalar", scalar.name, write_number(value));
  }

  void write_input(const Statement& statement) {
    const ir::InputDeclaration& input = graph_.inputs[statement.result];
    std::vector<Argument> arguments = statement.arguments;
    if (const auto view = call_.views.find(input.name); view != call_.views.end()) {
      Argument::List strides;
      for (const int64_t stride : view->second.strides) strides.push_back({Expr(stride)});
      for (Argument& argument : arguments) {
        if (argument.keyword == "order") argument.value = std::monostate();
        // Steps that come later lay it out, and would refuse strides.
        if (argument.keyword == "strides" && !graph_[input.tensor].allocation) argument.value = strides;
        if (argument.keyword == "offset") argument.value = Expr(view->second.offset);
      }
    }
    tensors_[input.tensor] = declare("input", input.name, spell_all(arguments));
  }

  void write_output(const Statement& statement) {
    const ir::OutputDeclaration& output = graph_.outputs[statement.result];
    std::vector<Argument> arguments = statement.arguments;
    if (output.into)
      std::erase_if(arguments, [](const Argument& argument) { return argument.keyword == "order"; });
    const std::string value = spell(arguments[0]);
    text_ += fmt::format("output({})\n",
                         with_name(spell_all(arguments), taken_.contains(value) ? value : "", output.name));
  }

  void write_op(const Statement& statement) {
    const ir::Tensor& result = graph_[statement.result];
    if (const auto* constant = result.as<ir::Constant>()) {
      tensors_[statement.result] = write_number(constant->value);
      return;
    }
    std::string value = fmt::format("{}({})", statement.function, spell_all(statement.arguments));
    const std::string& bound = tensors_[statement.result] = identifier(result.name);
    if (!result.name.empty() && result.name != bound)
      value = fmt::format("named({}, {})", value, write_string(result.name));
    text_ += fmt::format("{} = {}\n", bound, value);
  }

  /// Binding a tensor names it, unless it has a name. So where one cannot be bound under its own name, all
  /// are named before they are bound.
  void write_op_with_results(const Statement& statement) {
    std::string value = fmt::format("{}({})", statement.function, spell_all(statement.arguments));
    bool renamed = false;
    for (const ir::TensorId id : statement.results) {
      tensors_[id] = identifier(graph_[id].name);
      renamed = renamed || (!graph_[id].name.empty() && graph_[id].name != tensors_[id]);
    }
    const auto name = [&](ir::TensorId id) {
      return write_string(graph_[id].name.empty() ? tensors_[id] : graph_[id].name);
    };
    if (renamed) value = fmt::format("named({}, [{}])", value, joined(statement.results, name));
    text_ +=
        fmt::format("{}{} = {}\n", joined(statement.results, [&](ir::TensorId id) { return tensors_[id]; }),
                    statement.results.size() == 1 ? "," : "", value);
  }

  std::string spell_all(std::span<const Argument> arguments) const {
    return joined(arguments, [&](const Argument& argument) {
      if (is_default_keyword(argument)) return std::string();
      return argument.keyword.empty() ? spell(argument)
                                      : fmt::format("{}={}", argument.keyword, spell(argument));
    });
  }

  std::string spell(const Argument& argument) const {
    using std::string;
    return std::visit(
        Overloaded{[](std::monostate) { return string("None"); },
                   [](const Number& number) { return write_number(number); },
                   [&](const Expr& size) { return spell_size(size); },
                   [](DType dtype) { return string(name_of(dtype)); },
                   [](const string& text) { return write_string(text); },
                   [](ParallelType type) {
                     return string(std::ranges::find_if(constants(), [&](const auto& entry) {
                                     const auto* held = entry.second.template as<ParallelType>();
                                     return held && *held == type;
                                   })->first);
                   },
                   [&](ops::TensorReference tensor) { return tensors_[tensor.id]; },
                   [&](const layout::Mesh* mesh) { return meshes_.at(mesh); },
                   [&](const ops::AxisReference& use) {
                     const string& axis = axes_.at(use.mesh)[use.cut.axis];
                     return use.cut.cyclic_block() == 0
                                ? axis
                                : fmt::format("cyclic({}, {})", axis, use.cut.cyclic_block().value());
                   },
                   [&](const Argument::List& items) { return "[" + spell_all(items) + "]"; }},
        argument.value);
  }

  std::string spell_size(const Expr& e) const {
    const auto factor = [&](const Expr& operand) {
      const bool is_atom = operand.constant() || operand.kind() == Expr::Kind::Symbol;
      return is_atom ? spell_size(operand) : "(" + spell_size(operand) + ")";
    };
    const auto fold = [&](std::string_view function) {
      std::string text = spell_size(e.operands()[0]);
      for (const Expr& operand : e.operands().subspan(1))
        text = fmt::format("{}({}, {})", function, text, spell_size(operand));
      return text;
    };
    switch (e.kind()) {
      case Expr::Kind::Constant: return write_number(e.value());
      case Expr::Kind::Symbol: return dims_.at(e);
      case Expr::Kind::Sum: {
        const auto term = [&](const Term& t) {
          return t.coefficient == 1 ? spell_size(t.monomial)
                                    : write_number(t.coefficient) + " * " + factor(t.monomial);
        };
        return joined(e.terms(), term, " + ") + (e.offset() == 0 ? "" : " + " + write_number(e.offset()));
      }
      case Expr::Kind::Product: return joined(e.operands(), factor, " * ");
      case Expr::Kind::Div: return factor(e.operands()[0]) + " // " + factor(e.operands()[1]);
      case Expr::Kind::Mod: return factor(e.operands()[0]) + " % " + factor(e.operands()[1]);
      case Expr::Kind::Min: return fold("minimum");
      case Expr::Kind::Max: return fold("maximum");
      case Expr::Kind::NonNegative:
        return fmt::format("minimum(maximum({} + 1, 0), 1)", factor(e.operands()[0]));
      case Expr::Kind::Zero:
        return fmt::format("maximum(1 - maximum({0}, -{0}), 0)", factor(e.operands()[0]));
    }
    internal_error("unknown kind of size");
  }

  const ir::Graph& graph_;
  const CallFacts& call_;
  std::string text_;
  std::string origin_;  ///< of the last comment
  std::unordered_set<std::string> taken_;
  int generated_ = 0;
  // How each thing that has been declared is spelled.
  std::vector<std::string> tensors_;
  std::unordered_map<Expr, std::string> dims_;
  std::unordered_map<const layout::Mesh*, std::string> meshes_;
  std::unordered_map<const layout::Mesh*, std::vector<std::string>> axes_;
};

}  // namespace

std::string write_repro(const Fusion& fusion, const CallFacts& call) {
  const ops::Builder& builder = ops::Access::builder(fusion);
  if (!builder.part) return Writer(builder, call).text();
  // Ranks compare this text, so it tells apart the ways to cut one program.
  const auto quoted_name = [](const auto& declaration) { return write_string(declaration.name); };
  return fmt::format("# The {} pass of this program, in {} primitives, from [{}] to [{}].\n{}",
                     builder.part->name, builder.graph.size(), joined(builder.graph.inputs, quoted_name),
                     joined(builder.graph.outputs, quoted_name), Writer(*builder.part->whole, call).text());
}

}  // namespace meshfuse::text

std::string meshfuse::write_program(const Fusion& fusion) {
  if (const auto& part = ops::Access::builder(fusion).part)
    fail("write_program: a {} pass has no text of its own; write the program that it was split from",
         part->name);
  return text::write_repro(fusion, {});
}
