// What a kernel needs when a thread takes one item, and runs vectors along the item's own axes.
//
//   using G = Arrays<Mask>;
//   share(*given, 1000, [=](i64 i, int member) {
//     G::store<0>(f32{}, y + i * 8, G::load(f32{}, x + i * 8) * splat<V<f32>>(scale));
//   });
#pragma once

#include "raw.h"
#include "scratch.h"
#include "transpose.h"

namespace jk {

template <class T>
JK_INLINE Raw<T>* pointer(char* memory) {
  return reinterpret_cast<Raw<T>*>(memory);
}

// The narrowest that fills a register, with 32-bit lanes if it is to be converted to those.
template <class T>
JK_INLINE auto short_vector(T x) {
  return splat<Vec<T, sizeof(T) == 8 ? 2 : 4>>(x);
}

template <class T>
JK_INLINE T scalar_max(T a, T b) {
  if constexpr (is_float<T>) return maximum(short_vector(a), short_vector(b))[0];
  return a > b ? a : b;
}

template <class T>
JK_INLINE T scalar_min(T a, T b) {
  if constexpr (is_float<T>) return minimum(short_vector(a), short_vector(b))[0];
  return a < b ? a : b;
}

template <class T>
JK_INLINE T scalar_fma(T a, T b, T c) {
  if constexpr (!kHasFma) return a * b + c;
  return is_same<T, f32> ? __builtin_fmaf(a, b, c) : __builtin_fma(a, b, c);
}

// Calls `step` for each number below `count`, on any threads. It runs on a copy of what `step`
// holds, which the compiler can tell that no store changes.
template <class Step>
JK_INLINE void share(const jk_items& items, i64 count, const Step& step) {
  const auto run = [](const void* given, jk_int first, jk_int end, int member) {
    const Step own = *static_cast<const Step*>(given);
    for (i64 i = first; i < end; ++i) own(i, member);
  };
  items.share(run, &step, count);
}

// Accesses to an array of T. An index is a vector of int32.
template <class Mask>
struct Arrays {
  static constexpr int N = lanes<Mask>;

  template <class T>
  static JK_INLINE auto get(T, const Raw<T>* from) {
    if constexpr (is_same<T, pred>) {
      return *from != 0;
    } else if constexpr (is_same<T, Raw<T>>) {
      return *from;
    } else {
      return from_half<T>(short_vector(*from))[0];
    }
  }

  template <class T, class Scalar>
  static JK_INLINE void set(T, Raw<T>* to, Scalar x) {
    if constexpr (is_same<T, pred> || is_same<T, Raw<T>>) {
      *to = x;
    } else {
      *to = to_half<T>(short_vector(x))[0];
    }
  }

  template <class T>
  static JK_INLINE auto load(T, const Raw<T>* from) {
    return decoded<T, Mask>(jk::load<Vec<Raw<T>, N>>(from));
  }

  // Touches nothing outside the array. A lane that would do so gets zero.
  template <class T>
  static JK_INLINE auto load_within(T, const Raw<T>* array, i64 offset, i64 size) {
    using V = Vec<Raw<T>, N>;
    if (__builtin_expect(offset >= 0 && offset + N <= size, 1)) return load(T{}, array + offset);
    if (__builtin_constant_p(offset) && offset >= 0 && offset < size) {
      const auto* const from = reinterpret_cast<const char*>(array + offset);
      return decoded<T, Mask>(First{int(size - offset)}.load<V>(from));
    }
    return decoded<T, Mask>(load_at_an_end<V>(array, offset, size));
  }

  template <class T, class Index>
  static JK_INLINE auto gather(T, const Raw<T>* from, Index index) {
    return decoded<T, Mask>(jk::gather<Vec<Raw<T>, N>>(from, index));
  }

  // Row j has the entries at `index` + j.
  template <int Count, class T, class Index>
  static JK_INLINE auto gather_runs(T, const T* from, Index index) {
    return load_transposed<Vec<T, N>, Count>([&](int i) JK_BODY { return from + index[i]; });
  }

  // The first Count lanes, or for 0, all of them.
  template <int Count, class T, class V>
  static JK_INLINE void store(T, Raw<T>* to, V x) {
    if constexpr (Count) {
      First{Count}.store(reinterpret_cast<char*>(to), encoded<T>(x));
    } else {
      jk::store(to, encoded<T>(x));
    }
  }

  template <class V>
  static JK_INLINE void add(f64* sums, V x) {
    add_widened(sums, x);
  }

  // Lanes go in their order, so of two that write one entry, the later wins.
  template <class T, class Index, class V>
  static JK_INLINE void scatter(T, Raw<T>* to, Index index, V x, Mask mask) {
    const auto raw = encoded<T>(x);
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) {
      if (mask[i]) to[index[i]] = raw[i];
    }
  }

  // No two lanes' runs overlap.
  template <class T, class Index, class... Rows>
  static JK_INLINE void scatter_runs(T, T* to, Index index, Rows... rows) {
    store_transposed<sizeof...(Rows)>([&](int i) JK_BODY { return to + index[i]; },
                                      Square<Vec<T, N>>{{rows...}});
  }

  template <class T, class Index, class V>
  static JK_INLINE void scatter_add(T* to, Index index, V x, Mask mask) {
    if (__builtin_expect(all(mask), 1)) {
#pragma GCC unroll 16
      for (int i = 0; i < N; ++i) to[index[i]] += x[i];
      return;
    }
    for (int i = 0; i < N; ++i) {
      if (mask[i]) to[index[i]] += x[i];
    }
  }

 private:
  template <class V>
  __attribute__((noinline)) static V load_at_an_end(const Lane<V>* array, i64 offset, i64 size) {
    return from_lanes<V>(
        [&](int i) JK_BODY { return u64(offset + i) < u64(size) ? array[offset + i] : Lane<V>{}; });
  }
};

}  // namespace jk
