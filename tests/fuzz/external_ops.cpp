// Four external ops on f32, which between them have each kind of letter, of strides and of operand.
#include "fuzz/external_ops.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "fuzz/random_ops.h"
#include "meshfuse/external_op.h"
#include "meshfuse/ops.h"
#include "meshfuse/program_text.h"
#include "support/check.h"

namespace meshfuse::fuzz {
namespace {

using Gradients = std::vector<std::optional<Tensor>>;

std::int64_t count_of(const ExternalTensor& tensor) {
  std::int64_t count = 1;
  for (const std::int64_t extent : tensor.shape) count *= extent;
  return count;
}

/// By row-major position, whatever the strides.
float& element(const ExternalTensor& tensor, std::int64_t position) {
  std::int64_t offset = tensor.strides.empty() ? position : 0;
  for (size_t dim = tensor.strides.size(); dim-- > 0;) {
    offset += position % tensor.shape[dim] * tensor.strides[dim];
    position /= tensor.shape[dim];
  }
  return static_cast<float*>(tensor.data)[offset];
}

void scale(const ExternalCall& call) {
  const float factor =
      std::visit([](auto value) { return static_cast<float>(value); }, call.operands[1].number.value());
  for (std::int64_t i = 0; i < count_of(call.results[0]); ++i)
    element(call.results[0], i) = element(call.operands[0], i) * factor;
}

/// It ignores the strides, as its definition allows.
void dot_of_rows(const ExternalCall& call) {
  const auto *x = static_cast<float*>(call.operands[0].data), *w = static_cast<float*>(call.operands[1].data);
  const std::int64_t length = call.operands[1].shape[0];
  for (std::int64_t row = 0; row < count_of(call.results[0]); ++row) {
    float& sum = static_cast<float*>(call.results[0].data)[row] = 0;
    for (std::int64_t k = 0; k < length; ++k) sum += x[(row * length) + k] * w[k];
  }
}

void aligned_dot_of_rows(const ExternalCall& call) {
  for (const ExternalTensor& operand : call.operands) {
    if (count_of(operand) > 0 && reinterpret_cast<std::uintptr_t>(operand.data) % 16 != 0)
      fail("an operand lacks the alignment that the op asks for");
  }
  dot_of_rows(call);
}

void running_extremes(const ExternalCall& call) {
  const std::int64_t length = call.operands[0].shape.back();
  for (std::int64_t start = 0; start < count_of(call.operands[0]); start += length) {
    const float* row = &element(call.operands[0], start);
    float *highest = &element(call.results[0], start), *lowest = &element(call.results[1], start);
    for (std::int64_t k = 0; k < length; ++k) {
      highest[k] = k == 0 ? row[0] : std::fmax(highest[k - 1], row[k]);
      lowest[k] = k == 0 ? row[0] : std::fmin(lowest[k - 1], row[k]);
    }
  }
}

/// Adds the global column, modulo 3, so it must be told where its piece starts.
void add_column(const ExternalCall& call) {
  const ExternalTensor& x = call.operands[0];
  for (std::int64_t i = 0; i < count_of(x); ++i)
    element(call.results[0], i) =
        element(x, i) + static_cast<float>((x.starts.back() + i % x.shape.back()) % 3);
}

Gradients gradients_of_dot(const ExternalBackward& backward) {
  const Tensor &x = backward.operands[0], cotangent = unsqueeze(backward.cotangents[0], -1);
  std::vector<int> rows(x.rank() - 1);
  std::iota(rows.begin(), rows.end(), 0);
  return {cotangent * backward.operands[1], rows.empty() ? cotangent * x : sum(cotangent * x, rows)};
}

std::vector<ExternalOp> all_external_ops() {
  const auto scale_back = [](const ExternalBackward& backward) {
    return Gradients{backward.cotangents[0] * backward.operands[1], std::nullopt};
  };
  const auto pass_back = [](const ExternalBackward& backward) { return Gradients{backward.cotangents[0]}; };
  return {ExternalOp({.name = "outside_scale",
                      .rule = "...k,->...k",
                      .cyclic = "k",
                      .run = scale,
                      .reference = scale,
                      .derivative = scale_back,
                      .strides = ExternalStrides::Any}),
          ExternalOp({.name = "outside_dot",
                      .rule = "...k,k->...",
                      .summed = "k",
                      .run = aligned_dot_of_rows,
                      .reference = dot_of_rows,
                      .derivative = gradients_of_dot,
                      .alignment = 16,
                      .flops = 2}),
          ExternalOp({.name = "outside_extremes",
                      .rule = "...k->...k,...k",
                      .whole = "k",
                      .run = running_extremes,
                      .reference = running_extremes,
                      .strides = ExternalStrides::DenseRows}),
          ExternalOp({.name = "outside_add_column",
                      .rule = "...k->...k",
                      .run = add_column,
                      .reference = add_column,
                      .derivative = pass_back,
                      .strides = ExternalStrides::Any})};
}

}  // namespace

Fusion read_with_external_ops(std::string_view text) {
  static const std::vector<ExternalOp> ops = all_external_ops();
  return read_program(text, {.external_ops = ops});
}

bool calls_external_ops(std::string_view text) { return text.find("outside_") != std::string_view::npos; }

Value random_external(Draft& draft, const Value& operand) {
  harness::Draws& draws = draft.draws;
  // The reference knows of no leeway for a function that it cannot see into.
  if (operand.rank() == 0 || operand.accuracy != Accuracy::Whole || operand.bound > 1000) return operand;
  const Value x = converted(draft, operand, DType::F32);
  if (draws.chance(25)) {
    return draft.define(call_text("outside_scale", {draft.use(x), draft.use(draft.number(true))}),
                        {Accuracy::Whole, 3 * x.bound});
  }
  if (draws.chance(30))
    return draft.define(call_text("outside_add_column", {draft.use(x)}), {Accuracy::Whole, x.bound + 2});
  const Contents sums = sum_of({Accuracy::Whole, 4 * x.bound}, x.shape.back().value, DType::F32);
  if (sums.accuracy == Accuracy::Whole && draws.chance(60)) {
    const Value weights = draft.input(DType::I8, {x.shape.back()});
    return draft.define(call_text("outside_dot", {draft.use(x), "cast(" + draft.use(weights) + ", f32)"}),
                        sums);
  }
  const std::string highest = draft.fresh_name('t'), lowest = draft.fresh_name('t');
  draft.text += highest + ", " + lowest + " = " + call_text("outside_extremes", {draft.use(x)}) + "\n";
  if (draws.chance(60)) draft.define(call_text("clone", {lowest}), x);
  return draft.define(call_text("clone", {highest}), x);
}

}  // namespace meshfuse::fuzz
