#include "job.h"

#include <algorithm>

#include "platform.h"

namespace jk {
namespace {

// Steps to the next tile of a box, rows first. Returns false after the last.
bool advance(const Domain& domain, const Plan& plan, const Box& box, Box& tile) {
  for (int i = 0; i < domain.rank; ++i) {
    const int batch = domain.batch_rank,
              d = i < batch ? batch - 1 - i : domain.rank - 1 - (i - batch);
    const int64_t end = box.start[d] + box.extent[d];
    const bool wraps = (tile.start[d] += plan.tile[d]) >= end;
    if (wraps) tile.start[d] = box.start[d];
    tile.extent[d] = std::min(plan.tile[d], end - tile.start[d]);
    if (!wraps) return true;
  }
  return false;
}

int64_t first_column(const Domain& domain, const Box& box) {
  int64_t column = 0;
  for (int d = domain.batch_rank; d < domain.rank; ++d)
    column = column * domain.size[d] + box.start[d];
  return column;
}

}  // namespace

Job::Job(const jk_kernel& kernel, Span shape, Span axes, const std::vector<Buffer>& buffers)
    : kernel_(kernel), domain_(kernel, shape, axes, buffers), plan_(kernel, domain_) {
  if (plan_.split) {
    add_split_steps();
  } else {
    steps_.push_back({Kind::kBoxes, JK_ALL_STAGES, plan_.tasks});
  }
  int64_t chunks = 0;
  for (size_t i = kernel.input_count; i < buffers.size(); ++i) {
    const Operand& output = domain_.operands[i];
    advise_huge_pages(output.data, output.size * bytes_of(output.dtype));
    if (output.summed) chunks += sums_.emplace_back(domain_, plan_, i).chunks();
  }
  if (chunks) steps_.push_back({Kind::kCombineSums, 0, chunks});
}

void Job::add_split_steps() {
  const int batch = domain_.batch_rank;
  segments_ = Domain::product(plan_.boxes, batch, domain_.rank);
  int64_t tiles = 1;
  for (int d = 0; d < batch; ++d) tiles *= ceil_div(plan_.box[d], plan_.tile[d]);
  slot_rows_ = tiles * slot_rows(Domain::product(plan_.tile, 0, batch));
  slot_bytes_ = slot_rows_ * kernel_.reduction_count * JK_SLOT_BYTES;
  slots_ = allocate(plan_.tasks * slot_bytes_);
  // A box at the edge leaves some of its slots unwritten.
  std::fill_n(slots_.get(), plan_.tasks * slot_bytes_, 0);

  for (int stage = 0; stage < kernel_.passes; ++stage) {
    steps_.push_back({Kind::kBoxes, stage, plan_.tasks});
    steps_.push_back({Kind::kMergeRows, stage, plan_.tasks / segments_});
  }
  for (const int stage : {kernel_.passes, kernel_.passes + 1}) {
    const auto stores = [&](const Operand& x) { return x.output && takes_part(x, stage); };
    if (std::any_of(domain_.operands.begin(), domain_.operands.end(), stores)) {
      steps_.push_back(
          {Kind::kBoxes, stage, plan_.tasks / (stage > kernel_.passes ? segments_ : 1)});
    }
  }
}

bool Job::takes_part(const Operand& operand, int stage) const {
  if (stage == JK_ALL_STAGES) return true;
  if (operand.output) return stage == kernel_.passes + operand.per_row;
  return stage <= kernel_.passes || operand.per_row;
}

void Job::run(int step, int64_t task) const {
  switch (steps_[step].kind) {
    case Kind::kBoxes:
      return run_box(steps_[step].stage, task);
    case Kind::kMergeRows:
      return merge_rows(steps_[step].stage, task);
    case Kind::kCombineSums:
      return combine_sums(task);
  }
}

void Job::run_box(int stage, int64_t task) const {
  const int rank = domain_.rank, batch = domain_.batch_rank;
  const bool rows_are_done = stage > kernel_.passes;
  if (rows_are_done) task *= segments_;

  Box box, tile;
  Dims coordinates;
  for (int64_t d = rank, rest = task; d-- > 0; rest /= plan_.boxes[d]) {
    coordinates[d] = rest % plan_.boxes[d];
    tile.start[d] = box.start[d] = coordinates[d] * plan_.box[d];
    box.extent[d] = std::min(plan_.box[d], domain_.size[d] - box.start[d]);
    tile.extent[d] = std::min(plan_.tile[d], box.extent[d]);
    if (rows_are_done && d >= batch) box.extent[d] = tile.extent[d];
  }

  const Scratch held(plan_.scratch_bytes);
  char* const scratch = held.get();
  // Kept between tasks, so that a task allocates nothing.
  thread_local std::vector<Window> windows;
  thread_local std::vector<jk_operand> operands;
  windows.clear();
  operands.assign(domain_.operands.size(), {scratch, 0, 0, false});
  auto sums = sums_.begin();
  for (size_t i = 0; i < domain_.operands.size(); ++i) {
    const Operand& operand = domain_.operands[i];
    char* const data = operand.summed ? sums++->copy_for(coordinates) : operand.data;
    if (!takes_part(operand, stage)) continue;
    windows.emplace_back(domain_, i, plan_, kernel_.lanes, data, scratch);
    if (operand.summed) windows.back().clear_sums(box);
  }

  jk_block block{};
  block.operands = operands.data();
  block.across = plan_.across;
  block.far = plan_.far;
  block.row_length = domain_.columns();
  block.kept = scratch + plan_.kept_offset;
  block.scratch = scratch + plan_.own_offset;
  block.stage = stage;
  const int64_t box_column = first_column(domain_, box);
  block.first_column = -1;
  do {
    // Each run of columns goes through the box's slots from the start.
    if (const int64_t column = first_column(domain_, tile); column != block.first_column) {
      block.first_column = column;
      block.resumes = column != box_column;
      block.partials = slots_.get() + task * slot_bytes_;
      block.totals = slots_.get() + (task - task % segments_) * slot_bytes_;
    }
    block.rows = Domain::product(tile.extent, 0, batch);
    block.columns = rows_are_done ? 0 : Domain::product(tile.extent, batch, rank);
    for (Window& window : windows) operands[window.index()] = window.open(tile);
    kernel_.run(&block);
    for (Window& window : windows) window.close();
    if (plan_.split) {
      const int64_t used = slot_rows(block.rows) * kernel_.reduction_count * JK_SLOT_BYTES;
      block.partials += used, block.totals += used;
    }
  } while (advance(domain_, plan_, box, tile));
  for (Window& window : windows) window.flush();
}

// Leaves the totals of a pass in the slots of each row's first segment.
void Job::merge_rows(int stage, int64_t batch) const {
  char* const first = slots_.get() + batch * segments_ * slot_bytes_;
  for (int64_t left = segments_; left > 1; left = ceil_div(left, 2)) {
    for (int64_t segment = 0; segment < left / 2; ++segment) {
      char* slot = first + segment * slot_bytes_;
      for (int64_t row = 0; row < slot_rows_; ++row) {
        for (int r = 0; r < kernel_.reduction_count; ++r, slot += JK_SLOT_BYTES) {
          const jk_reduction& reduction = kernel_.reductions[r];
          if (reduction.pass == stage)
            reduction.merge(slot, slot + ceil_div(left, 2) * slot_bytes_);
        }
      }
    }
  }
}

void Job::combine_sums(int64_t chunk) const {
  for (const Sums& sums : sums_) {
    if (chunk < sums.chunks()) return sums.combine(chunk);
    chunk -= sums.chunks();
  }
}

}  // namespace jk
