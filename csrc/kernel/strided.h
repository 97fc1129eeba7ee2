// Loads and stores for `count` items that lie `step` elements apart, one in each lane.
//
// No branch depends on the count, unless it is 0. A lane without an item reads the last real one.
// It leaves nothing in memory: its store is aimed at that item too, and is made before the item's.
#pragma once

#include "scratch.h"
#include "transpose.h"

namespace jk {

// From a lane to its item's address.
template <class T>
JK_INLINE auto addresses(T* start, i64 step, int count) {
  const int last = count ? count - 1 : 0;
  return [=](int i) JK_BODY { return start + (i < last ? i : last) * step; };
}

template <class Offset>
JK_INLINE i64 offset_of_lane(Offset offset, int i) {
  if constexpr (is_shared<Offset>) {
    return offset;
  } else {
    return offset[i];
  }
}

template <class V, class Offset>
JK_INLINE V load_each(const Lane<V>* start, i64 step, int count, Offset offset) {
  const auto at = addresses(start, step, count);
  return from_lanes<V>([&](int i) JK_BODY { return at(i)[offset_of_lane(offset, i)]; });
}

template <class V>
JK_INLINE V load_one(const Lane<V>* start, i64 step, int count) {
  return load_each<V>(start, step, count, i64(0));
}

template <class V, int Count>
JK_INLINE Square<V> load_several(const Lane<V>* start, i64 step, int count) {
  return load_transposed<V, Count>(addresses(start, step, count));
}

template <class V>
JK_INLINE void store_one(Lane<V>* start, i64 step, int count, V x) {
  if (!count) return;
  const auto at = addresses(start, step, count);
#pragma GCC unroll 16
  for (int i = lanes<V> - 1; i >= 0; --i) *at(i) = x[i];
}

template <class V, class... Entries>
JK_INLINE void store_several(Lane<V>* start, i64 step, int count, Entries... entries) {
  if (!count) return;
  store_transposed<sizeof...(Entries)>(addresses(start, step, count), Square<V>{{entries...}});
}

template <class V, class Offset, class Mask>
JK_INLINE void store_each(Lane<V>* start, i64 step, int count, Offset offset, V x, Mask mask) {
  for (int i = 0; i < count; ++i) {
    if (mask[i]) start[i * step + offset_of_lane(offset, i)] = x[i];
  }
}

template <class V, class Offset>
JK_INLINE void add_each(f64* start, i64 step, int count, Offset offset, V x) {
  for (int i = 0; i < count; ++i) start[i * step + offset_of_lane(offset, i)] += x[i];
}

}  // namespace jk
