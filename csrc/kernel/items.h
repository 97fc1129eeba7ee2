// The loop of a kernel whose items are arrays, with one item in each lane.
//
//   Items<Mask, 2>(*items).for_each<1, true>([&](auto at) {
//     at.store(f32{}, Port<1, 1>{}, 0, at.load(f32{}, Port<0, 3>{}, i64(2)));   // y = x[2]
//   });
//
// An offset is in elements from an item's first: a scalar if all lanes share it, else a vector.
#pragma once

#include "raw.h"
#include "strided.h"

namespace jk {

// An operand's number, and how many elements lie from one item to the next. 0 means shared.
// An access that goes lane by lane is long, so the kernel says whether to inline it.
template <int Number, i64 Step, bool Inline = false>
struct Port {};

template <class V>
JK_INLINE Lane<V> sum_of_lanes(V x) {
  if constexpr (lanes<V> == 2) {
    return x[0] + x[1];
  } else {
    return sum_of_lanes(low_half(x) + high_half(x));
  }
}

// One vector of items. Part is Whole or First. One that is seldom run inlines no long access.
template <class Items, class Part, bool Often>
struct Group {
  using Mask = typename Items::Mask;
  static constexpr int N = lanes<Mask>;

  const Items& items;
  i64 first;
  Part part;

  template <class T, int Number, i64 Step, bool Inline, class Offset>
  JK_INLINE auto load(T, Port<Number, Step, Inline>, Offset offset) const {
    using V = Vec<Raw<T>, N>;
    const Raw<T>* const start = item<Raw<T>, Number, Step>();
    if constexpr (Step == 0) {
      return decoded<T, Mask>(lookup < V, Often && Inline > (start, offset));
    } else if constexpr (!is_shared<Offset>) {
      return decoded<T, Mask>(call < Often && Inline, load_each < V,
                              Offset >> (start, Step, count(), offset));
    } else if constexpr (Step == 1) {
      return decoded<T, Mask>(part.template load<V>(reinterpret_cast<const char*>(start + offset)));
    } else {
      return decoded<T, Mask>(call < Often && Inline,
                              load_one < V >> (start + offset, Step, count()));
    }
  }

  // Count neighbouring entries.
  template <class T, int Number, i64 Step, bool Inline, int Count>
  JK_INLINE auto load_run(T, Port<Number, Step, Inline>, i64 offset, Indices<Count>) const {
    const T* const start = item<T, Number, Step>() + offset;
    return call < Often && Inline, load_several < Vec<T, N>, Count >> (start, Step, count());
  }

  template <class T, int Number, i64 Step, bool Inline, class Offset, class V>
  JK_INLINE void store(T, Port<Number, Step, Inline> port, Offset offset, V value) const {
    Raw<T>* const start = item<Raw<T>, Number, Step>();
    const auto x = encoded<T>(value);
    if constexpr (!is_shared<Offset>) {
      store_where(T{}, port, offset, value, ~Mask{});
    } else if constexpr (Step == 1) {
      part.store(reinterpret_cast<char*>(start + offset), x);
    } else {
      call<Often && Inline, store_one<Vec<Raw<T>, N>>>(start + offset, Step, count(), x);
    }
  }

  template <class T, int Number, i64 Step, bool Inline, class Offset, class V>
  JK_INLINE void store_where(T, Port<Number, Step, Inline>, Offset offset, V x, Mask mask) const {
    outlined<store_each<Vec<Raw<T>, N>, Offset, Mask>>(item<Raw<T>, Number, Step>(), Step, count(),
                                                       offset, encoded<T>(x), mask);
  }

  template <class T, int Number, i64 Step, bool Inline, class... V>
  JK_INLINE void store_run(T, Port<Number, Step, Inline>, i64 offset, V... values) const {
    call<Often && Inline, store_several<Vec<T, N>, V...>>(item<T, Number, Step>() + offset, Step,
                                                          count(), values...);
  }

  // Adds to a summed output.
  template <int Number, i64 Step, bool Inline, class Offset, class V>
  JK_INLINE void add(Port<Number, Step, Inline>, Offset offset, V x) const {
    f64* const start = item<f64, Number, Step>();
    if constexpr (Step == 1 && is_shared<Offset> && is_same<Part, Whole>) {
      add_widened(start + offset, x);
    } else {
      outlined<add_each<V, Offset>>(start, Step, count(), offset, x);
    }
  }

  // Zero in the lanes that hold no item.
  template <class V>
  JK_INLINE V real(V x) const {
    if constexpr (is_same<Part, Whole>) {
      return x;
    } else {
      return select(part.template lane_mask<V>(), x, V{});
    }
  }

  JK_INLINE bool any(Mask mask) const { return jk::any(real(mask)); }

 private:
  JK_INLINE int count() const {
    if constexpr (is_same<Part, Whole>) {
      return N;
    } else {
      return part.count;
    }
  }

  template <class T, int Number, i64 Step>
  JK_INLINE T* item() const {
    return reinterpret_cast<T*>(items.operands[Number]) + first * Step;
  }
};

template <class MaskType, int Operands>
struct Items {
  using Mask = MaskType;
  static constexpr int N = lanes<Mask>;

  // Local copies, which the compiler can tell that no store changes.
  char* operands[Operands];
  i64 count;
  char* memory;

  JK_INLINE explicit Items(const jk_items& items) : count(items.count), memory(items.scratch) {
    for (int i = 0; i < Operands; ++i) operands[i] = items.operands[i];
  }

  JK_INLINE char* scratch() const { return memory; }

  // Gives the body Together groups at once. With Twice, whole groups get a copy of the body that is
  // spared the clamping of addresses.
  template <int Together, bool Twice, class Body>
  JK_INLINE void for_each(Body body) const {
    for_each<Twice>(body, Range<Together>{});
  }

  // Adds all lanes to one entry of a summed output that the items share.
  template <int Number, class V>
  JK_INLINE void add_lanes(Port<Number, 0>, i64 offset, V x) const {
    reinterpret_cast<f64*>(operands[Number])[offset] += sum_of_lanes(x);
  }

 private:
  template <bool Twice, class Body, int... I>
  JK_INLINE void for_each(Body body, Indices<I...>) const {
    constexpr int kStep = N * sizeof...(I);
    i64 first = 0;
    if constexpr (Twice) {
      for (; first + kStep <= count; first += kStep)
        body(Group<Items, Whole, true>{*this, first + I * N, {}}...);
    }
#pragma GCC unroll 1
    for (; first < count; first += kStep) body(partial<!Twice>(first + I * N)...);
  }

  template <bool Often>
  JK_INLINE Group<Items, First, Often> partial(i64 first) const {
    const i64 left = count - first;
    return {*this, left > 0 ? first : 0, {int(left < 0 ? 0 : left > N ? N : left)}};
  }
};

}  // namespace jk
