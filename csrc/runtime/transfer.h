// Strided copies and sums between an operand and its tile in scratch.
//
//   Transfer t;
//   t.add_axis(rows, /*to=*/1, /*from=*/columns);
//   t.add_axis(columns, /*to=*/rows, /*from=*/1);
//   t.copy(to, from, JK_F32);   // a transpose
#pragma once

#include "domain.h"

namespace jk {

// Tiles are in the first-level cache, so 16-byte vectors, which every CPU has, keep up with memory.
template <class T>
constexpr int kLanes = 16 / sizeof(T);

class Transfer {
 public:
  struct Axis {
    int64_t extent, to, from;  // Strides are in elements.
  };

  // Leaves the axes uninitialised: a call on a small array must not pay to clear them.
  Transfer() {}

  void clear() { rank_ = 0; }

  // Outermost first.
  void add_axis(int64_t extent, int64_t to, int64_t from);

  // A `from` stride of 0 broadcasts.
  void copy(char* to, const char* from, jk_dtype dtype) const;

  // Adds floats or complex numbers. A `to` stride of 0 sums.
  void add(char* to, const char* from, jk_dtype dtype) const;

 private:
  Transfer in_halves() const;
  template <class T>
  void copy_as(char* to, const char* from) const;
  template <class T>
  void add_as(char* to, const char* from) const;
  template <class T, class Plane>
  void for_each_plane(int outer, int inner, T* to, const T* from, Plane plane, int d = 0) const;
  template <class Score>
  int best_axis(Score score, int other = -1) const;

  int rank_ = 0;
  // Besides the domain's axes: the lanes of a vector, and the parts of a complex number.
  std::array<Axis, kMaxRank + 2> axes_;
};

inline void Transfer::add_axis(int64_t extent, int64_t to, int64_t from) {
  if (extent == 1) return;
  if (rank_ && axes_[rank_ - 1].to == extent * to && axes_[rank_ - 1].from == extent * from) {
    extent *= axes_[--rank_].extent;
  }
  axes_[rank_++] = {extent, to, from};
}

inline Transfer Transfer::in_halves() const {
  Transfer halves;
  for (int d = 0; d < rank_; ++d)
    halves.add_axis(axes_[d].extent, 2 * axes_[d].to, 2 * axes_[d].from);
  halves.add_axis(2, 1, 1);
  return halves;
}

template <class Score>
int Transfer::best_axis(Score score, int other) const {
  int best = -1;
  for (int d = 0; d < rank_; ++d) {
    if (d != other && (best < 0 || score(axes_[d]) >= score(axes_[best]))) best = d;
  }
  return best;
}

template <class T, class Plane>
void Transfer::for_each_plane(int outer, int inner, T* to, const T* from, Plane plane,
                              int d) const {
  while (d == outer || d == inner) ++d;
  if (d == rank_) {
    const Axis none{1, 1, 1};
    return plane(outer < 0 ? none : axes_[outer], inner < 0 ? none : axes_[inner], to, from);
  }
  for (int64_t i = 0; i < axes_[d].extent; ++i) {
    for_each_plane(outer, inner, to + i * axes_[d].to, from + i * axes_[d].from, plane, d + 1);
  }
}

}  // namespace jk
