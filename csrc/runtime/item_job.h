// One call of a kernel whose items are arrays. It reads them where they lie, so nothing is staged.
//
// Lanes run along the domain's last axis. A group is the items that the kernel takes at once, and a
// task is a range of groups. Each task adds to its own copy of a summed output, in double
// precision, and the copies are added in order. The tasks depend on the shapes alone, so sums
// repeat.
#pragma once

#include "domain.h"
#include "memory.h"
#include "work.h"

namespace jk {

class ItemJob final : public Work {
 public:
  // `strides` has, for each buffer, its stride along each axis. Throws std::invalid_argument unless
  // the buffers are those that the kernel takes, and hold every element that it would touch.
  ItemJob(const jk_kernel& kernel, Span shape, Span strides, const std::vector<Buffer>& buffers);

  int steps() const override { return chunks_.empty() ? 1 : 2; }
  int64_t tasks(int step) const override { return step ? chunks_.size() : tasks_; }
  double nanoseconds() const override { return nanoseconds_; }
  int sharers() const override { return kernel_.sharers; }
  void run(int step, int64_t task) const override;

 private:
  struct Array {
    char* data;
    jk_dtype dtype;
    int64_t size;
    int64_t sums = -1;  // Where it starts among a task's sums, if it is summed.
  };
  // A range of one summed output's real numbers.
  struct Chunk {
    int array;
    int64_t first, count;
  };

  void advise_outputs() const;
  void add_array(int index, const Buffer& buffer, const int64_t* strides);
  void choose_tasks();
  void run_groups(int64_t task) const;
  void combine(const Chunk& chunk) const;
  double* sums_of(int64_t task) const;

  const jk_kernel& kernel_;
  const std::vector<int64_t> shape_;
  std::vector<int64_t> byte_strides_;  // For each array, along each axis.
  std::vector<Array> arrays_;
  int64_t groups_in_run_, groups_, tasks_;
  double nanoseconds_;
  int64_t sums_in_task_ = 0;
  Bytes sums_;
  std::vector<Chunk> chunks_;
};

}  // namespace jk
