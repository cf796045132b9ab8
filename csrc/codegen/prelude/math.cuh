// The pointwise ops that <math.h> lacks, with PyTorch's meaning. Integers wrap, and dividing one by zero
// gives zero.
namespace op {

DEVICE f32 exp(f32 x) { return ::expf(x); }
DEVICE f64 exp(f64 x) { return ::exp(x); }

DEVICE f32 erf(f32 x) { return ::erff(x); }
DEVICE f64 erf(f64 x) { return ::erf(x); }

DEVICE f32 floor(f32 x) { return ::floorf(x); }
DEVICE f64 floor(f64 x) { return ::floor(x); }

DEVICE f32 fmod(f32 a, f32 b) { return ::fmodf(a, b); }
DEVICE f64 fmod(f64 a, f64 b) { return ::fmod(a, b); }

DEVICE f32 fma(f32 a, f32 b, f32 c) { return ::fmaf(a, b, c); }
DEVICE f64 fma(f64 a, f64 b, f64 c) { return ::fma(a, b, c); }

template <typename T>
constexpr bool is_float = T(1) / T(2) != T(0);

// Signed overflow is undefined in C++, so integers are added and multiplied as these.
template <typename T>
using Wrapping = typename Either<is_float<T>, T, typename Either<sizeof(T) == 8, u64, u32>::Type>::Type;

template <typename T>
DEVICE T add(T a, T b) {
  return Wrapping<T>(a) + Wrapping<T>(b);
}

template <typename T>
DEVICE T sub(T a, T b) {
  return Wrapping<T>(a) - Wrapping<T>(b);
}

template <typename T>
DEVICE T mul(T a, T b) {
  return Wrapping<T>(a) * Wrapping<T>(b);
}

template <typename T>
DEVICE T neg(T x) {
  return -Wrapping<T>(x);
}

template <typename T>
DEVICE T abs(T x) {
  return x < 0 ? neg(x) : x;
}

template <typename T>
DEVICE T sign(T x) {
  return T((x > 0) - (x < 0));
}

template <typename T>
DEVICE T reciprocal(T x) {
  return T(1) / x;
}

template <typename T>
DEVICE bool isnan(T x) {
  return x != x;
}

template <typename T>
DEVICE T bitwise_not(T x) {
  return ~x;
}
DEVICE bool bitwise_not(bool x) { return !x; }

// C++ leaves a float that is out of range undefined; this clamps it, and makes NaN zero.
template <typename Integer, typename T>
DEVICE Integer to_integer(T x) {
  constexpr Integer highest = Integer(~0ull >> (65 - 8 * sizeof(Integer)));
  return x != x ? 0 : x >= T(highest) ? highest : x <= T(-highest - 1) ? -highest - 1 : Integer(x);
}

template <typename T>
DEVICE T maximum(T a, T b) {
  return a != a || a > b ? a : b;
}
DEVICE f32 maximum(f32 a, f32 b) { return max_keeping_nan(a, b); }

template <typename T>
DEVICE T minimum(T a, T b) {
  return a != a || a < b ? a : b;
}
DEVICE f32 minimum(f32 a, f32 b) { return min_keeping_nan(a, b); }

template <typename T>
DEVICE T relu(T x) {
  return maximum(x, T(0));
}

template <typename T>
DEVICE T sigmoid(T x) {
  return T(1) / (T(1) + exp(-x));
}

template <typename T>
DEVICE T silu(T x) {
  return x / (T(1) + exp(-x));
}

template <typename T>
DEVICE T gelu(T x) {
  return T(0.5) * x * (T(1) + erf(x * T(0.70710678118654752440)));
}

// Only integers reach this one. The lowest over -1 would trap.
template <typename T>
DEVICE T fmod(T a, T b) {
  return b == 0 || i64(b) == -1 ? T(0) : T(a % b);
}

template <typename T>
DEVICE T remainder(T a, T b) {
  const T rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? T(rest + b) : rest;
}

template <typename T>
DEVICE T floor_divide(T a, T b) {
  const T rest = fmod(a, b);
  const bool overshoots = rest != 0 && (rest < 0) != (b < 0);
  if constexpr (is_float<T>) {
    if (b == 0) return a / b;
    const T near = (a - rest) / b - T(overshoots);
    if (near == 0) return T(::copysign(0.0, f64(a / b)));
    return near - floor(near) > T(0.5) ? floor(near) + T(1) : floor(near);
  } else {
    return b == 0 ? T(0) : i64(b) == -1 ? neg(a) : T(a / b - overshoots);
  }
}

template <typename T>
DEVICE T pow(T base, T exponent) {
  if (exponent < 0) return base == 1 || i64(base) == -1 ? (exponent & 1 ? base : T(1)) : T(0);
  T result = 1;
  for (; exponent != 0; exponent >>= 1, base = mul(base, base)) {
    if (exponent & 1) result = mul(result, base);
  }
  return result;
}

}  // namespace op
