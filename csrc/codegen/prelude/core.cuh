// Index arithmetic, arrays of registers, and moves between those and memory.

template <bool First, typename A, typename B>
struct Either {
  using Type = A;
};
template <typename A, typename B>
struct Either<false, A, B> {
  using Type = B;
};

template <typename A, typename B>
DEVICE auto lesser(A a, B b) -> decltype(a + b) {
  return a < b ? a : b;
}
template <typename A, typename B>
DEVICE auto greater(A a, B b) -> decltype(a + b) {
  return a < b ? b : a;
}

// These round down. `quot` and `rem` take no negative operand. A divisor of 0 never traps.
template <typename A, typename B>
DEVICE auto quot(A a, B d) -> decltype(a + d) {
  using Unsigned = typename Either<sizeof(a + d) == 8, u64, u32>::Type;
  return Unsigned(a) / Unsigned(greater(d, 1));
}
template <typename A, typename B>
DEVICE auto rem(A a, B d) -> decltype(a + d) {
  return a - quot(a, d) * d;
}
template <typename A, typename B>
DEVICE auto floor_quot(A a, B d) -> decltype(a + d) {
  return a < 0 ? ~quot(~a, d) : quot(a, d);
}
template <typename A, typename B>
DEVICE auto floor_rem(A a, B d) -> decltype(a + d) {
  return a - floor_quot(a, d) * d;
}

// Division by a run-time size as a multiplication; the host finds the two numbers.
struct Divisor {
  u32 multiplier, shift;
};
DEVICE i32 quot(i32 a, Divisor d) { return (multiply_high(a, d.multiplier) + a) >> d.shift; }

// One memory instruction's worth.
template <typename Word, int Count>
struct alignas(sizeof(Word) * Count) Chunk {
  Word words[Count];
};

// Elements narrower than a register share one, as they do in memory. Every index must be known once
// loops are unrolled, or the array would live in local memory.
template <typename T, int N>
struct Registers {
  static constexpr bool packed = sizeof(T) < 4;
  static constexpr int per_word = packed ? 4 / sizeof(T) : 1;
  using Word = typename Either<packed, u32, T>::Type;
  template <int Width>
  using Small = typename Either<sizeof(T) * Width == 1, u8, u16>::Type;
  template <int Width>
  using Piece =
      typename Either<(Width < per_word), Small<Width>, Chunk<Word, (Width + per_word - 1) / per_word>>::Type;

  Word words[(N + per_word - 1) / per_word] = {};

  template <int Width>
  DEVICE Piece<Width> get(int at) const {
    if constexpr (Width < per_word) {
      return words[at / per_word] >> at % per_word * 8 * sizeof(T);
    } else {
      Piece<Width> piece;
      UNROLLED for (int i = 0; i < Width / per_word; ++i) piece.words[i] = words[at / per_word + i];
      return piece;
    }
  }

  template <int Width>
  DEVICE void put(int at, Piece<Width> piece) {
    if constexpr (Width < per_word) {
      const int shift = at % per_word * 8 * sizeof(T);
      words[at / per_word] = (words[at / per_word] & ~(u32(Piece<Width>(~0u)) << shift)) | u32(piece)
                                                                                               << shift;
    } else {
      UNROLLED for (int i = 0; i < Width / per_word; ++i) words[at / per_word + i] = piece.words[i];
    }
  }

  DEVICE T operator[](int at) const {
    if constexpr (packed)
      return T(get<1>(at));
    else
      return words[at];
  }

  DEVICE void set(int at, T value) {
    if constexpr (packed)
      put<1>(at, value);
    else
      words[at] = value;
  }
};

template <int Width, typename T, int N, typename Pointer, typename Index>
DEVICE void load(Registers<T, N>& to, int at, Pointer tensor, Index element) {
  to.template put<Width>(at, load_global<typename Registers<T, N>::template Piece<Width>>(tensor, element));
}
template <int Width, typename T, int N, typename Pointer, typename Index>
DEVICE void store(const Registers<T, N>& from, int at, Pointer tensor, Index element) {
  store_global(tensor, element, from.template get<Width>(at));
}

// `element` counts from the start of the shared arena.
template <int Width, typename T, int N>
DEVICE void load_staged(Registers<T, N>& to, int at, i32 element) {
  to.template put<Width>(
      at, load_shared<typename Registers<T, N>::template Piece<Width>>(element * i32(sizeof(T))));
}
template <int Width, typename T, int N>
DEVICE void store_staged(const Registers<T, N>& from, int at, i32 element) {
  store_shared(element * i32(sizeof(T)), from.template get<Width>(at));
}

// An index out of range becomes `limit`, which every access masks.
template <typename Index>
DEVICE Index checked_index(i64 index, Index limit, bool checked, Global<i32> flag, i32 step) {
  if (u64(index) < u64(limit)) return Index(index);
  if (checked) raise_flag(flag, step + 1);
  return limit;
}

#ifndef HAS_SM80_INSTRUCTIONS
DEVICE f32 max_keeping_nan(f32 a, f32 b) { return a != a || a > b ? a : b; }
DEVICE f32 min_keeping_nan(f32 a, f32 b) { return a != a || a < b ? a : b; }
#endif
