// Arrays as they lie in memory, where a bool is a byte and a half type is its bits.
//
//   auto x = decoded<bf16, Mask>(load<Vec<Raw<bf16>, 8>>(p));   // float32 lanes
#pragma once

#include "kernel.h"

namespace jk {

template <class T>
struct RawOf {
  using type = T;
};
// clang-format off
template <> struct RawOf<pred> { using type = u8; };
template <> struct RawOf<f16> { using type = u16; };
template <> struct RawOf<bf16> { using type = u16; };
// clang-format on
template <class T>
using Raw = typename RawOf<T>::type;

template <class T, class Mask, class V>
JK_INLINE auto decoded(V x) {
  if constexpr (is_same<T, pred>) {
    return to_mask<Mask>(convert<Lane<Mask>>(x) != 0);
  } else if constexpr (is_same<T, Raw<T>>) {
    return x;
  } else {
    return from_half<T>(x);
  }
}

template <class T, class V>
JK_INLINE auto encoded(V x) {
  if constexpr (is_same<T, pred>) {
    return convert<u8>(bits(x)) & 1;
  } else if constexpr (is_same<T, Raw<T>>) {
    return x;
  } else {
    return to_half<T>(x);
  }
}

template <class V>
JK_INLINE void add_widened(f64* sums, V x) {
  if constexpr (lanes<V> * sizeof(f64) > kVectorBytes) {
    add_widened(sums, low_half(x));
    add_widened(sums + lanes<V> / 2, high_half(x));
  } else {
    store(sums, load<Like<f64, V>>(sums) + convert<f64>(x));
  }
}

}  // namespace jk
