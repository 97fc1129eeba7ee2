#include "plan.h"

#include <algorithm>

#include "work.h"

namespace jk {
namespace {

// What a call can expect to keep of a last-level cache that it shares.
constexpr double kCacheBytes = 11 << 20;

// Staged tiles share the first-level cache with the operands that stream through it. Rows that are
// transposed gain more from long runs through memory.
constexpr int64_t kElementTileBytes = 8 << 10;
constexpr int64_t kRowTileBytes = 64 << 10;

// Rows shorter than this many vectors spend more on their tails and on reducing across lanes than
// it costs to rearrange them.
constexpr int64_t kShortRowVectors = 3;
constexpr int64_t kShortInnerVectors = 2;
// A tile with this many elements pays for its own call of the kernel.
constexpr int64_t kWorthACall = 1024;

// A few rows are split to occupy the threads, and very long ones to bound the scratch.
constexpr int64_t kFewRows = 8;
constexpr int64_t kLongRow = 1 << 16;
constexpr int64_t kHugeRow = 1 << 20;
constexpr int64_t kSegment = 1 << 13;

// Along a leading axis, each element of a row has a cache line to itself. Once those outgrow the
// cache, the row is split, and each pass streams through a few long strips at a time.
constexpr int64_t kLongRowAcross = 2048;
constexpr int64_t kSegmentAcross = 64;
constexpr int64_t kStreams = 16;
constexpr int64_t kLongStrip = 1024;
constexpr int64_t kShortStrip = 64;
// Lines this far apart share few sets of the cache, which then cannot hold a row between passes.
constexpr int64_t kCrowdingPitch = 1024;
constexpr int64_t kCrowdedLines = 32;

// Each partial sum covers at least this many elements, so all of them are a small part of an input.
constexpr int64_t kSummedPerPartial = 32;

class Planner {
 public:
  Planner(const jk_kernel& kernel, Domain& domain, Plan& plan)
      : kernel_(kernel), domain_(domain), plan_(plan), lanes_(kernel.lanes) {}

  void run() {
    const double elements = domain_.rows() * domain_.columns();
    double bytes = 0;
    for (const Operand& operand : domain_.operands) bytes += operand.size * bytes_of(operand.dtype);
    const double per_element = kNanosecondsPerInstruction * (kernel_.cost + 1) / lanes_ +
                               kNanosecondsPerByte * bytes / elements;
    plan_.nanoseconds = per_element * elements;
    plan_.far = bytes > kCacheBytes;
    const double task = task_nanoseconds(plan_.nanoseconds);
    volume_ = round_up(int64_t(task / per_element) + 1, lanes_ * kernel_.together);
    kernel_.rowwise ? orient_rows() : orient_elements();
    choose_box();
    choose_tile();
    plan_.tasks = 1;
    for (int d = 0; d < domain_.rank; ++d) {
      plan_.tasks *= plan_.boxes[d] = ceil_div(domain_.size[d], plan_.box[d]);
    }
  }

 private:
  int batch() const { return domain_.batch_rank; }
  int rank() const { return domain_.rank; }
  int64_t rows(const Dims& extent) const { return Domain::product(extent, 0, batch()); }
  int64_t columns(const Dims& extent) const { return Domain::product(extent, batch(), rank()); }

  // The columns are the last axis, or if that is short, all the axes flattened.
  void orient_elements() {
    const bool is_long = rank() && domain_.size[rank() - 1] >= kShortInnerVectors * lanes_;
    domain_.batch_rank = is_long ? rank() - 1 : 0;
  }

  void orient_rows() {
    const int64_t length = domain_.columns(), count = domain_.rows();
    const bool is_short = length < kShortRowVectors * lanes_;
    strips_ = !domain_.row_is_contiguous && 2 * domain_.size[batch() - 1] > lanes_;
    plan_.across = strips_ || (is_short && 2 * count > lanes_);
    plan_.split = length > (strips_ ? kLongRowAcross : count < kFewRows ? kLongRow : kHugeRow);
  }

  // Gives axes [first, end) about `budget` elements, innermost first. Only the outermost axis with
  // more than one may be partial, so that the elements are a run in their flattened order.
  void fill(Dims& extent, int first, int end, int64_t budget, const Dims& limit) const {
    for (int d = end; d-- > first;) {
      if (budget > lanes_ && budget < limit[d]) budget -= budget % lanes_;
      extent[d] = std::clamp<int64_t>(budget, 1, limit[d]);
      budget = extent[d] == domain_.size[d] ? budget / extent[d] : 1;
    }
  }

  bool sums_over(const Operand& operand, int d) const {
    return operand.summed && !operand.stride[d] && (d < batch() || !kernel_.rowwise);
  }

  void choose_box() {
    int64_t width = volume_;
    if (kernel_.rowwise && !plan_.split) {
      width = domain_.columns();
    } else if (kernel_.rowwise) {
      const int64_t strip = strips_ ? std::min(domain_.size[batch() - 1], kLongStrip) : 0;
      width = strips_ ? std::max(kSegmentAcross, volume_ / strip) : kSegment;
    }
    for (const Operand& operand : domain_.operands) {
      if (!kernel_.rowwise && batch() && sums_over(operand, batch() - 1)) {
        width = std::max(kWorthACall, volume_ / kSummedPerPartial);
      }
    }
    fill(plan_.box, batch(), rank(), width, domain_.size);
    const int64_t height = volume_ / columns(plan_.box);
    fill(plan_.box, 0, batch(), std::max(height, least_rows()), domain_.size);

    for (const Operand& operand : domain_.operands) {
      int64_t wanted = kSummedPerPartial;
      for (int d = rank(); d-- > 0;) {
        if (!sums_over(operand, d)) continue;
        plan_.box[d] = std::clamp(wanted, plan_.box[d], domain_.size[d]);
        wanted = ceil_div(wanted, plan_.box[d]);
      }
    }
  }

  int64_t least_rows() const {
    if (strips_ && plan_.split) return std::min(domain_.size[batch() - 1], kLongStrip);
    // Longer strips use each page and each staged weight more, as long as there are enough tasks.
    if (strips_) return std::clamp(domain_.rows() / kFewRows, lanes_, kShortStrip);
    return plan_.across ? lanes_ : 1;
  }

  void choose_tile() {
    Dims& tile = plan_.tile;
    fill(tile, batch(), rank(), strips_ && plan_.split ? kStreams : columns(plan_.box), plan_.box);
    int64_t height = rows(plan_.box);
    // A tile within one batch axis has evenly spaced rows, and so needs less staging.
    const bool is_worth_it = batch() && plan_.box[batch() - 1] * columns(tile) >= kWorthACall;
    if (plan_.across ? strips_ && (is_worth_it || plan_.split) : is_worth_it) {
      height = plan_.box[batch() - 1];
    }
    for (const Operand& operand : domain_.operands) {
      if (batch() && sums_over(operand, batch() - 1)) {
        height = std::min(height, kTermsInTile * (plan_.across ? lanes_ : 1));
      }
    }
    fill(tile, 0, batch(), height, plan_.box);
    lay_out();
    const int64_t budget = kernel_.rowwise ? kRowTileBytes : kElementTileBytes;
    if (plan_.kept_offset <= budget) return;

    int64_t column_bytes = 0;
    for (const Layout& layout : plan_.layouts) {
      if (layout.staged && layout.has_columns) column_bytes += bytes_of(layout.dtype);
    }
    if (!kernel_.rowwise && column_bytes) {
      fill(tile, batch(), rank(), std::max(budget / column_bytes, lanes_), plan_.box);
      lay_out();
    }
    int64_t row_bytes = 0;
    for (const Layout& layout : plan_.layouts) {
      if (layout.staged && layout.has_rows) row_bytes += layout.bytes / rows(tile);
    }
    if (row_bytes) {
      height = std::min(height, std::max(budget / row_bytes, least_rows()));
      fill(tile, 0, batch(), height, plan_.box);
      lay_out();
    }
  }

  // The stride between neighbours when axes [first, end) of a tile are flattened, or -1 if uneven.
  int64_t even_stride(const Operand& operand, int first, int end) const {
    int64_t stride = 0, count = 1;
    for (int d = end; d-- > first; count *= plan_.tile[d]) {
      if (plan_.tile[d] == 1) continue;
      if (count == 1) stride = operand.stride[d];
      if (operand.stride[d] != stride * count) return -1;
    }
    return stride;
  }

  Layout layout_of(const Operand& operand) const {
    const int64_t row_stride = even_stride(operand, 0, batch());
    const int64_t column_stride = even_stride(operand, batch(), rank());
    const int64_t height = rows(plan_.tile), width = columns(plan_.tile);
    Layout layout{};
    layout.dtype = operand.summed ? sum_type(operand.dtype) : operand.dtype;
    const int64_t bytes = bytes_of(layout.dtype);
    // Neighbouring lanes must be neighbours in memory.
    const bool is_even = !operand.summed && row_stride >= 0 && column_stride >= 0;
    const bool crowds = !plan_.split && width > kCrowdedLines && column_stride > 0 &&
                        column_stride * bytes % kCrowdingPitch == 0;
    if (is_even && plan_.across && row_stride == 1 && !crowds) {
      layout.row_step = lanes_ * bytes;
      layout.vector_step = column_stride * bytes;
      return layout;
    }
    if (is_even && !plan_.across && !operand.per_row && (column_stride == 1 || width == 1)) {
      layout.row_step = row_stride * bytes;
      layout.vector_step = lanes_ * bytes;
      return layout;
    }
    layout.staged = true;
    layout.has_rows = row_stride != 0;
    layout.has_columns = !operand.per_row && (operand.output || column_stride != 0);
    int64_t elements;
    if (plan_.across) {
      layout.has_lanes = !layout.has_rows && (!operand.output || operand.summed);
      // An odd number of vectors spreads a column over all the cache's sets.
      const int64_t pitch = lanes_ * (layout.has_rows ? ceil_div(height, lanes_) | 1 : 1);
      layout.row_pitch = layout.has_rows;
      layout.column_pitch = layout.has_columns ? pitch : 0;
      elements = pitch * (layout.has_columns ? width : 1);
    } else {
      layout.has_lanes = !layout.has_columns && !operand.output;
      const int64_t pitch = layout.has_columns ? round_up(width, lanes_) : lanes_;
      layout.row_pitch = layout.has_rows ? pitch : 0;
      layout.column_pitch = layout.has_columns;
      elements = pitch * (layout.has_rows ? height : 1);
    }
    layout.row_step = layout.row_pitch * (plan_.across ? lanes_ : 1) * bytes;
    layout.vector_step = layout.column_pitch * (plan_.across ? 1 : lanes_) * bytes;
    layout.bytes = round_up(elements * bytes, JK_SLOT_BYTES);
    return layout;
  }

  void lay_out() {
    plan_.layouts.resize(domain_.operands.size());
    int64_t offset = 0;
    for (size_t i = 0; i < domain_.operands.size(); ++i) {
      Layout& layout = plan_.layouts[i] = layout_of(domain_.operands[i]);
      layout.offset = offset;
      offset += layout.bytes;
    }
    const int64_t width = columns(plan_.tile);
    plan_.kept_offset = offset;
    offset += kernel_.kept_bytes * (plan_.across ? width * lanes_ : round_up(width, lanes_));
    plan_.own_offset = round_up(offset, JK_SLOT_BYTES);
    plan_.scratch_bytes = plan_.own_offset + kernel_.scratch_bytes;
  }

  const jk_kernel& kernel_;
  Domain& domain_;
  Plan& plan_;
  const int64_t lanes_;
  int64_t volume_ = 0;
  bool strips_ = false;  // The row is a leading axis, and the last axis can fill a vector.
};

}  // namespace

Plan::Plan(const jk_kernel& kernel, Domain& domain) { Planner(kernel, domain, *this).run(); }

}  // namespace jk
