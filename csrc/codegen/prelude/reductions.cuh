// Combining reduction states; a state's fields start at `state[at]`. Each formula gives the same bits
// with its two sides exchanged, so all threads of a butterfly agree.

// Step 0 of a butterfly pairs the lanes that are `Farthest` apart, and each later one halves that.
template <int Farthest, typename T>
DEVICE T shuffle(T value, i32 step) {
  const i32 mask = Farthest >> step;
  if constexpr (sizeof(T) == 8) {
    const u64 bits = bit_cast<u64>(value);
    return bit_cast<T>(u64(shuffle_xor(u32(bits >> 32), mask)) << 32 | shuffle_xor(u32(bits), mask));
  } else {
    return bit_cast<T>(shuffle_xor(bit_cast<u32>(value), mask));
  }
}

template <typename T, int N>
DEVICE void combine_sum(Registers<T, N>& state, int at, T other) {
  state.set(at, op::add(state[at], other));
}
template <typename T, int N>
DEVICE void combine_amax(Registers<T, N>& state, int at, T other) {
  state.set(at, op::maximum(state[at], other));
}
template <typename T, int N>
DEVICE void combine_amin(Registers<T, N>& state, int at, T other) {
  state.set(at, op::minimum(state[at], other));
}

// An integer that orders as argmax does: NaN above everything, and the two zeros equal.
template <typename T>
DEVICE i64 order_key(T x) {
  if constexpr (op::is_float<T>) {
    using Bits = typename Either<sizeof(T) == 8, i64, i32>::Type;
    const Bits magnitude = bit_cast<Bits>(op::abs(x));
    return x != x ? Bits(~0ull >> (65 - 8 * sizeof(T))) : x < 0 ? -magnitude : magnitude;
  } else {
    return x;
  }
}

template <int N>
DEVICE void combine_argmax(Registers<i64, N>& state, int at, i64 key, i64 position) {
  const bool wins = key > state[at] || (key == state[at] && position < state[at + 1]);
  state.set(at, wins ? key : state[at]);
  state.set(at + 1, wins ? position : state[at + 1]);
}

// Chan's update, which never subtracts two large sums.
template <typename T, int N>
DEVICE void combine_moments(Registers<T, N>& state, int at, T count, T mean, T squares) {
  const T own_count = state[at], own_mean = state[at + 1];
  const T total = own_count + count;
  const T share = T(1) / greater(total, T(1));
  const bool one_is_empty = own_count == 0 || count == 0;
  const T distance = one_is_empty ? T(0) : mean - own_mean;
  const T between = own_mean * (own_count * share) + mean * (count * share);
  state.set(at, total);
  state.set(at + 1, distance != 0 ? between : count == 0 ? own_mean : mean);
  state.set(at + 2, (state[at + 2] + squares) + distance * distance * (own_count * count * share));
}

template <typename T, int N, int Lanes>
DEVICE void add_lanes_moments(Registers<T, N>& state, int at, const Registers<T, Lanes>& lanes, int) {
  T excess = 0, squares = 0;
  UNROLLED for (int i = 1; i < Lanes; ++i) excess += lanes[i] - lanes[0];
  const T mean = op::fma(excess, T(1) / Lanes, lanes[0]);
  UNROLLED for (int i = 0; i < Lanes; ++i) squares = op::fma(lanes[i] - mean, lanes[i] - mean, squares);
  combine_moments(state, at, T(Lanes), mean, squares);
}

template <bool Approximate, typename T>
DEVICE T exponential(T x) {
  if constexpr (Approximate && sizeof(T) == 4)
    return fast::exp(x);
  else
    return op::exp(x);
}

// While everything so far is -inf, subtracting the maximum would make NaN of what should be 0.
template <typename T>
DEVICE T finite_shift(T maximum) {
  return maximum == T(bit_cast<f32>(0xff800000u)) ? T(0) : maximum;
}

template <bool Approximate, typename T, int N>
DEVICE void combine_logsumexp(Registers<T, N>& state, int at, T maximum, T sum) {
  const T top = op::maximum(state[at], maximum), shift = finite_shift(top);
  state.set(at + 1, state[at + 1] * exponential<Approximate>(state[at] - shift) +
                        sum * exponential<Approximate>(maximum - shift));
  state.set(at, top);
}

// Rescales once for the whole vector.
template <bool Approximate, typename T, int N, int Lanes>
DEVICE void add_lanes_logsumexp(Registers<T, N>& state, int at, const Registers<T, Lanes>& lanes, int) {
  T top = state[at];
  UNROLLED for (int i = 0; i < Lanes; ++i) top = op::maximum(top, lanes[i]);
  const T shift = finite_shift(top);
  T sum = state[at + 1] * exponential<Approximate>(state[at] - shift);
  UNROLLED for (int i = 0; i < Lanes; ++i) sum += exponential<Approximate>(lanes[i] - shift);
  state.set(at, top);
  state.set(at + 1, sum);
}
