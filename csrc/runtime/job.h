// One call of a kernel whose operands are elements or rows.
#pragma once

#include "sums.h"
#include "window.h"
#include "work.h"

namespace jk {

class Job final : public Work {
 public:
  Job(const jk_kernel& kernel, Span shape, Span axes, const std::vector<Buffer>& buffers);

  int steps() const override { return steps_.size(); }
  int64_t tasks(int step) const override { return steps_[step].tasks; }
  double nanoseconds() const override { return plan_.nanoseconds; }
  void run(int step, int64_t task) const override;

 private:
  enum class Kind { kBoxes, kMergeRows, kCombineSums };
  struct Step {
    Kind kind;
    int stage;
    int64_t tasks;
  };

  void add_split_steps();
  void run_box(int stage, int64_t task) const;
  void merge_rows(int stage, int64_t batch) const;
  void combine_sums(int64_t chunk) const;
  int64_t slot_rows(int64_t rows) const {
    return plan_.across ? ceil_div(rows, kernel_.lanes) : rows;
  }
  bool takes_part(const Operand& operand, int stage) const;

  const jk_kernel& kernel_;
  Domain domain_;
  const Plan plan_;
  std::vector<Sums> sums_;
  std::vector<Step> steps_;

  // For split rows: the boxes along a row, and for each box a slot for each reduction of each row.
  int64_t segments_ = 1, slot_rows_ = 0, slot_bytes_ = 0;
  Bytes slots_;
};

}  // namespace jk
