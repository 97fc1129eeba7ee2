// The partial sums of an output that is summed over broadcast axes.
//
// Boxes that differ along a summed axis add to different copies of the output, so no two tasks
// share an element. The copies are combined pairwise at the end.
#pragma once

#include "memory.h"
#include "plan.h"

namespace jk {

// Writes elements that are given in the `sum_type` of their dtype.
void store_floats(char* to, jk_dtype dtype, const char* from, int64_t count);

class Sums {
 public:
  Sums(const Domain& domain, const Plan& plan, int index);

  // The copy for the box at these coordinates.
  char* copy_for(const Dims& coordinates) const;

  // Combining is cut into independent chunks.
  int64_t chunks() const { return chunks_; }
  void combine(int64_t chunk) const;

 private:
  const Operand& operand_;
  const int rank_;
  const jk_dtype type_;
  Dims copy_stride_;
  int64_t copies_ = 1, copy_bytes_, chunk_size_, chunks_ = 0;
  Bytes owned_;
  char* data_;
};

}  // namespace jk
