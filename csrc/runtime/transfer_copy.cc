// Strided copies: broadcasts and transposes.
#include <algorithm>
#include <cstring>

#include "../kernel/shuffle.h"
#include "transfer.h"

namespace jk {
namespace {

using Axis = Transfer::Axis;

template <class T>
void copy_elements(Axis outer, Axis inner, T* to, const T* from) {
  if (inner.extent < outer.extent) std::swap(inner, outer);
  for (i64 i = 0; i < outer.extent; ++i, to += outer.to, from += outer.from) {
#pragma GCC unroll 4
    for (i64 j = 0; j < inner.extent; ++j) to[j * inner.to] = from[j * inner.from];
  }
}

// Calls `block` at multiples of `size`, and once more against the end if they fall short of it.
template <class Block>
JK_INLINE void cover(i64 extent, i64 size, Block block) {
  for (i64 i = 0; i < extent - size; i += size) block(i);
  block(extent - size);
}

// Makes one row, and then doubles what there is.
template <class T>
void repeat_row(Axis outer, Axis inner, T* to, const T* from) {
  copy_elements({1, 0, 0}, inner, to, from);
  for (i64 done = inner.extent, total = done * outer.extent; done < total; done *= 2) {
    std::memcpy(to + done, to, std::min(done, total - done) * sizeof(T));
  }
}

template <int Times, int Part, class V, int... I>
JK_INLINE V stretched(V x, Indices<I...>) {
  return __builtin_shufflevector(x, x, ((Part * lanes<V> + I) / Times)...);
}

// Writes each of `count` elements several times in a row. Returns how many it took.
template <class T, int... Part>
i64 stretch(T* to, const T* from, i64 count, Indices<Part...>) {
  constexpr int N = kLanes<T>, kTimes = sizeof...(Part);
  i64 i = 0;
  for (; i + N <= count; i += N) {
    const auto x = load<Vec<T, N>>(from + i);
    (store(to + i * kTimes + Part * N, stretched<kTimes, Part>(x, Range<N>{})), ...);
  }
  return i;
}

template <class T>
void fill_rows(Axis outer, Axis inner, T* to, const T* from) {
  using V = Vec<T, kLanes<T>>;
  i64 i = 0;
  const bool is_dense = outer.to == inner.extent, has_shuffle = sizeof(T) >= 4 && outer.from == 1;
  if (is_dense && has_shuffle && inner.extent == 2) {
    i = stretch(to, from, outer.extent, Range<2>{});
  } else if (is_dense && has_shuffle && inner.extent == 3) {
    i = stretch(to, from, outer.extent, Range<3>{});
  } else if (inner.extent >= kLanes<T>) {
    for (; i < outer.extent; ++i) {
      const V value = splat<V>(from[i * outer.from]);
      cover(inner.extent, kLanes<T>, [&](i64 j) { store(to + i * outer.to + j, value); });
    }
  } else if (is_dense) {
    // A store runs over into the next rows, which are filled after it.
    for (; i + kLanes<T> < outer.extent; ++i) {
      store(to + i * outer.to, splat<V>(from[i * outer.from]));
    }
  }
  outer.extent -= i;
  copy_elements(outer, inner, to + i * outer.to, from + i * outer.from);
}

// A square of vectors is transposed by log2(N) rounds that zip row i with row i + N / 2.
template <class T>
JK_INLINE void transpose_square(T* to, i64 to_pitch, const T* from, i64 from_pitch) {
  constexpr int N = kLanes<T>;
  Vec<T, N> rows[N], next[N];
#pragma GCC unroll 16
  for (int i = 0; i < N; ++i) rows[i] = load<Vec<T, N>>(from + i * from_pitch);
#pragma GCC unroll 4
  for (int round = 1; round < N; round *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < N / 2; ++i) {
      next[2 * i] = zip<0>(rows[i], rows[i + N / 2]);
      next[2 * i + 1] = zip<1>(rows[i], rows[i + N / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) rows[i] = next[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < N; ++i) store(to + i * to_pitch, rows[i]);
}

template <class T>
void transpose(Axis outer, Axis inner, T* to, const T* from) {
  const auto square = [&](i64 i, i64 j) {
    transpose_square(to + i * outer.to + j, outer.to, from + j * inner.from + i, inner.from);
  };
  // The short axis goes inside, so that the array in memory is walked once, in order. Narrow
  // accesses keep too few of its lines in flight by themselves.
  constexpr i64 kAhead = 8192 / sizeof(T);
  if (inner.extent < outer.extent) {
    cover(outer.extent, kLanes<T>, [&](i64 i) {
      cover(inner.extent, kLanes<T>, [&](i64 j) {
        __builtin_prefetch(to + i * outer.to + j * kLanes<T> + kAhead, 1);
        square(i, j);
      });
    });
  } else {
    cover(inner.extent, kLanes<T>, [&](i64 j) {
      cover(outer.extent, kLanes<T>, [&](i64 i) {
        __builtin_prefetch(from + j * inner.from + i * kLanes<T> + kAhead);
        square(i, j);
      });
    });
  }
}

// The hardware does not prefetch short runs that lie pages apart.
template <class T>
void copy_runs(Axis outer, i64 length, T* to, const T* from) {
  constexpr i64 kLine = 64 / sizeof(T), kRunsAhead = 12, kShortRun = 16 * kLine;
  for (i64 i = 0; i < outer.extent; ++i, to += outer.to, from += outer.from) {
    for (i64 j = 0; length <= kShortRun && j < length; j += kLine) {
      __builtin_prefetch(from + kRunsAhead * outer.from + j, 0, 2);
      __builtin_prefetch(to + kRunsAhead * outer.to + j, 1, 2);
    }
    std::memcpy(to, from, length * sizeof(T));
  }
}

template <class T>
void copy_plane(Axis outer, Axis inner, T* to, const T* from) {
  const bool holds_vector = inner.extent >= kLanes<T>;
  if (inner.to == 1 && outer.from == 0 && outer.to == inner.extent) {
    repeat_row(outer, inner, to, from);
  } else if (inner.to == 1 && inner.from == 0) {
    fill_rows(outer, inner, to, from);
  } else if (inner.to == 1 && inner.from == 1 && holds_vector) {
    copy_runs(outer, inner.extent, to, from);
  } else if (inner.to == 1 && outer.from == 1 && holds_vector && outer.extent >= kLanes<T>) {
    transpose(outer, inner, to, from);
  } else {
    copy_elements(outer, inner, to, from);
  }
}

}  // namespace

template <class T>
void Transfer::copy_as(char* to, const char* from) const {
  const int inner = best_axis([](Axis a) { return -a.to; });
  const bool transposes = inner >= 0 && axes_[inner].from > 1;
  const int outer = best_axis(
      [&](Axis a) {
        return transposes && a.from == 1 && a.extent >= kLanes<T> ? INT64_MAX : a.extent;
      },
      inner);
  for_each_plane(outer, inner, reinterpret_cast<T*>(to), reinterpret_cast<const T*>(from),
                 copy_plane<T>);
}

void Transfer::copy(char* to, const char* from, jk_dtype dtype) const {
  switch (bytes_of(dtype)) {
    case 1:
      return copy_as<u8>(to, from);
    case 2:
      return copy_as<u16>(to, from);
    case 4:
      return copy_as<u32>(to, from);
    case 8:
      return copy_as<u64>(to, from);
    default:
      return in_halves().copy_as<u64>(to, from);
  }
}

}  // namespace jk
