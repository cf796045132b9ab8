// For results of 16 bits or fewer, where the hardware's approximations cannot show.
namespace fast {

DEVICE f32 exp2(f32 x) { return approximate_exp2(x); }

DEVICE f32 exp(f32 x) { return approximate_exp2(x * 1.44269504f); }

DEVICE f32 sigmoid(f32 x) { return approximate_reciprocal(1.f + approximate_exp2(x * -1.44269504f)); }

DEVICE f32 silu(f32 x) { return x * sigmoid(x); }

// Near zero the difference would cancel, and two terms of the series are enough.
DEVICE f32 tanh(f32 x) {
  return fabsf(x) < 0.0625f ? fmaf(x * x * x, -1.f / 3, x) : fmaf(sigmoid(2.f * x), 2.f, -1.f);
}

// The normal distribution's tail by Abramowitz and Stegun 26.2.17, to within 1e-7.
DEVICE f32 gelu(f32 x) {
  const f32 t = approximate_reciprocal(fmaf(fabsf(x), 0.2316419f, 1.f));
  const f32 series =
      t * fmaf(t, fmaf(t, fmaf(t, fmaf(t, 0.530702714f, -0.726576013f), 0.710706871f), -0.142248368f),
               0.127414796f);
  const f32 tail = series * approximate_exp2(x * x * -0.72134752f);
  return x * (f32(x >= 0.f) - copysignf(tail, x));
}

}  // namespace fast
