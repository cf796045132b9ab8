#include "codegen/cuda_writer.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "codegen/identifiers.h"
#include "codegen/index_printer.h"
#include "codegen/prelude.h"
#include "codegen/value_text.h"
#include "support/check.h"
#include "support/overloaded.h"

namespace meshfuse::codegen {
namespace {

using namespace lower;  // NOLINT(google-build-using-namespace)
using ParameterKind = KernelParameter::Kind;

/// Whether several elements share a register.
bool is_packed(DType dtype) { return size_of(dtype) < 4; }

class CudaWriter {
 public:
  CudaWriter(const Kernel& kernel, const ir::Graph& graph, int step_id)
      : kernel_(kernel),
        graph_(graph),
        step_id_(step_id),
        index_(kernel.index_type == DType::I32),
        index_type_(name_of(kernel.index_type)) {}

  GeneratedKernel write(const std::string& name) {
    name_arguments();
    static constexpr std::array kBuiltins{"blockIdx.x",  "blockIdx.y",  "blockIdx.z",
                                          "threadIdx.x", "threadIdx.y", "threadIdx.z"};
    for (size_t d = 0; d < kBuiltins.size(); ++d) {
      const LaunchDimension& dimension = kernel_.launch.at(d);
      if (!dimension.variable.constant())
        line("const {} {} = {};", index_type_, dimension.variable.name(), kBuiltins.at(d));
      if (d < 3) result_.grid.at(d) = dimension.extent;
      if (d >= 3) result_.block.at(d - 3) = static_cast<int>(dimension.extent.offset());
    }
    write_block(kernel_.body);
    for (const Expr& divisor : index_.divisors()) {
      const auto size = std::ranges::find(kernel_.size_arguments, divisor, &std::pair<Expr, Expr>::first);
      result_.parameters.push_back({.kind = ParameterKind::Divisor,
                                    .name = index_.print(divisor) + "_divisor",
                                    .value = size->second});
    }
    result_.name = name;
    result_.shared_bytes = static_cast<int>(kernel_.shared_bytes);
    const std::string function =
        fmt::format("KERNEL({}) void {}({}) {{\n{}}}\n",
                    result_.block[0] * result_.block[1] * result_.block[2], name, signature(), body_);
    result_.source = prelude_for(function);
    result_.function_start = result_.source.size();
    result_.source += function;
    return std::move(result_);
  }

 private:
  template <typename... Args>
  void line(fmt::format_string<Args...> text, Args&&... args) {
    body_ += std::string(2 * indent_, ' ') + fmt::format(text, std::forward<Args>(args)...) + "\n";
  }

  void name_arguments() {
    std::map<BufferRef, bool> written;
    walk(kernel_.body, [&](const Statement& statement) {
      for (const AccessPointer* pointer : statement.pointers())
        written[pointer->buffer()] |= writes(pointer->mask());
    });
    for (BufferRef i = 0; i < std::ssize(kernel_.buffers); ++i) {
      const Buffer& buffer = kernel_.buffers[i];
      buffer_names_.push_back(
          identifiers_.fresh(buffer.name, buffer.space == schedule::MemorySpace::Global ? "_g" : "_r"));
      if (buffer.space != schedule::MemorySpace::Global || !written.contains(i)) continue;
      result_.parameters.push_back({.kind = ParameterKind::Pointer,
                                    .dtype = buffer.dtype,
                                    .name = buffer_names_.back(),
                                    .buffer = buffer.plan_buffer,
                                    .written = written[i],
                                    .fully_written = buffer.fully_written});
    }
    for (const auto& [symbol, value] : kernel_.size_arguments) {
      const std::string name =
          value.kind() == Expr::Kind::Symbol ? identifiers_.fresh(value.name(), "_n") : symbol.name();
      index_.name(symbol, name);
      result_.parameters.push_back(
          {.kind = ParameterKind::Index, .dtype = kernel_.index_type, .name = name, .value = value});
    }
  }

  std::string signature() const {
    std::string text;
    for (const KernelParameter& parameter : result_.parameters) {
      std::string type(name_of(parameter.dtype));
      if (parameter.kind == ParameterKind::Pointer)
        type = fmt::format("Global<{}{}>", parameter.written ? "" : "const ", type);
      if (parameter.kind == ParameterKind::ErrorFlag) type = "Global<i32>";
      if (parameter.kind == ParameterKind::Divisor) type = "Divisor";
      text += fmt::format("{}\n    {} {}", text.empty() ? "" : ",", type, parameter.name);
    }
    return text;
  }

  /// The name of a Number or ErrorFlag parameter, which is added on first use.
  std::string argument(ParameterKind kind, ir::TensorId tensor, DType dtype) {
    for (const KernelParameter& known : result_.parameters) {
      if (known.kind == kind && known.tensor == tensor) return known.name;
    }
    const bool is_flag = kind == ParameterKind::ErrorFlag;
    const std::string name =
        is_flag ? "error_flag"
                : identifiers_.fresh(graph_[tensor].name.empty() ? "number" : graph_[tensor].name, "_s");
    result_.parameters.push_back(
        {.kind = kind, .dtype = dtype, .name = name, .written = is_flag, .tensor = tensor});
    return name;
  }

  std::string value(ValueRef id) {
    return value_names_.try_emplace(id, fmt::format("v{}", value_names_.size())).first->second;
  }
  std::string start(const AccessPointer& pointer) const {
    return index_.print(pointer.range(kernel_.buffers).start);
  }
  std::string place(const AccessPointer& pointer) const {
    return buffer_names_[pointer.buffer()] + ", " + start(pointer);
  }
  bool is_shared(const AccessPointer& pointer) const {
    return kernel_.buffers[pointer.buffer()].space == schedule::MemorySpace::Shared;
  }
  std::string shared_byte(const AccessPointer& pointer) const {
    return index_.print(pointer.range(kernel_.buffers).start * size_of(pointer.dtype()));
  }
  std::string element(const AccessPointer& pointer) const {
    const std::string_view type = name_of(pointer.dtype());
    if (is_shared(pointer)) return fmt::format("load_shared<{}>({})", type, shared_byte(pointer));
    if (is_packed(pointer.dtype())) return fmt::format("extract<{}>({})", type, place(pointer));
    return fmt::format("{}[{}]", buffer_names_[pointer.buffer()], start(pointer));
  }
  std::string guarded(const Expr& predicate) const {
    return predicate == 1 ? "" : "if (" + index_.print(predicate) + ") ";
  }

  void write_block(const Block& block) {
    for (const Statement& statement : block)
      std::visit([&](const auto& node) { write_statement(node); }, statement.node);
    for (const Statement& statement : block) {
      if (const auto* named = statement.as<NameIndex>()) index_.forget(named->index);
    }
  }

  void write_body(const Block& block) {
    ++indent_;
    write_block(block);
    --indent_;
    line("}}");
  }

  void write_statement(const Loop& loop) {
    line("{0} for ({1} {2} = 0; {2} < {3}; ++{2}) {{", loop.unrolled ? "UNROLLED" : "ROLLED", index_type_,
         loop.variable.name(), index_.print(loop.extent));
    write_body(loop.body);
  }
  void write_statement(const If& branch) {
    line("{}{{", guarded(branch.condition));
    write_body(branch.body);
  }
  void write_statement(const Declare& declare) {
    const Buffer& buffer = kernel_.buffers[declare.buffer];
    const std::string& name = buffer_names_[declare.buffer];
    const int64_t count = product(buffer.shape).offset();
    if (!is_packed(buffer.dtype)) return line("{} {}[{}] = {{}};", name_of(buffer.dtype), name, count);
    line("u32 {}[{}] = {{}};  // {} x {}", name, (count * size_of(buffer.dtype) + 3) / 4, count,
         name_of(buffer.dtype));
  }
  void write_statement(const Move& move) {
    const bool staged = is_shared(move.memory);
    line("{}{}{}<{}, {}>({}, {});", guarded(move.predicate), move.loads() ? "load" : "store",
         staged ? "_staged" : "", name_of(move.memory.dtype()), move.width(), place(move.registers),
         staged ? shared_byte(move.memory) : place(move.memory));
  }
  void write_statement(const Let& let) {
    const DType dtype = kernel_.value_types[let.value];
    std::vector<std::string> operands(let.operands.size());
    std::ranges::transform(let.operands, operands.begin(), [&](ValueRef operand) { return value(operand); });
    if (const auto* literal = std::get_if<Literal>(&let.operation)) {
      value_names_[let.value] = literal_text(literal->value, dtype);
      return;
    }
    const auto* op = std::get_if<ir::Pointwise>(&let.operation);
    if (op != nullptr && op->kind == ir::PointwiseKind::Cast &&
        kernel_.value_types[let.operands[0]] == dtype) {
      value_names_[let.value] = operands[0];
      return;
    }
    const std::string text = std::visit(
        Overloaded{[&](const ir::Pointwise& pointwise) {
                     return pointwise_text(pointwise, dtype, kernel_.value_types[let.operands.back()],
                                           operands);
                   },
                   [&](const NumberArgument& number) {
                     return argument(ParameterKind::Number, number.tensor, dtype);
                   },
                   [&](const IndexValue& index) { return index_.print(index.value); },
                   [&](const Read& read) { return element(read.from); },
                   [&](const Call& call) {
                     result_.synchronizes = result_.synchronizes || call.function.starts_with("shuffle");
                     return fmt::format("{}({})", call.function, fmt::join(operands, ", "));
                   },
                   [](const Literal&) { return std::string(); }},
        let.operation);
    line("const {} {} = {};", name_of(dtype), value(let.value), text);
  }
  void write_statement(const Write& write) {
    if (is_shared(write.to)) return line("store_shared({}, {});", shared_byte(write.to), value(write.value));
    if (!is_packed(write.to.dtype())) return line("{} = {};", element(write.to), value(write.value));
    line("insert<{}>({}, {});", name_of(write.to.dtype()), place(write.to), value(write.value));
  }
  void write_statement(const Invoke& invoke) {
    std::vector<std::string> arguments(invoke.pointers.size());
    std::ranges::transform(invoke.pointers, arguments.begin(), [&](const AccessPointer& pointer) {
      const std::string first = start(pointer);
      MESHFUSE_ASSERT(first == "0" || !is_packed(pointer.dtype()));
      return buffer_names_[pointer.buffer()] + (first == "0" ? "" : " + " + first);
    });
    for (const ValueRef operand : invoke.values) arguments.push_back(value(operand));
    line("{}({});", invoke.function, fmt::join(arguments, ", "));
  }
  void write_statement(const BindIndex& bind) {
    line("const {0} {1} = checked_index<{0}>({2}, {3}, {4}, {5}, {6});", index_type_, bind.variable.name(),
         value(bind.value), index_.print(bind.limit), index_.print(bind.checked),
         argument(ParameterKind::ErrorFlag, 0, DType::I32), step_id_);
  }
  void write_statement(const AtomicAdd& add) {
    line("{}atomic_add({}, {});", guarded(add.predicate), place(add.to), value(add.value));
  }
  void write_statement(const Barrier& /*barrier*/) {
    result_.synchronizes = true;
    line("barrier();");
  }
  void write_statement(const NameIndex& named) {
    const std::string name = fmt::format("k{}", named_indices_++);
    line("const {} {} = {};", index_type_, name, index_.print(named.index));
    index_.name(named.index, name);
  }
  void write_statement(const Comment& comment) { line("// {}", comment.text); }

  const Kernel& kernel_;
  const ir::Graph& graph_;
  int step_id_;
  IndexPrinter index_;
  std::string_view index_type_;
  Identifiers identifiers_;
  std::vector<std::string> buffer_names_;
  std::unordered_map<ValueRef, std::string> value_names_;
  int named_indices_ = 0;
  size_t indent_ = 1;
  std::string body_;
  GeneratedKernel result_;
};

}  // namespace

GeneratedKernel write_cuda(const lower::Kernel& kernel, const ir::Graph& graph, const std::string& name,
                           int step_id) {
  return CudaWriter(kernel, graph, step_id).write(name);
}

}  // namespace meshfuse::codegen
