#include "item_job.h"

#include <map>
#include <stdexcept>
#include <string>

#include "crew.h"
#include "platform.h"
#include "sums.h"

namespace jk {
namespace {

// The kernel sums in its own precision for one call, which takes no more groups than this.
constexpr int64_t kGroupsInCall = 32;
// Clearing and adding the tasks' sums may take this share of the time, and this much memory.
// Most of a sum's time is for its page, which is new.
constexpr double kShareOfSums = 0.1, kNanosecondsPerSum = 4;
constexpr int64_t kMostSums = 4 << 20;
constexpr int64_t kMostSummingTasks = 256;
constexpr int64_t kChunk = 2048;
// Outputs that lie closer than this have no page between them.
constexpr uintptr_t kNeighbours = 4096;

int parts_of(jk_dtype dtype) { return dtype == JK_C64 || dtype == JK_C128 ? 2 : 1; }

}  // namespace

ItemJob::ItemJob(const jk_kernel& kernel, Span shape, Span strides,
                 const std::vector<Buffer>& buffers)
    : kernel_(kernel), shape_(shape.data, shape.data + shape.size) {
  int64_t items = 1;
  bool valid = shape.size && strides.size == shape.size * buffers.size();
  for (const int64_t size : shape_)
    valid &= size > 0 && !__builtin_mul_overflow(items, size, &items);
  if (!valid) throw std::invalid_argument("its domain is empty, too large or without strides");
  for (size_t i = 0; i < buffers.size(); ++i)
    add_array(i, buffers[i], strides.data + i * shape.size);
  advise_outputs();

  groups_in_run_ = ceil_div(shape_.back(), kernel.lanes * kernel.together);
  groups_ = items / shape_.back() * groups_in_run_;
  nanoseconds_ = kNanosecondsPerInstruction * (kernel.cost + 1.0) * kernel.together * groups_;
  for (const Array& x : arrays_) nanoseconds_ += kNanosecondsPerByte * x.size * bytes_of(x.dtype);
  choose_tasks();
}

// The many arrays that a loop keeps for its gradient lie side by side, and share their huge pages.
void ItemJob::advise_outputs() const {
  const auto bytes = [](const Array& x) { return x.size * bytes_of(x.dtype); };
  const auto outputs = arrays_.begin() + kernel_.input_count;
  int64_t total = 0;
  for (auto x = outputs; x != arrays_.end(); ++x) total += bytes(*x);
  if (total < kHugeBytes) return;
  std::map<uintptr_t, int64_t> sizes;
  for (auto x = outputs; x != arrays_.end(); ++x)
    sizes[reinterpret_cast<uintptr_t>(x->data)] += bytes(*x);
  for (auto x = sizes.begin(); x != sizes.end();) {
    const uintptr_t start = x->first;
    uintptr_t end = start;
    for (; x != sizes.end() && x->first < end + kNeighbours; ++x) end = x->first + x->second;
    advise_huge_pages(reinterpret_cast<char*>(start), end - start);
  }
}

void ItemJob::add_array(int index, const Buffer& buffer, const int64_t* strides) {
  const jk_item_port& port = kernel_.item_ports[index];
  Array array{static_cast<char*>(buffer.data), kernel_.ports[index].dtype, 1};
  for (size_t d = 0; d < buffer.shape.size; ++d) array.size *= buffer.shape.data[d];

  int64_t end = port.span;
  bool fits = buffer.dtype == array.dtype && strides[shape_.size() - 1] == port.step;
  for (size_t d = 0; fits && port.span && d < shape_.size(); ++d) {
    int64_t reach;
    fits = strides[d] >= 0 && !__builtin_mul_overflow(strides[d], shape_[d] - 1, &reach) &&
           !__builtin_add_overflow(end, reach, &end);
  }
  if (!fits || end > array.size) {
    throw std::invalid_argument("buffer " + std::to_string(index) +
                                " has another type or size than the kernel takes");
  }
  if (port.summed) {
    const int64_t reals = array.size * parts_of(array.dtype);
    for (int64_t first = 0; first < reals; first += kChunk) {
      chunks_.push_back({index, first, std::min(kChunk, reals - first)});
    }
    array.sums = sums_in_task_;
    sums_in_task_ += round_up(reals, JK_SLOT_BYTES / sizeof(double));
  }
  const int64_t bytes =
      port.summed ? parts_of(array.dtype) * sizeof(double) : bytes_of(array.dtype);
  for (size_t d = 0; d < shape_.size(); ++d)
    byte_strides_.push_back(port.span ? strides[d] * bytes : 0);
  arrays_.push_back(array);
}

void ItemJob::choose_tasks() {
  double tasks = nanoseconds_ / task_nanoseconds(nanoseconds_);
  if (sums_in_task_) {
    const double by_time = kShareOfSums * nanoseconds_ / (kNanosecondsPerSum * sums_in_task_);
    const double by_memory = std::max(double(kMostSums) / sums_in_task_, 2.0);
    tasks = std::min({tasks, by_time, by_memory, double(kMostSummingTasks)});
  }
  tasks_ = std::clamp<double>(tasks, 1, std::min<int64_t>(groups_, INT32_MAX));
  if (sums_in_task_) sums_ = allocate(tasks_ * sums_in_task_ * sizeof(double));
}

double* ItemJob::sums_of(int64_t task) const {
  return reinterpret_cast<double*>(sums_.get()) + task * sums_in_task_;
}

void ItemJob::run(int step, int64_t task) const {
  step ? combine(chunks_[task]) : run_groups(task);
}

void ItemJob::run_groups(int64_t task) const {
  const int64_t common = round_up(kernel_.scratch_bytes, JK_SLOT_BYTES);
  const Scratch scratch(common + Crew::members() * kernel_.task_bytes);
  std::fill_n(sums_of(task), sums_in_task_, 0.0);
  const auto start_of = [&](int64_t t) {
    return t * (groups_ / tasks_) + std::min(t, groups_ % tasks_);
  };
  const int64_t last = shape_.size() - 1, group = kernel_.lanes * kernel_.together;

  // The next item: its position in the domain, and its address in each array.
  std::vector<int64_t> position(shape_.size());
  std::vector<char*> operands;
  for (const Array& x : arrays_) {
    operands.push_back(x.sums < 0 ? x.data : reinterpret_cast<char*>(sums_of(task) + x.sums));
  }
  const auto move = [&](int64_t axis, int64_t by) {
    position[axis] += by;
    for (size_t i = 0; i < operands.size(); ++i)
      operands[i] += by * byte_strides_[i * (last + 1) + axis];
  };
  move(last, start_of(task) % groups_in_run_ * group);
  for (int64_t d = last, rest = start_of(task) / groups_in_run_; d-- > 0; rest /= shape_[d]) {
    move(d, rest % shape_[d]);
  }

  const int64_t most = sums_in_task_ ? kGroupsInCall : groups_in_run_;
  for (int64_t left = start_of(task + 1) - start_of(task); left > 0;) {
    const int64_t count = std::min(std::min(left, most) * group, shape_[last] - position[last]);
    const jk_items items{operands.data(), count, scratch.get(), scratch.get() + common,
                         Crew::share};
    kernel_.run_items(&items);
    left -= count == shape_[last] ? groups_in_run_ : ceil_div(count, group);
    if (position[last] + count < shape_[last]) {
      move(last, count);
    } else if (left > 0) {
      int64_t axis = last;
      for (; axis == last || position[axis] + 1 == shape_[axis]; --axis) {
        if (position[axis]) move(axis, -position[axis]);
      }
      move(axis, 1);
    }
  }
}

void ItemJob::combine(const Chunk& chunk) const {
  const Array& array = arrays_[chunk.array];
  double* const total = sums_of(0) + array.sums + chunk.first;
  for (int64_t task = 1; task < tasks_; ++task) {
    const double* const part = total + task * sums_in_task_;
    for (int64_t i = 0; i < chunk.count; ++i) total[i] += part[i];
  }
  const int bytes = bytes_of(array.dtype) / parts_of(array.dtype);
  char* const to = array.data + chunk.first * bytes;
  if (bytes == 8) return store_floats(to, JK_F64, reinterpret_cast<char*>(total), chunk.count);
  float floats[kChunk];
  std::copy_n(total, chunk.count, floats);
  store_floats(to, bytes == 4 ? JK_F32 : array.dtype, reinterpret_cast<char*>(floats), chunk.count);
}

}  // namespace jk
