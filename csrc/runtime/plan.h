// How a domain is cut up. It depends on the shapes and the kernel alone, never on the number of
// threads, so that sums come out the same on any of them.
//
// A box is one thread's task. A tile is the part of a box that one call of the kernel takes. An
// operand whose tile is not laid out as the kernel needs is staged: copied through scratch.
#pragma once

#include "domain.h"

namespace jk {

// A sum leaves its tile after about this many terms, so that its rounding errors stay few.
constexpr int64_t kTermsInTile = 32;

struct Layout {
  bool staged;
  bool has_rows;     // The tile in scratch differs from row to row.
  bool has_columns;  // And from column to column.
  bool has_lanes;    // One element fills a vector: it is repeated on the way in, or summed out.
  jk_dtype dtype;    // Of the tile.
  int64_t row_step, vector_step;    // As in jk_operand.
  int64_t offset, bytes;            // Its place in scratch.
  int64_t row_pitch, column_pitch;  // In elements of the tile in scratch.
};

struct Plan {
  // Also decides which axes of an element-wise domain count as columns.
  Plan(const jk_kernel& kernel, Domain& domain);

  bool across = false;  // Each lane takes a row.
  bool split = false;   // A row spans several boxes.
  bool far = false;     // The arrays do not fit in the cache.
  Dims box, tile;
  Dims boxes;  // How many there are along each axis.
  int64_t tasks;
  int64_t kept_offset, own_offset, scratch_bytes;  // The kernel's own buffers come last.
  double nanoseconds;                              // A rough guess, for one thread.
  std::vector<Layout> layouts;
};

}  // namespace jk
