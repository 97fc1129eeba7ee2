// Conversions between lane types, at one lane count.
//
//   auto wide = convert<f64>(floats);
//   auto floats = from_half<bf16>(to_half<bf16>(x));
#pragma once

#include "isa.h"

namespace jk {

// Half types exist only as their bits, in u16 lanes.
struct f16 {};
struct bf16 {};

namespace detail {

// An x86 operand is at least 16 bytes wide, even where the instruction uses only 8 of them.
template <class V>
JK_INLINE auto as_operand(V x) {
  if constexpr (sizeof(V) == 8) {
    return Vec<u64, 2>{bit_cast<u64>(x), 0};
  } else {
    return x;
  }
}

template <class V, class Operand>
JK_INLINE V from_operand(Operand x) {
  if constexpr (sizeof(V) == 8) {
    return bit_cast<V>(x[0]);
  } else {
    return x;
  }
}

template <class Wide, class Narrow>
constexpr bool one_instruction = kAvx2 && in_register<Wide> && sizeof(Narrow) >= 8;

#define JK_RETURN_RESIZED(condition, instruction)                   \
  if constexpr (condition) {                                        \
    decltype(as_operand(To{})) result;                              \
    asm(instruction " %1, %0" : "=v"(result) : "v"(as_operand(x))); \
    return from_operand<To>(result);                                \
  }

// Within each 16 bytes, the low `To` bytes of each `From`, over and over.
template <int To, int From, class Bytes, int... I>
JK_INLINE Bytes low_bytes(Bytes x, Indices<I...>) {
  return __builtin_shufflevector(x, x, (I / 16 * 16 + I / To * From % 16 + I % To)...);
}

// AVX2 has no narrowing instruction, and GCC's own sequence is twice as long as this.
template <class To, class From>
JK_INLINE To narrowed_by_shuffles(From x) {
  using Halves = Vec<Integer<sizeof(To) / 2, false>, 64 / sizeof(To)>;
  const auto packed = bit_cast<Halves>(
      low_bytes<sizeof(Lane<To>), sizeof(Lane<From>)>(bit_cast<Vec<u8, 32>>(x), Range<32>{}));
  const auto low = low_half(packed), high = high_half(packed);
  if constexpr (sizeof(To) == 16) {
    return bit_cast<To>(__builtin_shufflevector(low, high, 0, 2));
  } else {
    return from_operand<To>(bit_cast<Vec<u64, 2>>(__builtin_shufflevector(low, high, 0, 4, 1, 5)));
  }
}

// GCC takes four instructions to double a lane, and goes lane by lane for more than that.
template <class To, class From>
JK_INLINE To resize(From x) {
  constexpr int kFrom = sizeof(Lane<From>), kTo = sizeof(Lane<To>);
#if defined(__AVX2__)
  if constexpr (kTo > kFrom && one_instruction<To, From> && !is_signed<Lane<From>>) {
    JK_RETURN_RESIZED(kFrom == 1 && kTo == 4, "vpmovzxbd")
    JK_RETURN_RESIZED(kFrom == 1 && kTo == 8, "vpmovzxbq")
    JK_RETURN_RESIZED(kFrom == 2 && kTo == 4, "vpmovzxwd")
  }
#endif
#if defined(__AVX512F__)
  if constexpr (kTo < kFrom && one_instruction<From, To>) {
    JK_RETURN_RESIZED(kFrom == 4 && kTo == 1, "vpmovdb")
    JK_RETURN_RESIZED(kFrom == 8 && kTo == 1, "vpmovqb")
    JK_RETURN_RESIZED(kFrom == 4 && kTo == 2, "vpmovdw")
    JK_RETURN_RESIZED(kFrom == 8 && kTo == 4, "vpmovqd")
  }
#endif
  if constexpr (kAvx2 && kFrom == 4 && kTo < 4 && sizeof(From) == 32) {
    return narrowed_by_shuffles<To>(x);
  } else if constexpr (kTo > 2 * kFrom || kFrom > 2 * kTo) {
    using Between = Integer<(kTo > kFrom ? 2 * kFrom : kFrom / 2), is_signed<Lane<From>>>;
    return resize<To>(resize<Like<Between, From>>(x));
  } else {
    return __builtin_convertvector(x, To);
  }
}

}  // namespace detail

// As a C cast of each lane. A float must be in the range of an integer T.
template <class T, class V>
JK_INLINE Like<T, V> convert(V x) {
  using From = Lane<V>;
  if constexpr (!is_float<T> && !is_float<From>) {
    return detail::resize<Like<T, V>>(x);
  } else if constexpr (sizeof(T) < 4 || sizeof(From) < 4) {
    return convert<T>(convert<i32>(x));
  } else {
    return __builtin_convertvector(x, Like<T, V>);
  }
}

template <class Half, class V>
JK_INLINE Like<f32, V> from_half(V x) {
  using F = Like<f32, V>;
  if constexpr (is_same<Half, bf16>) return bit_cast<F>(convert<u32>(x) << 16);
#if defined(__F16C__)
  if constexpr (detail::one_instruction<F, V>) {
    F result;
    asm("vcvtph2ps %1, %0" : "=v"(result) : "v"(detail::as_operand(x)));
    return result;
  }
#endif
  const auto word = convert<i32>(x), size = word & 0x7fff;
  const auto rebias = select(size >= 0x7c00, splat<Int<F>>(224 << 23), splat<Int<F>>(112 << 23));
  // A float16 subnormal is a normal float32, so it must not pass through a subnormal and flush.
  const F result =
      select(size < 0x400, convert<f32>(size) * 0x1p-24f, bit_cast<F>((size << 13) + rebias));
  return bit_cast<F>(bits(result) | (bits(word & 0x8000) << 16));
}

// Rounds to nearest even.
template <class Half, class F>
JK_INLINE Like<u16, F> to_half(F x) {
  using U = Bits<F>;
  if constexpr (is_same<Half, bf16>) {
    const U rounded = bits(x) + 0x7fff + ((bits(x) >> 16) & 1);
    return convert<u16>(select(x != x, splat<U>(0x7fc00000), rounded) >> 16);
  }
#if defined(__F16C__)
  if constexpr (detail::one_instruction<F, Like<u16, F>>) {
    decltype(detail::as_operand(Like<u16, F>{})) result;
    asm("vcvtps2ph $0, %1, %0" : "=v"(result) : "v"(x));
    return detail::from_operand<Like<u16, F>>(result);
  }
#endif
  const F size = abs(x);
  const U normal = (bits(size) - (112u << 23) + 0xfff + ((bits(size) >> 13) & 1)) >> 13;
  // The last place of 0.5 is that of a float16 subnormal, so the addition does the rounding.
  const U subnormal = bits(size + 0.5f) - bits(splat<F>(0.5f));
  U result = select(size < 0x1p-14f, subnormal, normal);
  result = select(size >= 0x1p16f, splat<U>(0x7c00), result);
  result = select(x != x, splat<U>(0x7e00), result);
  return convert<u16>(result | (sign_bit(x) >> 16));
}

}  // namespace jk
