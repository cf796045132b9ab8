#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <utility>
#include <vector>

#include "meshfuse/fusion.h"

// Names, broadcasting, type promotion, negative dims, NaN and empty tensors follow PyTorch. At least
// one operand of each op must belong to a fusion; see `Fusion::number`.
namespace meshfuse {

MESHFUSE_API Tensor clone(const Operand& x);
MESHFUSE_API Tensor neg(const Operand& x);
MESHFUSE_API Tensor abs(const Operand& x);
MESHFUSE_API Tensor sign(const Operand& x);
MESHFUSE_API Tensor floor(const Operand& x);
MESHFUSE_API Tensor ceil(const Operand& x);
MESHFUSE_API Tensor round(const Operand& x);
MESHFUSE_API Tensor trunc(const Operand& x);
MESHFUSE_API Tensor exp(const Operand& x);
MESHFUSE_API Tensor exp2(const Operand& x);
MESHFUSE_API Tensor expm1(const Operand& x);
MESHFUSE_API Tensor log(const Operand& x);
MESHFUSE_API Tensor log2(const Operand& x);
MESHFUSE_API Tensor log1p(const Operand& x);
MESHFUSE_API Tensor sqrt(const Operand& x);
MESHFUSE_API Tensor rsqrt(const Operand& x);
MESHFUSE_API Tensor reciprocal(const Operand& x);
MESHFUSE_API Tensor sin(const Operand& x);
MESHFUSE_API Tensor cos(const Operand& x);
MESHFUSE_API Tensor tanh(const Operand& x);
MESHFUSE_API Tensor erf(const Operand& x);
MESHFUSE_API Tensor sigmoid(const Operand& x);
MESHFUSE_API Tensor relu(const Operand& x);
MESHFUSE_API Tensor silu(const Operand& x);
MESHFUSE_API Tensor gelu(const Operand& x);
MESHFUSE_API Tensor isnan(const Operand& x);
MESHFUSE_API Tensor logical_not(const Operand& x);
MESHFUSE_API Tensor bitwise_not(const Operand& x);

MESHFUSE_API Tensor add(const Operand& a, const Operand& b);
MESHFUSE_API Tensor sub(const Operand& a, const Operand& b);
MESHFUSE_API Tensor mul(const Operand& a, const Operand& b);
MESHFUSE_API Tensor div(const Operand& a, const Operand& b);
MESHFUSE_API Tensor floor_divide(const Operand& a, const Operand& b);
MESHFUSE_API Tensor remainder(const Operand& a, const Operand& b);
MESHFUSE_API Tensor fmod(const Operand& a, const Operand& b);
MESHFUSE_API Tensor pow(const Operand& a, const Operand& b);
MESHFUSE_API Tensor maximum(const Operand& a, const Operand& b);
MESHFUSE_API Tensor minimum(const Operand& a, const Operand& b);
MESHFUSE_API Tensor eq(const Operand& a, const Operand& b);
MESHFUSE_API Tensor ne(const Operand& a, const Operand& b);
MESHFUSE_API Tensor lt(const Operand& a, const Operand& b);
MESHFUSE_API Tensor le(const Operand& a, const Operand& b);
MESHFUSE_API Tensor gt(const Operand& a, const Operand& b);
MESHFUSE_API Tensor ge(const Operand& a, const Operand& b);
MESHFUSE_API Tensor logical_and(const Operand& a, const Operand& b);
MESHFUSE_API Tensor logical_or(const Operand& a, const Operand& b);
MESHFUSE_API Tensor bitwise_and(const Operand& a, const Operand& b);
MESHFUSE_API Tensor bitwise_or(const Operand& a, const Operand& b);
MESHFUSE_API Tensor bitwise_xor(const Operand& a, const Operand& b);
/// A count that is negative, or as large as the dtype's width, shifts every bit out.
MESHFUSE_API Tensor bitwise_left_shift(const Operand& a, const Operand& b);
/// The same. A signed type is filled with its sign.
MESHFUSE_API Tensor bitwise_right_shift(const Operand& a, const Operand& b);

inline Tensor operator-(const Operand& x) { return neg(x); }
inline Tensor operator+(const Operand& a, const Operand& b) { return add(a, b); }
inline Tensor operator-(const Operand& a, const Operand& b) { return sub(a, b); }
inline Tensor operator*(const Operand& a, const Operand& b) { return mul(a, b); }
inline Tensor operator/(const Operand& a, const Operand& b) { return div(a, b); }
inline Tensor operator%(const Operand& a, const Operand& b) { return remainder(a, b); }

MESHFUSE_API Tensor where(const Operand& condition, const Operand& a, const Operand& b);
MESHFUSE_API Tensor clamp(const Operand& x, const std::optional<Operand>& min,
                          const std::optional<Operand>& max);
/// `saturate` first clamps to the finite range of `dtype`. A cast number is a tensor of rank 0.
MESHFUSE_API Tensor cast(const Operand& x, DType dtype, bool saturate = false);
/// The same bits as a `dtype` of the same width.
MESHFUSE_API Tensor bitcast(const Tensor& x, DType dtype);

/// One extent may be -1.
MESHFUSE_API Tensor reshape(const Tensor& x, const std::vector<Size>& shape);
MESHFUSE_API Tensor permute(const Tensor& x, const std::vector<int>& dims);
MESHFUSE_API Tensor transpose(const Tensor& x, int d0, int d1);
/// An extent of -1 keeps the dim as it is.
MESHFUSE_API Tensor expand(const Tensor& x, const std::vector<Size>& shape);
MESHFUSE_API Tensor unsqueeze(const Tensor& x, int dim);
MESHFUSE_API Tensor squeeze(const Tensor& x, int dim);
/// Python's `start:stop:step`, with a positive step.
MESHFUSE_API Tensor slice(const Tensor& x, int dim, const std::optional<Size>& start,
                          const std::optional<Size>& stop, std::int64_t step = 1);
/// A negative amount removes elements.
MESHFUSE_API Tensor pad(const Tensor& x, int dim, const Size& before, const Size& after,
                        const Operand& value = 0);
MESHFUSE_API Tensor cat(const std::vector<Tensor>& tensors, int dim = 0);
MESHFUSE_API Tensor flip(const Tensor& x, const std::vector<int>& dims);
/// One shift for each dim. Without dims, one shift of the flattened tensor.
MESHFUSE_API Tensor roll(const Tensor& x, const std::vector<Size>& shifts, const std::vector<int>& dims = {});

// An index outside [0, n) is masked, and reported by the executor.
MESHFUSE_API Tensor index_select(const Tensor& x, int dim, const Tensor& index);
MESHFUSE_API Tensor gather(const Tensor& x, int dim, const Tensor& index);
MESHFUSE_API Tensor index_add(const Tensor& x, int dim, const Tensor& index, const Tensor& source);
/// Where the index names one place twice, any one of the values may win.
MESHFUSE_API Tensor index_copy(const Tensor& x, int dim, const Tensor& index, const Tensor& source);
/// The same. `source` is a tensor at least as large as `index`, or a number.
MESHFUSE_API Tensor scatter(const Tensor& x, int dim, const Tensor& index, const Operand& source);
MESHFUSE_API Tensor scatter_add(const Tensor& x, int dim, const Tensor& index, const Operand& source);

/// The dims to reduce: one, several, or all if none is given.
struct Dims {
  Dims() = default;
  Dims(int dim) : values{dim} {}  // NOLINT(google-explicit-constructor)
  Dims(std::initializer_list<int> dims) : values(dims) {}
  Dims(std::vector<int> dims) : values(std::move(dims)) {}  // NOLINT(google-explicit-constructor)
  std::vector<int> values;
};

MESHFUSE_API Tensor sum(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
MESHFUSE_API Tensor mean(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
MESHFUSE_API Tensor amax(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
MESHFUSE_API Tensor amin(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
/// The first position of the maximum, row-major among the reduced dims. NaN is the largest value.
MESHFUSE_API Tensor argmax(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
/// The same for the minimum, which NaN is too.
MESHFUSE_API Tensor argmin(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
MESHFUSE_API Tensor logsumexp(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
MESHFUSE_API Tensor var(const Tensor& x, const Dims& dims = {}, bool keepdim = false,
                        const Operand& correction = 1);

/// Running sums. Those of integers and bools are i64.
MESHFUSE_API Tensor cumsum(const Tensor& x, int dim);
/// The values in order, then their i64 indices. NaN is the largest value, -0 equals +0, and equal values come
/// in the order of their indices.
MESHFUSE_API std::vector<Tensor> sort(const Tensor& x, int dim = -1, bool descending = false);
/// The first `k` of what `sort` gives, descending if `largest`.
MESHFUSE_API std::vector<Tensor> topk(const Tensor& x, const Size& k, int dim = -1, bool largest = true);

MESHFUSE_API Tensor softmax(const Tensor& x, int dim);
MESHFUSE_API Tensor log_softmax(const Tensor& x, int dim);
/// Over the last dim. The result has the dtype of `x`.
MESHFUSE_API Tensor rms_norm(const Tensor& x, const std::optional<Tensor>& weight, const Operand& eps);
MESHFUSE_API Tensor layer_norm(const Tensor& x, const std::optional<Tensor>& weight,
                               const std::optional<Tensor>& bias, const Operand& eps);
/// One loss for each row of `logits` [..., classes]; 0 where the target is -100.
MESHFUSE_API Tensor cross_entropy(const Tensor& logits, const Tensor& target);

/// softmax(scale q k') v on [batch, heads, length, width]. k and v may have fewer heads, each of which serves
/// consecutive heads of q, and another length; v may have another width. With `causal`, query i sees keys 0
/// to i. `scale` is a number, by default 1 / sqrt(width).
MESHFUSE_API Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, bool causal = false,
                              const std::optional<Operand>& scale = {});

/// `out_dtype` may be f32 for f16 and bf16 operands.
MESHFUSE_API Tensor matmul(const Tensor& a, const Tensor& b, std::optional<DType> out_dtype = {});
MESHFUSE_API Tensor linear(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias = {},
                           std::optional<DType> out_dtype = {});
/// `a` [..., m, k] times `b` [k, n], both fp8, times both scales. A scale is a number or an f32 tensor with
/// one element, or with one for each row of `a` ([..., m, 1]) or each column of `b` ([1, n]).
MESHFUSE_API Tensor scaled_matmul(const Tensor& a, const Tensor& b, const Operand& scale_a,
                                  const Operand& scale_b, DType out_dtype);

/// The gradient of `y` with respect to each of `xs`, in that one's dtype; zeros where `y` does not depend on
/// it. Without a cotangent, `y` has rank 0. With one, this is the gradient of sum(y * cotangent).
MESHFUSE_API std::vector<Tensor> grad(const Tensor& y, const std::vector<Tensor>& xs,
                                      const std::optional<Tensor>& cotangent = {});
/// The same value, through which no gradient flows.
MESHFUSE_API Tensor detach(const Tensor& x);

struct ReshardOptions {
  std::vector<Partial> partial;
  std::optional<Mesh> mesh;  ///< by default that of the axes named, else the tensor's
};

/// Pins a sharding in mid-program. `shard` has one entry a dim; empty is replicated.
MESHFUSE_API Tensor reshard(const Tensor& x, const std::vector<Shard>& shard,
                            const ReshardOptions& options = {});

// A *local* tensor is a replicated one of which each device has a value of its own. These two join code that
// was written for one device to the mesh. They have no derivatives and no reference.

/// The tensor that lies as `shard` and `partial` say, and whose piece on each device is `x`. It moves
/// nothing.
MESHFUSE_API Tensor from_local(const Tensor& x, const std::vector<Shard>& shard,
                               const std::vector<Partial>& partial = {});
/// Reshards `x` into even chunks, and gives each device's piece as a local tensor.
MESHFUSE_API Tensor to_local(const Tensor& x, const std::vector<Shard>& shard);

}  // namespace meshfuse
