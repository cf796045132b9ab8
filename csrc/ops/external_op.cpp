#include "meshfuse/external_op.h"

#include <bit>
#include <cmath>
#include <map>

#include "ir/external_function.h"
#include "ops/call.h"
#include "ops/einsum_rule.h"
#include "ops/limits.h"
#include "ops/primitives.h"

namespace meshfuse {
namespace {

using namespace ops;

/// A plan knows an address only modulo this.
constexpr int kMaxExternalAlignment = 32;

std::vector<Tensor> handles_of(Builder& b, std::span<const TensorId> ids) {
  std::vector<Tensor> tensors;
  tensors.reserve(ids.size());
  for (const TensorId id : ids) tensors.push_back(Access::tensor(b, id));
  return tensors;
}

/// The extent of each letter, from the first dim that has it.
class LetterExtents {
 public:
  LetterExtents(Builder& b, std::string_view op_name) : b_(b), op_name_(op_name) {}

  /// Whether the letter is new. Refuses another extent for a known one.
  bool meet(char letter, const Expr& extent, const std::string& place) {
    const auto [known, is_new] = extents_.try_emplace(letter, Known{extent, place});
    if (!is_new && !b_.unify(b_.canonical(known->second.extent), b_.canonical(extent))) {
      fail("{}: {} has the extent {} in {}, and {} in {}", op_name_, EinsumRule::describe(letter),
           b_.describe(known->second.extent), known->second.place, b_.describe(extent), place);
    }
    return is_new;
  }

  Shape shape_of(const std::string& letters) const {
    Shape shape;
    for (const char letter : letters) {
      if (!extents_.contains(letter)) {
        fail("{}: no operand has {}, so the op needs result_types to give its extent", op_name_,
             EinsumRule::describe(letter));
      }
      shape.push_back(b_.canonical(extents_.at(letter).extent));
    }
    return shape;
  }

 private:
  struct Known {
    Expr extent;
    std::string place;
  };
  Builder& b_;
  std::string_view op_name_;
  std::map<char, Known> extents_;
};

std::vector<std::pair<DType, Shape>> types_of_results(const Call& call, const ExternalOpDefinition& op,
                                                      const EinsumRule& rule,
                                                      std::span<const TensorId> operands,
                                                      LetterExtents& extents) {
  Builder& b = call.builder();
  std::vector<DType> dtypes(rule.result_count(), b[operands[0]].dtype);
  if (op.result_types) {
    const std::vector<ResultType> stated = op.result_types(handles_of(b, operands));
    if (stated.size() != dtypes.size())
      fail("{}: its rule '{}' has {} results, and result_types gives {}", op.name, op.rule, dtypes.size(),
           stated.size());
    for (size_t number = 0; number < stated.size(); ++number) {
      if (const Builder* owner = Passed(stated[number].shape).owner; owner != nullptr && owner != &b)
        fail("{}: result_types gives a size of another fusion", op.name);
      const Shape shape = call.shape(stated[number].shape);
      const std::string& letters = rule.result(number);
      if (shape.size() != letters.size()) {
        fail("{}: by its rule '{}' result {} has {} dims, and result_types gives it the shape {}", op.name,
             op.rule, number, letters.size(), b.describe(shape));
      }
      for (size_t d = 0; d < shape.size(); ++d)
        extents.meet(letters[d], shape[d], fmt::format("result {}", number));
      dtypes[number] = stated[number].dtype;
    }
  }
  std::vector<std::pair<DType, Shape>> types;
  for (size_t number = 0; number < dtypes.size(); ++number) {
    if (dtypes[number] == DType::Bool && rule.may_be_partial(number))
      fail("{}: result {} is bool, which cannot be summed over devices", op.name, number);
    types.emplace_back(dtypes[number], extents.shape_of(rule.result(number)));
  }
  return types;
}

/// With these a program file describes the call to a reader that lacks the op.
void record_description(Call& call, const ExternalOpDefinition& op,
                        const std::vector<std::pair<DType, Shape>>& results) {
  std::vector<DType> dtypes;
  std::vector<std::vector<Size>> shapes;
  for (const auto& [dtype, shape] : results) {
    dtypes.push_back(dtype);
    shapes.push_back(Access::sizes(call.builder(), shape));
  }
  call.record_argument(keyword("rule", op.rule));
  for (const auto& [name, letters] :
       {std::pair("whole", op.whole), {"summed", op.summed}, {"cyclic", op.cyclic}}) {
    if (!letters.empty()) call.record_argument(keyword(name, letters));
  }
  call.record_argument(keyword("dtypes", dtypes));
  call.record_argument(keyword("shapes", shapes));
  if (op.strides != ExternalStrides::RowMajor)
    call.record_argument(
        keyword("strides", std::string(op.strides == ExternalStrides::Any ? "any" : "dense_rows")));
  if (op.alignment != 1) call.record_argument(keyword("alignment", op.alignment));
  if (op.flops != 0) call.record_argument(keyword("flops", Operand(op.flops)));
}

void apply_derivative(const ExternalOpDefinition& definition, int result_count, ir::Backward& op,
                      Builder& b) {
  ExternalBackward given;
  for (int position = 0; position < op.operand_count(); ++position) {
    given.operands.push_back(Access::tensor(b, op.operand(position).id));
    given.wanted.push_back(op.wants(position));
  }
  for (int number = 0; number < result_count; ++number) {
    given.results.push_back(Access::tensor(b, op.result(number).id));
    given.cotangents.push_back(Access::tensor(b, op.cotangent(number).id));
  }
  std::vector<std::optional<Tensor>> gradients;
  try {
    gradients = definition.derivative(given);
  } catch (const Error& error) {
    fail("{} (in the derivative of {})", error.what(), definition.name);
  }
  if (std::ssize(gradients) != op.operand_count()) {
    b.refuse("the derivative of {} must give an entry for each of {} operands, and gives {}", definition.name,
             op.operand_count(), gradients.size());
  }
  for (int position = 0; position < op.operand_count(); ++position) {
    if (!gradients[position] || !op.wants(position)) continue;
    if (&Access::builder(*gradients[position]) != &b)
      b.refuse("the derivative of {} gives a tensor of another fusion", definition.name);
    const TensorId gradient = Access::id(*gradients[position]), operand = op.operand(position).id;
    if (b[gradient].is_number || !b.unify_shapes(operand, gradient)) {
      b.refuse("the derivative of {} must give operand {} a tensor of shape {}, and gives {}",
               definition.name, position, b.describe(b[operand].shape),
               b[gradient].is_number ? "a number" : b.describe(b[gradient].shape));
    }
    // Rounded here, or `give` might make the op that computes it round, and the caller may have placed that
    // op.
    op.give(position, op.at(convert(b, gradient, b[operand].dtype)));
  }
}

}  // namespace

ExternalOp::ExternalOp(ExternalOpDefinition definition)
    : definition_(std::make_shared<const ExternalOpDefinition>(std::move(definition))) {
  const ExternalOpDefinition& op = *definition_;
  if (op.name.empty() || op.name.size() > kMaxNameBytes)
    fail("the name of an external op has 1 to {} bytes, and this one has {}", kMaxNameBytes, op.name.size());
  if (op.alignment < 1 || op.alignment > kMaxExternalAlignment ||
      !std::has_single_bit(static_cast<unsigned>(op.alignment)))
    fail("{}: its alignment must be a power of two up to {}, and is {}", op.name, kMaxExternalAlignment,
         op.alignment);
  if (!std::isfinite(op.flops) || op.flops < 0)
    fail("{}: its flops must be finite and not negative, and are {}", op.name, op.flops);
  const EinsumRule checked(op);
}

std::vector<Tensor> ExternalOp::operator()(const std::vector<Operand>& operands) const {
  const ExternalOpDefinition& op = *definition_;
  if (Passed(operands).owner == nullptr) fail("{}: needs a tensor as its first operand", op.name);
  Call call("external", {op.name, operands});
  Builder& b = call.builder();
  std::vector<TensorId> ids;
  std::vector<int> ranks;
  for (const Operand& operand : operands) ranks.push_back(b[ids.emplace_back(call.operand(operand))].rank());
  if (b[ids[0]].is_number) fail("{}: needs a tensor as its first operand", op.name);

  EinsumRule rule(op);
  rule.fit_to(ranks);
  ir::ExternalFunction function{definition_, op.name, op.rule, rule.factors(), op.flops};
  function.factors.flops = ir::external_flops;
  LetterExtents extents(b, op.name);
  for (int position = 0; position < std::ssize(ids); ++position) {
    for (int d = 0; d < ranks[position]; ++d) {
      if (extents.meet(rule.operand(position)[d], Expr(b[ids[position]].shape[d]),
                       fmt::format("operand {}", position)))
        function.points.push_back({position, d});
    }
  }
  const std::vector<std::pair<DType, Shape>> types = types_of_results(call, op, rule, ids, extents);
  record_description(call, op, types);

  const ir::External applied{std::make_shared<const ir::ExternalFunction>(std::move(function))};
  std::vector<TensorId> results = b.add_results(ir::LibraryCall{applied}, ids, types);
  if (op.derivative) {
    b.define_derivative({ids, results,
                         [definition = definition_, count = static_cast<int>(results.size())](
                             ir::Backward& backward, Builder& builder) {
                           apply_derivative(*definition, count, backward, builder);
                         }});
  }
  return call.finish_all(std::move(results));
}

}  // namespace meshfuse
