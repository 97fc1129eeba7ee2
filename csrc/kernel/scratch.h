// A lane's own buffers, and tables of constants.
//
//   V* tape = buffer<V>(scratch, offset);
//   put<true>(tape, step, x);
//   x = get<true>(tape, step);
//
// Entry i of all the lanes is one vector. An index that all lanes share is a scalar, and gives a
// plain access. Any other is a vector of int32, and each lane goes by itself.
#pragma once

#include "ops.h"

namespace jk {

template <class Index>
constexpr bool is_shared = is_same<Index, i64>;

// The vector whose lane i is f(i).
template <class V, class F, int... I>
JK_INLINE V from_lanes(F f, Indices<I...>) {
  return V{f(I)...};
}

template <class V, class F>
JK_INLINE V from_lanes(F f) {
  return from_lanes<V>(f, Range<lanes<V>>{});
}

// `offset` is in bytes for one lane.
template <class V>
JK_INLINE V* buffer(char* scratch, i64 offset) {
  return reinterpret_cast<V*>(scratch + offset * lanes<V>);
}

template <class V, class Index>
JK_INLINE V gather(const Lane<V>* from, Index index) {
  return from_lanes<V>([&](int i) JK_BODY { return from[index[i]]; });
}

template <class V, class Index>
JK_INLINE void scatter(Lane<V>* to, Index index, V x) {
#pragma GCC unroll 16
  for (int i = 0; i < lanes<V>; ++i) to[index[i]] = x[i];
}

// An access that goes lane by lane is long, so the kernel says whether to inline it.
template <class V, bool Inline, class Index>
JK_INLINE V lookup(const Lane<V>* table, Index index) {
  if constexpr (is_shared<Index>) {
    return splat<V>(table[index]);
  } else {
    return call<Inline, gather<V, Index>>(table, index);
  }
}

template <bool Inline, class V, class Index>
JK_INLINE V get(const V* buffer, Index index) {
  if constexpr (is_shared<Index>) {
    return buffer[index];
  } else {
    const auto* const entries = reinterpret_cast<const Lane<V>*>(buffer);
    return lookup<V, Inline>(entries, index * lanes<V> + iota<Index>());
  }
}

template <bool Inline, class V, class Index>
JK_INLINE void put(V* buffer, Index index, V x) {
  if constexpr (is_shared<Index>) {
    buffer[index] = x;
  } else {
    auto* const entries = reinterpret_cast<Lane<V>*>(buffer);
    call<Inline, scatter<V, Index>>(entries, index * lanes<V> + iota<Index>(), x);
  }
}

// For a known size past a few vectors, g++ emits `rep stos` or `rep movs`, which are slow to start.
JK_INLINE i64 hidden(i64 bytes) {
  if (bytes > 256) asm("" : "+r"(bytes));
  return bytes;
}

template <class V>
JK_INLINE void clear(V* buffer, i64 size) {
  __builtin_memset(buffer, 0, hidden(size * sizeof(V)));
}

template <class V>
JK_INLINE void copy(V* to, const V* from, i64 size) {
  __builtin_memcpy(to, from, hidden(size * sizeof(V)));
}

}  // namespace jk
