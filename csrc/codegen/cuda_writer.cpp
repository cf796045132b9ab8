#include "codegen/cuda_writer.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "codegen/identifiers.h"
#include "codegen/index_printer.h"
#include "codegen/value_text.h"
#include "support/check.h"
#include "support/overloaded.h"

namespace meshfuse::codegen {
namespace {

using namespace lower;  // NOLINT(google-build-using-namespace)
using ParameterKind = KernelParameter::Kind;

/// Whether several elements share a register.
bool is_packed(DType dtype) { return size_of(dtype) < 4; }

std::string type_text(const KernelParameter& parameter) {
  if (parameter.kind == ParameterKind::Pointer)
    return fmt::format("Global<{}{}>", parameter.written ? "" : "const ", name_of(parameter.dtype));
  if (parameter.kind == ParameterKind::ErrorFlag) return "Global<i32>";
  if (parameter.kind == ParameterKind::Peers) return "Peers";
  return std::string(parameter.kind == ParameterKind::Divisor ? "Divisor" : name_of(parameter.dtype));
}

class CudaWriter {
 public:
  CudaWriter(const Kernel& kernel, const ir::Graph& graph, int step_id)
      : kernel_(kernel),
        graph_(graph),
        step_id_(step_id),
        index_(kernel.index_type == DType::I32),
        index_type_(name_of(kernel.index_type)) {}

  GeneratedKernel write(const std::string& scheduler) {
    name_arguments();
    static constexpr std::array kBuiltins{"blockIdx.x",  "blockIdx.y",  "blockIdx.z",
                                          "threadIdx.x", "threadIdx.y", "threadIdx.z"};
    std::string launch_indices;
    for (size_t d = 0; d < kBuiltins.size(); ++d) {
      const LaunchDimension& dimension = kernel_.launch.at(d);
      if (!dimension.variable.constant()) {
        const std::string& name = body_.launch_indices.at(d) = dimension.variable.name();
        launch_indices += fmt::format("  const {} {} = {};\n", index_type_, name, kBuiltins.at(d));
      }
      if (d < 3) result_.grid.at(d) = dimension.extent;
      if (d >= 3) result_.block.at(d - 3) = static_cast<int>(dimension.extent.value());
    }
    if (kernel_.peers) join_peers();
    write_block(kernel_.body);
    for (const Expr& divisor : index_.divisors()) {
      const auto size = std::ranges::find(kernel_.size_arguments, divisor, &std::pair<Expr, Expr>::first);
      const std::string name = index_.print(divisor);
      add_parameter(name + "_divisor", {.kind = ParameterKind::Divisor,
                                        .name = result_.readable_names.at(name) + "_divisor",
                                        .value = size->second});
    }
    body_.index_type = kernel_.index_type;
    body_.set_statements(text_);
    result_.function = scheduler + "_kernel";
    result_.readable_names[result_.function] = result_.name = fmt::format("step{}_{}", step_id_, scheduler);
    result_.shared_bytes = static_cast<int>(kernel_.shared_bytes);
    result_.has_clusters = kernel_.has_clusters();
    const int threads = result_.threads();
    const std::string attributes = result_.has_clusters ? fmt::format("CLUSTER_KERNEL({}, {})", threads,
                                                                      fmt::join(kernel_.cluster, ", "))
                                                        : fmt::format("KERNEL({})", threads);
    const std::string function = fmt::format("{} void {}({}) {{\n{}}}\n", attributes, result_.function,
                                             signature(), launch_indices + body_.statements());
    result_.set_source(function);
    result_.body = std::make_shared<const KernelBody>(std::move(body_));
    return std::move(result_);
  }

 private:
  template <typename... Args>
  void line(fmt::format_string<Args...> text, Args&&... args) {
    text_ += std::string(2 * indent_, ' ') + fmt::format(text, std::forward<Args>(args)...) + "\n";
  }

  /// `identifier` is what the text calls it.
  const std::string& add_parameter(std::string identifier, KernelParameter parameter) {
    result_.readable_names[identifier] = parameter.name;
    body_.parameters.push_back({type_text(parameter), std::move(identifier)});
    result_.parameters.push_back(std::move(parameter));
    return body_.parameters.back().identifier;
  }

  void name_arguments() {
    std::map<BufferRef, bool> written;
    walk(kernel_.body, [&](const Statement& statement) {
      for (const AccessPointer* pointer : statement.pointers())
        written[pointer->buffer()] |= writes(pointer->mask());
    });
    for (BufferRef i = 0; i < std::ssize(kernel_.buffers); ++i) {
      const Buffer& buffer = kernel_.buffers[i];
      const bool is_global = buffer.space == schedule::MemorySpace::Global;
      const std::string& identifier =
          buffer_names_.emplace_back(fmt::format("{}{}", is_global ? "global" : "registers", i));
      const std::string name = result_.readable_names[identifier] =
          identifiers_.fresh(buffer.name, is_global ? "_g" : "_r");
      if (!is_global || !written.contains(i)) continue;
      add_parameter(identifier, {.kind = ParameterKind::Pointer,
                                 .dtype = buffer.dtype,
                                 .name = name,
                                 .buffer = buffer.plan_buffer,
                                 .written = written[i],
                                 .fully_written = buffer.fully_written});
    }
    for (const auto& [symbol, value] : kernel_.size_arguments) {
      const std::string name =
          value.kind() == Expr::Kind::Symbol ? identifiers_.fresh(value.name(), "_n") : symbol.name();
      add_parameter(
          symbol.name(),
          {.kind = ParameterKind::Index, .dtype = kernel_.index_type, .name = name, .value = value});
    }
  }

  void join_peers() {
    add_parameter("peers", {.kind = ParameterKind::Peers, .name = "peers"});
    add_parameter("peer_step", {.kind = ParameterKind::Index, .name = "peer_step", .value = step_id_});
    result_.peers = kernel_.peers->group;
    result_.exchanges = kernel_.peers->exchanges;
    line("u32 epoch = load_epoch(peers, blockIdx.x);");
  }

  std::string signature() const {
    std::string text;
    for (const auto& [type, identifier] : body_.parameters)
      text += fmt::format("{}\n    {} {}", text.empty() ? "" : ",", type, identifier);
    return text;
  }

  /// The parameter that holds a number of the host's, which is added on first use.
  std::string number_argument(ir::TensorId tensor, DType dtype) {
    const auto [known, is_new] = numbers_.try_emplace(tensor, fmt::format("number{}", numbers_.size()));
    if (!is_new) return known->second;
    const std::string name =
        identifiers_.fresh(graph_[tensor].name.empty() ? "number" : graph_[tensor].name, "_s");
    return add_parameter(known->second,
                         {.kind = ParameterKind::Number, .dtype = dtype, .name = name, .tensor = tensor});
  }

  /// Likewise the two with which a kernel reports an index out of range.
  std::string_view error_arguments() {
    if (!result_.readable_names.contains("error_flag")) {
      add_parameter("error_flag", {.kind = ParameterKind::ErrorFlag, .name = "error_flag", .written = true});
      add_parameter("step_id", {.kind = ParameterKind::Index, .name = "step_id", .value = step_id_});
    }
    return "error_flag, step_id";
  }

  std::string value(ValueRef id) {
    return value_names_.try_emplace(id, fmt::format("v{}", value_names_.size())).first->second;
  }
  std::string start(const AccessPointer& pointer) const {
    return index_text(pointer.range(kernel_.buffers).start,
                      kernel_.buffers[pointer.buffer()].space == schedule::MemorySpace::Registers);
  }
  /// An index that `must_fold` once loops are unrolled keeps its constants in any batch.
  std::string index_text(const Expr& index, bool must_fold) const {
    return must_fold ? KernelBody::without_marks(index_.print(index)) : index_.print(index);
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
         loop.variable.name(), index_text(loop.extent, loop.unrolled));
    write_body(loop.body);
  }
  void write_statement(const If& branch) {
    line("{}{{", guarded(branch.condition));
    write_body(branch.body);
  }
  void write_statement(const Declare& declare) {
    const Buffer& buffer = kernel_.buffers[declare.buffer];
    const std::string& name = buffer_names_[declare.buffer];
    const int64_t count = product(buffer.shape).value();
    body_.register_words += (count * size_of(buffer.dtype) + 3) / 4;
    if (!is_packed(buffer.dtype)) return line("{} {}[{}] = {{}};", name_of(buffer.dtype), name, count);
    line("u32 {}[{}] = {{}};  // {} x {}", name, (count * size_of(buffer.dtype) + 3) / 4, count,
         name_of(buffer.dtype));
  }
  void write_statement(Move move) {
    move.predicate = move.at_first_lane(move.predicate);
    for (AccessPointer* pointer : {&move.memory, &move.registers}) {
      for (Expr& index : pointer->base()) index = move.at_first_lane(index);
    }
    if (is_shared(move.registers)) {
      return line("{}prefetch<{}, {}>({}, {});", guarded(move.predicate), name_of(move.memory.dtype()),
                  move.width(), shared_byte(move.registers), place(move.memory));
    }
    if (kernel_.buffers[move.memory.buffer()].space == schedule::MemorySpace::Slab) {
      return line("{}{}<{}, {}>({}, peers, epoch, {}{});", guarded(move.predicate),
                  move.loads() ? "receive" : "send", name_of(move.memory.dtype()), move.width(),
                  place(move.registers),
                  move.loads() ? "" : index_.print(move.at_first_lane(move.peer)) + ", ", start(move.memory));
    }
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
                   [&](const NumberArgument& number) { return number_argument(number.tensor, dtype); },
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
    if (write.block)
      return line("store_to_block({}, {}, {});", index_.print(*write.block), shared_byte(write.to),
                  value(write.value));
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
    result_.synchronizes = result_.synchronizes || invoke.function.starts_with("shuffle");
    line("{}({});", invoke.function, fmt::join(arguments, ", "));
  }
  void write_statement(const BindIndex& bind) {
    line("const {0} {1} = checked_index<{0}>({2}, {3}, {4}, {5});", index_type_, bind.variable.name(),
         value(bind.value), index_.print(bind.limit), index_.print(bind.checked), error_arguments());
  }
  void write_statement(const AtomicAdd& add) {
    line("{}atomic_add({}, {});", guarded(add.predicate), place(add.to), value(add.value));
  }
  void write_statement(const Barrier& barrier) {
    result_.synchronizes = body_.has_barriers = true;
    line("{}();", barrier.function());
  }
  void write_statement(const Exchange& /*exchange*/) {
    result_.synchronizes = body_.has_barriers = true;
    line("exchange(peers, blockIdx.x, epoch, {}, peer_step);", kernel_.peers->group.size());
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
  std::unordered_map<ir::TensorId, std::string> numbers_;
  std::unordered_map<ValueRef, std::string> value_names_;
  int named_indices_ = 0;
  size_t indent_ = 1;
  std::string text_;
  KernelBody body_;
  GeneratedKernel result_;
};

}  // namespace

GeneratedKernel write_cuda(const lower::Kernel& kernel, const ir::Graph& graph, const std::string& scheduler,
                           int step_id) {
  return CudaWriter(kernel, graph, step_id).write(scheduler);
}

}  // namespace meshfuse::codegen
