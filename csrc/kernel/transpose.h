// Between items that lie one after another, and vectors that have one entry of each item.
//
// Up to 16 bytes of each item are loaded into a 16-byte piece of a vector, and the pieces are then
// transposed all at once. No shuffle crosses a piece, so each is one instruction on any target, and
// the items may be any distance apart.
#pragma once

#include "vec.h"

namespace jk {

template <class T>
constexpr int kInPiece = 16 / sizeof(T);

template <class V>
struct Square {
  V rows[kInPiece<Lane<V>>];
};

namespace detail {

// In each piece, the first (0) or second (1) half of a[0], b[0], a[1], b[1], ...
template <int Half, class V, int... I>
JK_INLINE V zip_pieces(V a, V b, Indices<I...>) {
  constexpr int K = kInPiece<Lane<V>>;
  return __builtin_shufflevector(a, b,
                                 (I / K * K + Half * K / 2 + I % K / 2 + I % 2 * lanes<V>)...);
}

template <class V>
JK_INLINE Square<V> transposed(Square<V> x) {
  constexpr int K = kInPiece<Lane<V>>;
#pragma GCC unroll 2
  for (int round = 1; round < K; round *= 2) {
    const Square<V> old = x;
#pragma GCC unroll 2
    for (int i = 0; i < K / 2; ++i) {
      x.rows[2 * i] = zip_pieces<0>(old.rows[i], old.rows[i + K / 2], Range<lanes<V>>{});
      x.rows[2 * i + 1] = zip_pieces<1>(old.rows[i], old.rows[i + K / 2], Range<lanes<V>>{});
    }
  }
  return x;
}

// Touches no more than Count entries.
template <int Count, class T>
JK_INLINE Vec<T, kInPiece<T>> load_piece(const T* from) {
  using Piece = Vec<T, kInPiece<T>>;
  if constexpr (Count == kInPiece<T>) {
    return load<Piece>(from);
  } else {
    auto x = bit_cast<Piece>(Vec<f64, 2>{load<f64>(from), 0});
    if constexpr (Count == 3) x[2] = from[2];
    return x;
  }
}

template <int Count, class T, class Piece>
JK_INLINE void store_piece(T* to, Piece x) {
  if constexpr (Count == kInPiece<T>) {
    store(to, x);
  } else {
    store(to, bit_cast<Vec<f64, 2>>(x)[0]);
    if constexpr (Count == 3) to[2] = x[2];
  }
}

// The pieces of lanes `lane`, `lane` + K, ...
template <class V, int Count, class Address>
JK_INLINE V load_pieces(Address address, int lane) {
  if constexpr (sizeof(V) == 16) {
    return load_piece<Count>(address(lane));
  } else {
    using Half = Vec<Lane<V>, lanes<V> / 2>;
    return concat(load_pieces<Half, Count>(address, lane),
                  load_pieces<Half, Count>(address, lane + lanes<Half>));
  }
}

template <int Count, class V, class Address>
JK_INLINE void store_pieces(Address address, int first, Square<V> x) {
  constexpr int K = kInPiece<Lane<V>>;
  if constexpr (sizeof(V) == 16) {
#pragma GCC unroll 4
    for (int i = K - 1; i >= 0; --i) store_piece<Count>(address(first + i), x.rows[i]);
  } else {
    Square<Vec<Lane<V>, lanes<V> / 2>> low, high;
#pragma GCC unroll 4
    for (int i = 0; i < K; ++i)
      low.rows[i] = low_half(x.rows[i]), high.rows[i] = high_half(x.rows[i]);
    store_pieces<Count>(address, first + lanes<V> / 2, high);
    store_pieces<Count>(address, first, low);
  }
}

}  // namespace detail

// Row j has entry j of each lane, for j < Count. `address(i)` is that of lane i's first entry.
template <class V, int Count, class Address>
JK_INLINE Square<V> load_transposed(Address address) {
  Square<V> x{};
  if constexpr (sizeof(V) < 16) {
    for (int j = 0; j < Count; ++j)
      for (int i = 0; i < lanes<V>; ++i) x.rows[j][i] = address(i)[j];
    return x;
  } else {
#pragma GCC unroll 4
    for (int i = 0; i < kInPiece<Lane<V>>; ++i)
      x.rows[i] = detail::load_pieces<V, Count>(address, i);
    return detail::transposed(x);
  }
}

// The inverse. The last lane is stored first.
template <int Count, class V, class Address>
JK_INLINE void store_transposed(Address address, Square<V> x) {
  if constexpr (sizeof(V) < 16) {
    for (int i = lanes<V> - 1; i >= 0; --i)
      for (int j = 0; j < Count; ++j) address(i)[j] = x.rows[j][i];
  } else {
    detail::store_pieces<Count>(address, 0, detail::transposed(x));
  }
}

}  // namespace jk
