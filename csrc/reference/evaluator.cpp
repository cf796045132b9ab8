#include "reference/evaluator.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "meshfuse/interrupt.h"
#include "ops/narrow_float.h"
#include "ops/number_evaluation.h"
#include "reference/host_ops.h"
#include "support/check.h"
#include "support/dtype.h"
#include "support/overloaded.h"

namespace meshfuse::reference {
namespace {

using ir::TensorId;

bool is_inexact(ir::Pointwise op) {
  using enum ir::PointwiseKind;
  switch (op.kind) {
    case Exp:
    case Exp2:
    case Expm1:
    case Log:
    case Log2:
    case Log1p:
    case Rsqrt:
    case Sin:
    case Cos:
    case Tanh:
    case Erf:
    case Sigmoid:
    case Silu:
    case Gelu:
    case Pow:
    case Fma: return true;
    case Div:
    case Sqrt:
    case Reciprocal: return op.approximate;
    default: return false;
  }
}

void apply_pointwise(const ir::Tensor& tensor, ir::Pointwise op, Operands operands, Leeway& leeway,
                     HostTensor& result) {
  const DType work = compute_type(result.dtype);
  const bool moves = leeway.is_active() && may_round_differently(tensor);
  // The hardware's tanh is good to 11 bits; the library's functions to a few units in the last place.
  const double error = !moves ? 0 : (op.approximate ? 0x1p-10 : 4 * ops::epsilon_of(work));
  std::array<Number, 3> values;
  for (int64_t i = 0, count = result.element_count(); i < count; ++i) {
    for (size_t j = 0; j < operands.size(); ++j)
      values[j] = operands[j]->get(operands[j]->shape.empty() ? 0 : i);
    Number value = ops::evaluate_number(op.kind, std::span(values).first(operands.size()), work);
    if (moves) value = leeway.move(std::get<double>(value), std::fabs(std::get<double>(value)) * error);
    result.set(i, value);
  }
}

void fill_uniform(int64_t seed, int64_t stream, HostTensor& result) {
  std::array<std::uint32_t, 4> words{};
  for (int64_t i = 0, count = result.element_count(); i < count; ++i) {
    if (i % 4 == 0) words = philox(i / 4, stream, seed);
    result.set(i, (words[i % 4] >> 8) * 0x1p-24);
  }
}

void call_library(const ir::Tensor& tensor, Operands operands, Leeway& leeway, HostTensor& result) {
  std::visit(
      Overloaded{
          [&](const ir::Matmul&) { matmul(operands, leeway, result); },
          [&](const ir::ScaledMatmul&) { scaled_matmul(operands, leeway, result); },
          [&](const ir::Attention& op) { attention(operands, op.causal, tensor.result, leeway, result); },
          [&](const ir::AttentionGradients& op) {
            attention_gradient(operands, op.causal, tensor.result, leeway, result);
          },
          [](const ir::External&) { internal_error("an external op is evaluated with its fellow results"); },
      },
      tensor.as<ir::LibraryCall>()->function);
}

HostTensor evaluate_tensor(const ir::Tensor& tensor, Operands operands, const Bindings& sizes,
                           std::span<const Number> scalars, Leeway& leeway) {
  HostTensor result = HostTensor::zeros(tensor.dtype, concrete_shape(tensor.shape, sizes));
  const auto same_bytes = [&] {
    MESHFUSE_ASSERT(operands[0]->bytes.size() == result.bytes.size());
    result.bytes = operands[0]->bytes;
  };
  std::visit(
      Overloaded{
          [](const ir::Input&) { internal_error("an input is given, not evaluated"); },
          [&](const ir::Constant& op) { result.set(0, op.value); },
          [&](const ir::ScalarParameter& op) { result.set(0, scalars[op.position]); },
          [&](const ir::SizeValue& op) { result.set(0, evaluate(op.size, sizes)); },
          [&](const ir::Pointwise& op) {
            if (op.kind == ir::PointwiseKind::Bitcast) return same_bytes();
            apply_pointwise(tensor, op, operands, leeway, result);
          },
          [&](const ir::Iota&) {
            for (int64_t i = 0; i < result.shape[0]; ++i) result.set(i, i);
          },
          [&](const ir::Random&) {
            fill_uniform(integer_at(*operands[0], 0), integer_at(*operands[1], 0), result);
          },
          [&](const ir::Broadcast& op) { broadcast(*operands[0], op.result_dims, result); },
          [&](const ir::Reshape&) { same_bytes(); },
          [&](const ir::Permute& op) { permute(*operands[0], op.dims, result); },
          [&](const ir::Slice& op) {
            slice(*operands[0], op.dim, evaluate(op.start, sizes), op.step, result);
          },
          [&](const ir::Concat& op) { concat(operands, op.dim, result); },
          [&](const ir::Gather& op) { gather(*operands[0], op.dim, *operands[1], result); },
          [&](const ir::Scatter& op) {
            (op.adds ? scatter_add : scatter_over)(operands, op.dim, leeway, result);
          },
          [&](const ir::Reduce& op) { reduce(op, *operands[0], leeway, result); },
          [&](const ir::Fields&) {
            HostTensor field = result;
            field.shape.push_back(1);
            slice(*operands[0], tensor.rank(), tensor.result, 1, field);
            result.bytes = std::move(field.bytes);
          },
          [&](const ir::Scan& op) { scan(op, *operands[0], leeway, result); },
          [&](const ir::Sort& op) { sort_rows(op, tensor.result, *operands[0], result); },
          [](const ir::SortKeys&) { internal_error("only a distributed graph sorts keys"); },
          [](const ir::ResizePiece&) { internal_error("only a distributed graph has pieces"); },
          [&](const ir::LibraryCall&) { call_library(tensor, operands, leeway, result); },
          [](const ir::Ring&) { internal_error("only a distributed graph has rings"); },
          [&](const ir::Reshard&) { same_bytes(); },
          [](const ir::SamePiece&) {
            fail("the reference evaluator has no devices, so it cannot evaluate from_local or to_local");
          },
          [&](const ir::Communicate&) { same_bytes(); },
          [&](const ir::PeerReshard&) { same_bytes(); },
      },
      tensor.op);
  return result;
}

/// For each tensor, the last that reads it: past the end for an output, and -1 if no output needs it.
std::vector<TensorId> last_readers(const ir::Graph& graph) {
  std::vector<TensorId> last(graph.size(), -1);
  for (const ir::OutputDeclaration& output : graph.outputs) last[output.tensor] = graph.size();
  for (TensorId id = graph.size(); id-- > 0;) {
    if (last[id] < 0) continue;
    for (const TensorId operand : graph[id].operands) last[operand] = std::max(last[operand], id);
  }
  return last;
}

}  // namespace

std::vector<HostTensor> evaluate_graph(const ir::Graph& graph, const HostTensors& inputs,
                                       const Bindings& sizes, std::span<const Number> scalars,
                                       Leeway leeway) {
  const std::vector<TensorId> last_reader = last_readers(graph);
  std::vector<HostTensor> computed(graph.size());
  const auto value_of = [&](TensorId id) {
    const auto* input = graph[id].as<ir::Input>();
    return input ? &inputs.at(graph.inputs[input->position].name) : &computed[id];
  };
  for (TensorId id = 0; id < graph.size(); ++id) {
    check_interrupt();
    const ir::Tensor& tensor = graph[id];
    if (last_reader[id] < 0 || tensor.as<ir::Input>()) continue;
    std::vector<const HostTensor*> operands(tensor.operands.size());
    std::ranges::transform(tensor.operands, operands.begin(), value_of);
    try {
      computed[id] = tensor.as<ir::External>() != nullptr
                         ? external_result(graph, id, operands, sizes, leeway)
                         : evaluate_tensor(tensor, operands, sizes, scalars, leeway);
    } catch (const Error& error) {
      throw Error(ir::located(tensor.origin, error.what()));
    }
    for (const TensorId operand : tensor.operands) {
      if (last_reader[operand] == id) computed[operand] = {};
    }
  }
  std::vector<HostTensor> outputs;
  outputs.reserve(graph.outputs.size());
  for (const ir::OutputDeclaration& output : graph.outputs) outputs.push_back(*value_of(output.tensor));
  return outputs;
}

std::vector<int64_t> concrete_shape(const layout::Shape& shape, const Bindings& sizes) {
  std::vector<int64_t> extents(shape.size());
  std::ranges::transform(shape, extents.begin(), [&](const Expr& extent) { return evaluate(extent, sizes); });
  return extents;
}

bool may_round_differently(const ir::Tensor& tensor) {
  if (!is_floating(tensor.dtype) || tensor.is_number) return false;
  // Wide addends may be added to and scaled before they are summed.
  if (tensor.sharding && !tensor.sharding->partial.empty()) return !is_narrow_float(tensor.dtype);
  if (const auto* op = tensor.as<ir::Pointwise>()) return is_inexact(*op);
  if (const auto* op = tensor.as<ir::Reduce>())
    return op->kind != ir::ReduceKind::Max && op->kind != ir::ReduceKind::Min;
  if (const auto* op = tensor.as<ir::Scatter>()) return op->adds;
  return tensor.as<ir::LibraryCall>() != nullptr || tensor.as<ir::Scan>() != nullptr;
}

}  // namespace meshfuse::reference
