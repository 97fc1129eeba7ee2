// The loops. A kernel is a function of a Row, which it sweeps once for each pass:
//
//   Total<Add, V> sum;
//   if (!row.reduce<4>([&](auto at, auto& sum) { sum.add(at, at.load(f32{}, 0)); }, sum)) return;
//   row.map<2>([&](auto at) { at.store(f32{}, 1, at.load(f32{}, 0) / sum.value); });
//
// The same code serves rows along a vector and across it, whole or split, and any broadcast: those
// are all numbers in the jk_block. The tail runs the same body, on the first lanes of a vector.
#pragma once

#include "memory.h"
#include "ops.h"
#include "reduce.h"
#include "scratch.h"

namespace jk {

// One vector's place in a row. Part is Whole or First.
template <class Row, class Part>
struct At {
  using Mask = typename Row::Mask;
  static constexpr int N = lanes<Mask>;

  const Row& row;
  i64 k;
  Part part;

  template <class T>
  JK_INLINE auto load(T, int operand) const {
    const auto x = Storage<T>::template load<N>(address(operand), part);
    if constexpr (is_same<T, pred>) {
      return to_mask<Mask>(convert<Lane<Mask>>(x) != 0);
    } else {
      return x;
    }
  }

  template <class T, class V>
  JK_INLINE void store(T, int operand, V x) const {
    using Sum = Storage<typename Storage<T>::Sum>;
    char* const to = address(operand);
    if constexpr (is_inexact<V>()) {
      if (row.operands[operand].summed) {
        return Sum::store(to, plus(Sum::template load<N>(to, Whole{}), x), Whole{});
      }
    }
    Storage<T>::store(to, x, part);
  }

  // Scratch holds the row's kept values, `offset` bytes a lane before this one.
  template <class V>
  JK_INLINE void keep(int offset, V x) const {
    jk::store(kept<V>(offset), x);
  }

  template <class V>
  JK_INLINE V recall(V, int offset) const {
    return jk::load<V>(kept<V>(offset));
  }

  template <class V>
  JK_INLINE V index(V) const {
    const jk_block& block = row.block;
    const V offsets = iota<V>() & splat<V>(block.across ? 0 : -1);
    return offsets + Lane<V>(block.first_column + k * (block.across ? 1 : N));
  }

  // Whether a condition holds in a lane that has a real element.
  JK_INLINE bool any(Mask mask) const { return jk::any(padded(mask, Mask{})); }

  // Replaces the lanes that hold no element.
  template <class V>
  JK_INLINE V padded(V x, V padding) const {
    if constexpr (is_same<Part, Whole>) {
      return x;
    } else {
      return select(part.template lane_mask<V>(), x, padding);
    }
  }

  // Memory is idle while a pass works in cache, unless that fetches what later ones will touch.
  JK_INLINE void prefetch_next_row(int operand) const {
    __builtin_prefetch(address(operand) + row.block.operands[operand].row_step, 0, 2);
  }

  JK_INLINE void prefetch_output(int operand) const { __builtin_prefetch(address(operand), 1, 2); }

  // The hardware's own prefetcher stops at each page.
  JK_INLINE void prefetch_ahead(int operand) const {
    __builtin_prefetch(address(operand) + 2048, 0, 2);
  }

 private:
  JK_INLINE char* address(int operand) const {
    return row.operands[operand].data + k * row.operands[operand].vector_step;
  }

  template <class V>
  JK_INLINE char* kept(int offset) const {
    return row.block.kept + offset * N * row.vectors + k * sizeof(V);
  }

  template <class V>
  JK_INLINE V plus(V sum, V x) const {
    return sum + padded(x, V{});
  }

  template <class V>
  JK_INLINE Complex<V> plus(Complex<V> sum, Complex<V> x) const {
    return {plus(sum.real, x.real), plus(sum.imag, x.imag)};
  }

  template <class V>
  static constexpr bool is_inexact() {
    if constexpr (__is_class(V)) {
      return true;
    } else {
      return is_float<Lane<V>>;
    }
  }
};

// One row, or in an `across` block one row in each lane.
//
// `Ways` is how many vectors one turn of a loop takes. With 0, the tail's body serves the whole
// row, which halves the code of a kernel so costly that masked loads do not show.
template <class MaskType, int Operands, bool Rowwise>
struct Row {
  using Mask = MaskType;
  static constexpr int N = lanes<Mask>;
  // Each of the ways adds up this many vectors before blocks combine pairwise.
  static constexpr int kBlockDepth = 64;

  // Local copies, which the compiler can tell that no store changes.
  jk_block block;
  jk_operand operands[Operands];
  i64 whole_vectors, vectors;
  int tail_lanes;
  int pass, slot;

  template <void Body(Row&)>
  static JK_INLINE void run(const jk_block& block, int reductions) {
    Row row;
    row.block = block;
    if constexpr (!Rowwise) row.block.across = 0, row.block.stage = JK_ALL_STAGES;
    const bool across = row.block.across;
    row.vectors = across ? block.columns : u64(block.columns + N - 1) / N;
    i64 r = 0;
    for (i64 left = block.rows; left > 0; left -= across ? N : 1, ++r) {
#pragma GCC unroll 16
      for (int i = 0; i < Operands; ++i) {
        row.operands[i] = block.operands[i];
        row.operands[i].data += r * row.operands[i].row_step;
      }
      // The last group of an `across` block may be all tail.
      row.tail_lanes = across ? (left < N ? left : N) : u64(block.columns) % N;
      row.whole_vectors = across ? (left < N ? 0 : block.columns) : u64(block.columns) / N;
      row.pass = 0;
      row.slot = r * reductions;
      Body(row);
    }
  }

  // Where values that belong to the whole row are loaded and stored.
  JK_INLINE At<Row, First> once() const { return {*this, 0, {block.across ? tail_lanes : N}}; }

  template <class V>
  JK_INLINE V length(V) const {
    return splat<V>(block.row_length);
  }

  JK_INLINE char* scratch() const { return block.scratch; }

  // Whether the arrays are too large for the cache. Prefetching slows a cheap pass if they are not.
  JK_INLINE bool far() const { return block.far; }

  // These return false when a stage of a split row ends with them.
  template <int Ways, bool Keeps = false, class Body, class... T>
  JK_INLINE bool reduce(Body body, T&... totals) {
    const bool split = block.stage != JK_ALL_STAGES, done = split && block.stage > pass;
    ++pass;
    // Scratch does not outlive a stage, so a later stage fills it again.
    if (!done || Keeps) {
      constexpr int kWays = Ways ? Ways : 1;
      sweep<Ways>(body, Accumulator<T, kWays>{totals, Levels<T>().values}...);
      if (!block.across) (totals.merge_lanes(), ...);
    }
    if (done) {
      ((totals.value = load<decltype(T::value)>(block.totals + slot++ * JK_SLOT_BYTES)), ...);
    } else if (split) {
      (totals.save(block.partials + slot++ * JK_SLOT_BYTES, block.resumes), ...);
    }
    return !split || done;
  }

  template <int Ways, class Body>
  JK_INLINE bool map(Body body, i64 first = 0) {
    tail(body, turns<Ways>(body, first, whole_vectors), vectors);
    return block.stage != pass;
  }

  // Gives the body several whole vectors at once. Returns the first that is left for `map`.
  template <int... I, class Body>
  JK_INLINE i64 abreast(Indices<I...>, Body body) const {
    constexpr i64 kCount = sizeof...(I);
    i64 k = 0;
    for (; k + kCount <= whole_vectors; k += kCount) body(At<Row, Whole>{*this, k + I, {}}...);
    return k;
  }

  // Gives the body several places at once. Those past the end have no lanes.
  template <int Count, class Body>
  JK_INLINE bool map_together(Body body) {
    for (i64 k = 0; k < vectors; k += Count) together(body, k, Range<Count>{});
    return block.stage != pass;
  }

 private:
  JK_INLINE At<Row, First> partial(i64 k) const {
    return {*this, k, {k < whole_vectors ? N : tail_lanes}};
  }

  template <class Body, int... I>
  JK_INLINE void together(Body body, i64 k, Indices<I...>) const {
    const auto at = [&](i64 j) __attribute__((always_inline)) {
      return At<Row, First>{*this, j < vectors ? j : k, {j < vectors ? partial(j).part.count : 0}};
    };
    body(at(k + I)...);
  }

  template <int Ways, class Body, class... A>
  JK_INLINE i64 turns(Body body, i64 k, i64 end, A&... sums) const {
    if constexpr (Ways > 0) {
      for (; k + Ways <= end; k += Ways) {
#pragma GCC unroll 4
        for (int way = 0; way < Ways; ++way) {
          body(At<Row, Whole>{*this, k + way, {}}, sums.ways[way]...);
        }
      }
    }
    return k;
  }

  template <class Body, class... A>
  JK_INLINE void tail(Body body, i64 k, i64 end, A&... sums) const {
#pragma GCC unroll 1
    for (; k < end; ++k) body(partial(k), sums.ways[0]...);
  }

  template <int Ways, class Body, class... A>
  JK_INLINE void sweep(Body body, A... sums) const {
    constexpr i64 kBlock = kBlockDepth * (Ways ? Ways : 1);
    for (i64 blocks = 0;; ++blocks) {
      const i64 first = blocks * kBlock, end = first + kBlock;
      const i64 k = turns<Ways>(body, first, end < whole_vectors ? end : whole_vectors, sums...);
      tail(body, k, end < vectors ? end : vectors, sums...);
      if (end >= vectors) return (sums.finish(blocks), ...);
      (sums.end_block(blocks), ...);
    }
  }
};

}  // namespace jk
