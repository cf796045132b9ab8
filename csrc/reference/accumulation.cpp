// The primitives that combine many elements. They work wider than any device does, and round once.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "ir/dim_mapping.h"
#include "meshfuse/interrupt.h"
#include "ops/narrow_float.h"
#include "ops/number_evaluation.h"
#include "reference/host_ops.h"
#include "support/check.h"
#include "support/dtype.h"

namespace meshfuse::reference {
namespace {

using Wide = long double;
using State = std::array<Number, 3>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kLargestInteger = std::numeric_limits<int64_t>::max();

/// What summing in another order may change, for each unit of the addends' magnitudes.
double summation_error(DType dtype) { return 2 * ops::epsilon_of(compute_type(dtype)); }

struct RealSum {
  Wide total = 0;
  double magnitude = 0;

  void add(double term) {
    total += term;
    magnitude += std::fabs(term);
  }
  double finish(DType dtype, Leeway& leeway) const {
    return leeway.move(static_cast<double>(total), magnitude * summation_error(dtype));
  }
};

Number apply_binary(ir::PointwiseKind kind, const Number& a, const Number& b, DType dtype) {
  return ops::evaluate_number(kind, std::array{a, b}, dtype);
}

/// The elements, or states, that become one state.
struct Row {
  const HostTensor& values;
  int64_t start;
  int64_t length;
  int fields;  ///< 1 unless it holds states of several fields

  Number at(int64_t i, int field = 0) const { return values.get(((start + i) * fields) + field); }
  double real(int64_t i, int field = 0) const { return std::get<double>(at(i, field)); }
};

Number fold_row(const Row& row, ir::PointwiseKind kind, Number state) {
  for (int64_t i = 0; i < row.length; ++i) state = apply_binary(kind, state, row.at(i), row.values.dtype);
  return state;
}

Number sum_row(const Row& row, Leeway& leeway) {
  if (!is_floating(row.values.dtype)) return fold_row(row, ir::PointwiseKind::Add, int64_t{0});
  RealSum sum;
  for (int64_t i = 0; i < row.length; ++i) sum.add(row.real(i));
  return sum.finish(row.values.dtype, leeway);
}

/// Keys compare as their values do, with NaN above all.
int64_t ordering_key(const Number& value) {
  const auto* real = std::get_if<double>(&value);
  if (!real) return std::get<int64_t>(value);
  if (std::isnan(*real)) return kLargestInteger;
  const auto magnitude = std::bit_cast<int64_t>(std::fabs(*real));
  return *real < 0 ? -magnitude : magnitude;
}

State argmax_row(const Row& row) {
  int64_t best_key = -kLargestInteger - 1;
  int64_t best_position = kLargestInteger;
  for (int64_t i = 0; i < row.length; ++i) {
    const int64_t key = ordering_key(row.at(i));
    const int64_t position = row.fields > 1 ? std::get<int64_t>(row.at(i, 1)) : i;
    if (key > best_key || (key == best_key && position < best_position)) {
      best_key = key;
      best_position = position;
    }
  }
  return {best_key, best_position};
}

State moments_row(const Row& row, Leeway& leeway) {
  const bool states = row.fields > 1;
  const auto count_at = [&](int64_t i) { return states ? row.real(i, 0) : 1; };
  const auto mean_at = [&](int64_t i) { return row.real(i, states ? 1 : 0); };
  double count = 0;
  Wide total = 0;
  for (int64_t i = 0; i < row.length; ++i) {
    count += count_at(i);
    total += Wide{count_at(i)} * mean_at(i);
  }
  const Wide mean = count == 0 ? 0 : total / count;
  RealSum squares;
  for (int64_t i = 0; i < row.length; ++i) {
    const auto distance = static_cast<double>(mean_at(i) - mean);
    squares.add((count_at(i) * distance * distance) + (states ? row.real(i, 2) : 0));
    squares.magnitude += std::fabs(distance * mean_at(i));  // a device's running mean is rounded
  }
  return {count, static_cast<double>(mean), squares.finish(row.values.dtype, leeway)};
}

State log_sum_exp_row(const Row& row, Leeway& leeway) {
  const auto top = std::get<double>(fold_row(row, ir::PointwiseKind::Maximum, -kInfinity));
  RealSum sum;
  for (int64_t i = 0; i < row.length && top != -kInfinity; ++i) {
    sum.add(std::exp(row.real(i) - top) * (row.fields > 1 ? row.real(i, 1) : 1));
  }
  return {top, sum.finish(row.values.dtype, leeway)};
}

State reduce_row(ir::ReduceKind kind, const Row& row, Leeway& leeway) {
  // Converting an infinity gives an integer type's least or greatest value.
  const auto bound = [&](double infinity) { return ops::convert_number(infinity, row.values.dtype); };
  switch (kind) {
    case ir::ReduceKind::Sum: return {sum_row(row, leeway)};
    case ir::ReduceKind::Max: return {fold_row(row, ir::PointwiseKind::Maximum, bound(-kInfinity))};
    case ir::ReduceKind::Min: return {fold_row(row, ir::PointwiseKind::Minimum, bound(kInfinity))};
    case ir::ReduceKind::ArgMax: return argmax_row(row);
    case ir::ReduceKind::Moments: return moments_row(row, leeway);
    case ir::ReduceKind::LogSumExp: return log_sum_exp_row(row, leeway);
  }
  internal_error("unknown reduction");
}

std::vector<double> reals_of(const HostTensor& tensor) {
  std::vector<double> values(tensor.element_count());
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = real_at(tensor, i);
  return values;
}

}  // namespace

void reduce(const ir::Reduce& op, const HostTensor& x, Leeway& leeway, HostTensor& result) {
  const int fields = ir::field_count(op.kind);
  const int operand_fields = op.merges_states ? fields : 1;
  const int rank = static_cast<int>(x.shape.size()) - (operand_fields > 1 ? 1 : 0);
  std::vector<int> order = ir::other_dims(rank, op.dims);
  const size_t kept = order.size();
  order.insert(order.end(), op.dims.begin(), op.dims.end());
  if (operand_fields > 1) order.push_back(rank);

  HostTensor moved;
  if (!std::ranges::is_sorted(order)) {
    moved = HostTensor::zeros(x.dtype, x.shape);
    std::ranges::transform(order, moved.shape.begin(), [&](int dim) { return x.shape[dim]; });
    permute(x, order, moved);
  }
  const HostTensor& rows = std::ranges::is_sorted(order) ? x : moved;
  const int64_t row_count = extent_of(rows, 0, kept);
  const int64_t length = extent_of(rows, kept, rank);
  for (int64_t i = 0, states = result.element_count() / fields; i < states; ++i) {
    check_interrupt();
    // With a state for each block, the first block gets every element.
    const State state =
        reduce_row(op.kind, {rows, i * length, i < row_count ? length : 0, operand_fields}, leeway);
    for (int field = 0; field < fields; ++field) result.set((i * fields) + field, state[field]);
  }
}

void scan(const ir::Scan& op, const HostTensor& x, Leeway& leeway, HostTensor& result) {
  const int64_t length = x.shape[op.dim], stride = extent_of(x, op.dim + 1, x.shape.size());
  for (int64_t row = 0, rows = extent_of(x, 0, op.dim) * stride; row < rows; ++row) {
    check_interrupt();
    RealSum real;
    Number integer = int64_t{0};
    const auto sum_so_far = [&] { return is_floating(x.dtype) ? real.finish(x.dtype, leeway) : integer; };
    for (int64_t i = 0; i < length; ++i) {
      const int64_t at = (row / stride * length + (op.reversed ? length - 1 - i : i)) * stride + row % stride;
      if (op.exclusive) result.set(at, sum_so_far());
      if (is_floating(x.dtype)) {
        real.add(real_at(x, at));
      } else {
        integer = apply_binary(ir::PointwiseKind::Add, integer, x.get(at), x.dtype);
      }
      if (!op.exclusive) result.set(at, sum_so_far());
    }
  }
}

void scatter_add(Operands operands, int dim, Leeway& leeway, HostTensor& result) {
  const HostTensor& source = *operands[2];
  const std::vector<int64_t> targets = selected_positions(*operands[0], dim, *operands[1]);
  result = *operands[0];
  if (!is_floating(result.dtype)) {
    for (int64_t i = 0; i < std::ssize(targets); ++i) {
      result.set(targets[i],
                 apply_binary(ir::PointwiseKind::Add, result.get(targets[i]), source.get(i), result.dtype));
    }
    return;
  }
  std::vector<RealSum> sums(result.element_count());
  for (int64_t i = 0; i < std::ssize(sums); ++i) sums[i].add(real_at(result, i));
  for (int64_t i = 0; i < std::ssize(targets); ++i) sums[targets[i]].add(real_at(source, i));
  for (int64_t i = 0; i < std::ssize(sums); ++i) result.set(i, sums[i].finish(result.dtype, leeway));
}

void matmul(Operands operands, Leeway& leeway, HostTensor& result) {
  if (result.bytes.empty()) return;
  const std::vector<double> a = reals_of(*operands[0]);
  const std::vector<double> b = reals_of(*operands[1]);
  const int64_t m = result.shape[result.shape.size() - 2];
  const int64_t n = result.shape.back();
  const int64_t k = operands[0]->shape.back();
  const std::vector<double> bias = operands.size() > 2 ? reals_of(*operands[2]) : std::vector<double>(n);
  const int64_t batch_stride = operands[1]->shape.size() == 2 ? 0 : k * n;
  // Partial products cross devices in the result's type, and grow as the root of their length.
  const double error =
      summation_error(result.dtype) + (ops::epsilon_of(result.dtype) / std::sqrt(static_cast<double>(k + 1)));

  for (int64_t row = 0, rows = result.element_count() / n; row < rows; ++row) {
    check_interrupt();
    std::vector<double> totals = bias;
    std::vector<double> magnitudes(n);
    for (int64_t i = 0; i < k; ++i) {
      const double factor = a[(row * k) + i];
      const double* across = &b[(row / m * batch_stride) + (i * n)];
      for (int64_t j = 0; j < n; ++j) totals[j] += factor * across[j];
      for (int64_t j = 0; j < n && leeway.is_active(); ++j) magnitudes[j] += std::fabs(factor * across[j]);
    }
    for (int64_t j = 0; j < n; ++j) result.set((row * n) + j, leeway.move(totals[j], magnitudes[j] * error));
  }
}

void scaled_matmul(Operands operands, Leeway& leeway, HostTensor& result) {
  // Tensor cores keep fewer bits than an f32 has while they add up short runs of fp8 products.
  constexpr double kErrorOfFp8Sums = 0x1p-12;
  const std::vector<double> a = reals_of(*operands[0]), b = reals_of(*operands[1]);
  const int64_t m = result.shape[0], n = result.shape[1], k = operands[0]->shape[1];
  const double error =
      kErrorOfFp8Sums + (ops::epsilon_of(result.dtype) / std::sqrt(static_cast<double>(k + 1)));
  const auto scale = [&](size_t position, int64_t line) {
    if (position >= operands.size()) return 1.0;
    return real_at(*operands[position], operands[position]->shape.empty() ? 0 : line);
  };
  for (int64_t i = 0; i < m; ++i) {
    check_interrupt();
    for (int64_t j = 0; j < n; ++j) {
      double total = 0, magnitude = 0;
      for (int64_t p = 0; p < k; ++p) {
        const double term = a[(i * k) + p] * b[(p * n) + j];
        total += term;
        magnitude += std::fabs(term);
      }
      result.set((i * n) + j, leeway.move(total, magnitude * error) * scale(2, i) * scale(3, j));
    }
  }
}

}  // namespace meshfuse::reference
