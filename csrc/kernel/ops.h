// The graph's operations that are neither a C++ operator nor a maths function.
#pragma once

#include "convert.h"

namespace jk {

// A kernel holds every bool in a mask as wide as its widest type.
template <class Mask, class V>
JK_INLINE Mask to_mask(V comparison) {
  return convert<Lane<Mask>>(bit_cast<Int<V>>(comparison));
}

template <class Mask, class V>
JK_INLINE V where(Mask mask, V yes, V no) {
  return select(convert<Lane<Int<V>>>(mask), yes, no);
}

// IEEE 754's maximum. Taken in both orders, equal zeros differ only in the sign that `&` clears.
template <class V>
JK_INLINE V maximum(V a, V b) {
  if constexpr (is_float<Lane<V>>) {
    const V either = bit_cast<V>(bits(greater_of(a, b)) & bits(greater_of(b, a)));
    return select((a != a) | (b != b), a + b, either);
  } else {
    return greater_of(a, b);
  }
}

template <class V>
JK_INLINE V minimum(V a, V b) {
  if constexpr (is_float<Lane<V>>) {
    // A NaN's bits survive an `|`, and one of the two orders returns it.
    return bit_cast<V>(bits(lesser_of(a, b)) | bits(lesser_of(b, a)));
  } else {
    return lesser_of(a, b);
  }
}

template <class Float, class V>
JK_INLINE V divide_as(V a, V b) {
  if constexpr (sizeof(Float) * lanes<V> > kVectorBytes) {
    return concat(divide_as<Float>(low_half(a), low_half(b)),
                  divide_as<Float>(high_half(a), high_half(b)));
  } else {
    return convert<Lane<V>>(convert<Float>(a) / convert<Float>(b));
  }
}

// No target divides integer vectors. A float with more digits truncates to the exact quotient.
template <class V>
JK_INLINE V divide(V a, V b) {
  if constexpr (is_float<Lane<V>> || sizeof(Lane<V>) == 8) {
    return a / b;
  } else if constexpr (sizeof(Lane<V>) == 4) {
    return divide_as<f64>(a, b);
  } else {
    return divide_as<f32>(a, b);
  }
}

// Calls a long function instead of inlining it, which keeps compile time linear in a long kernel.
// As it is static, the caller need save only the registers that it really uses.
template <auto Function, class... Args>
__attribute__((noinline)) static auto outlined(Args... args) {
  return Function(args...);
}

template <bool Inline, auto Function, class... Args>
JK_INLINE auto call(Args... args) {
  if constexpr (Inline) {
    return Function(args...);
  } else {
    return outlined<Function>(args...);
  }
}

}  // namespace jk
