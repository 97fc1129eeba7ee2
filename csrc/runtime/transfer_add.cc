// Strided sums.
#include <algorithm>

#include "../kernel/vec.h"
#include "transfer.h"

namespace jk {
namespace {

using Axis = Transfer::Axis;

// Pairwise down to runs of 256, which four vectors add up.
template <class T>
T sum(const T* from, i64 count, i64 stride) {
  constexpr int N = kLanes<T>;
  using V = Vec<T, N>;
  if (count > (stride == 1 ? 256 : 16)) {
    const i64 half = round_up(count / 2, stride == 1 ? 4 * N : 1);
    return sum(from, half, stride) + sum(from + half * stride, count - half, stride);
  }
  T total = 0;
  i64 i = 0;
  if (stride == 1 && count >= 4 * N) {
    V ways[4] = {};
    for (; i + 4 * N <= count; i += 4 * N) {
#pragma GCC unroll 4
      for (int way = 0; way < 4; ++way) ways[way] += load<V>(from + i + way * N);
    }
    const V all = (ways[0] + ways[1]) + (ways[2] + ways[3]);
    for (int lane = 0; lane < N; ++lane) total += all[lane];
  }
  for (; i < count; ++i) total += from[i * stride];
  return total;
}

// With a fixed count, each sum stays in a register.
template <int Count, class T>
void add_short_sums(Axis outer, T* to, const T* from) {
  for (i64 i = 0; i < outer.extent; ++i, to += outer.to, from += outer.from) {
    T total = from[0];
#pragma GCC unroll 4
    for (int j = 1; j < Count; ++j) total += from[j];
    *to += total;
  }
}

template <class T>
void add_plane(Axis outer, Axis inner, T* to, const T* from) {
  using V = Vec<T, kLanes<T>>;
  if (outer.to == 0 && outer.from == 1 && inner.to != 0) {
    if (outer.extent == 2) return add_short_sums<2>(inner, to, from);
    if (outer.extent == 3) return add_short_sums<3>(inner, to, from);
    if (outer.extent == 4) return add_short_sums<4>(inner, to, from);
  }
  if (inner.to == 0 && inner.extent < 2 * kLanes<T>) std::swap(inner, outer);
  for (i64 i = 0; i < outer.extent; ++i, to += outer.to, from += outer.from) {
    if (inner.to == 0) {
      *to += sum(from, inner.extent, inner.from);
      continue;
    }
    i64 j = 0;
    for (; inner.to == 1 && inner.from == 1 && j + kLanes<T> <= inner.extent; j += kLanes<T>) {
      store(to + j, load<V>(to + j) + load<V>(from + j));
    }
    for (; j < inner.extent; ++j) to[j * inner.to] += from[j * inner.from];
  }
}

}  // namespace

template <class T>
void Transfer::add_as(char* to, const char* from) const {
  const int inner = best_axis(
      [](Axis a) { return a.from == 1 && a.extent >= 2 * kLanes<T> ? INT64_MAX : a.extent; });
  const int outer = best_axis([](Axis a) { return a.extent; }, inner);
  for_each_plane(outer, inner, reinterpret_cast<T*>(to), reinterpret_cast<const T*>(from),
                 add_plane<T>);
}

void Transfer::add(char* to, const char* from, jk_dtype dtype) const {
  switch (dtype) {
    case JK_F32:
      return add_as<f32>(to, from);
    case JK_F64:
      return add_as<f64>(to, from);
    case JK_C64:
      return in_halves().add_as<f32>(to, from);
    default:
      return in_halves().add_as<f64>(to, from);
  }
}

}  // namespace jk
