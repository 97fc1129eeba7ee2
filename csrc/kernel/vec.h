// Vector types, and what the compiler's vector extensions already do well on every target.
//
//   Vec<f32, 8> x = load<Vec<f32, 8>>(p);
//   store(p, select(x < 0, -x, x * 2));
//
// Functions are templates over the vector type V, which may be narrower than a register: a kernel
// has one lane count, set by its widest type. Nothing under kernel/ includes a system header,
// because <cmath> alone would triple a kernel's compile time.
#pragma once

#define JK_INLINE inline __attribute__((always_inline))
#define JK_BODY __attribute__((always_inline))
#define JK_COLD __attribute__((noinline, cold))

namespace jk {

using i8 = __INT8_TYPE__;
using i16 = __INT16_TYPE__;
using i32 = __INT32_TYPE__;
using i64 = __INT64_TYPE__;
using u8 = __UINT8_TYPE__;
using u16 = __UINT16_TYPE__;
using u32 = __UINT32_TYPE__;
using u64 = __UINT64_TYPE__;
using f32 = float;
using f64 = double;

#if defined(__AVX512F__)
constexpr int kRegisterBytes = 64;
#elif defined(__AVX2__)
constexpr int kRegisterBytes = 32;
#else
constexpr int kRegisterBytes = 16;
#endif

// Tests set JK_VECTOR_BYTES to run the 64-byte logic on a CPU with narrower registers.
#ifdef JK_VECTOR_BYTES
constexpr int kVectorBytes = JK_VECTOR_BYTES;
#else
constexpr int kVectorBytes = kRegisterBytes;
#endif

template <class A, class B>
constexpr bool is_same = __is_same(A, B);
template <class T>
constexpr bool is_float = is_same<T, f32> || is_same<T, f64>;
template <class T>
constexpr bool is_signed = T(-1) < T(0);

namespace detail {

template <class T, int N>
struct VecOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

template <class V>
auto first_lane(V v) {
  return v[0];
}

template <int Bytes, bool Signed>
auto integer() {
  if constexpr (Bytes == 1 && Signed) return i8{};
  if constexpr (Bytes == 2 && Signed) return i16{};
  if constexpr (Bytes == 4 && Signed) return i32{};
  if constexpr (Bytes == 8 && Signed) return i64{};
  if constexpr (Bytes == 1 && !Signed) return u8{};
  if constexpr (Bytes == 2 && !Signed) return u16{};
  if constexpr (Bytes == 4 && !Signed) return u32{};
  if constexpr (Bytes == 8 && !Signed) return u64{};
}

}  // namespace detail

template <int Bytes, bool Signed>
using Integer = decltype(detail::integer<Bytes, Signed>());

template <class T, int N>
using Vec = typename detail::VecOf<T, N>::type;
template <class V>
using Lane = decltype(detail::first_lane(V{}));
template <class V>
constexpr int lanes = sizeof(V) / sizeof(Lane<V>);

// V's lane count with another lane type.
template <class T, class V>
using Like = Vec<T, lanes<V>>;
// Integer vectors of V's layout. A comparison of two V gives an Int<V> of -1 and 0: a mask.
template <class V>
using Int = Like<Integer<sizeof(Lane<V>), true>, V>;
template <class V>
using Bits = Like<Integer<sizeof(Lane<V>), false>, V>;

template <class To, class From>
JK_INLINE To bit_cast(From x) {
  return __builtin_bit_cast(To, x);
}

template <class V>
JK_INLINE Bits<V> bits(V x) {
  return bit_cast<Bits<V>>(x);
}

// Subtracting zero keeps the sign of -0.0, which adding it would lose.
template <class V>
JK_INLINE V splat(Lane<V> x) {
  return x - V{};
}

template <class V>
JK_INLINE V load(const void* from) {
  V x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

template <class V>
JK_INLINE void store(void* to, V x) {
  __builtin_memcpy(to, &x, sizeof x);
}

template <int... I>
struct Indices {};

#if __has_builtin(__make_integer_seq)
template <class, int... I>
using IndicesOf = Indices<I...>;
template <int N>
using Range = __make_integer_seq<IndicesOf, int, N>;
#else
template <int N>
using Range = Indices<__integer_pack(N)...>;
#endif

template <class V, int... I>
JK_INLINE V iota(Indices<I...>) {
  return V{Lane<V>(I)...};
}

// 0, 1, 2, ...
template <class V>
JK_INLINE V iota() {
  return iota<V>(Range<lanes<V>>{});
}

template <int First, int Step, class V, int... I>
JK_INLINE auto pick(V a, V b, Indices<I...>) {
  return __builtin_shufflevector(a, b, (First + I * Step)...);
}

// Lanes First, First + Step, ... of a followed by b.
template <int Count, int First, int Step = 1, class V>
JK_INLINE Vec<Lane<V>, Count> pick(V a, V b) {
  return pick<First, Step>(a, b, Range<Count>{});
}

template <class V>
JK_INLINE auto low_half(V x) {
  return pick<lanes<V> / 2, 0>(x, x);
}

template <class V>
JK_INLINE auto high_half(V x) {
  return pick<lanes<V> / 2, lanes<V> / 2>(x, x);
}

template <class V>
JK_INLINE auto concat(V low, V high) {
  return pick<2 * lanes<V>, 0>(low, high);
}

template <class M, class V>
JK_INLINE V select(M mask, V yes, V no) {
  return mask ? yes : no;
}

template <class V>
JK_INLINE Bits<V> sign_bit(V x) {
  return bits(x) & bits(splat<V>(-0.0));
}

template <class V>
JK_INLINE V abs(V x) {
  if constexpr (is_float<Lane<V>>) {
    return bit_cast<V>(bits(x) & ~bits(splat<V>(-0.0)));
  } else {
    return select(x < 0, bit_cast<V>(-bits(x)), x);
  }
}

template <class V>
JK_INLINE V copysign(V magnitude, V sign) {
  return bit_cast<V>(bits(abs(magnitude)) | sign_bit(sign));
}

}  // namespace jk
