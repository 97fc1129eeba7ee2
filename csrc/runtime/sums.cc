#include "sums.h"

#include <algorithm>
#include <cstring>

#include "../kernel/memory.h"
#include "platform.h"
#include "transfer.h"

namespace jk {
namespace {

constexpr int64_t kAddsPerChunk = 1 << 16;
constexpr int64_t kShortestChunk = 256;

template <class Half>
void narrow(char* to, const char* from, int64_t count) {
  constexpr int N = 4;
  for (int64_t i = 0; i < count; i += N) {
    const First part{int(std::min<int64_t>(N, count - i))};
    Storage<Half>::store(to + 2 * i, Storage<f32>::load<N>(from + 4 * i, part), part);
  }
}

}  // namespace

void store_floats(char* to, jk_dtype dtype, const char* from, int64_t count) {
  if (dtype == JK_F16) return narrow<f16>(to, from, count);
  if (dtype == JK_BF16) return narrow<bf16>(to, from, count);
  std::memcpy(to, from, count * bytes_of(dtype));
}

Sums::Sums(const Domain& domain, const Plan& plan, int index)
    : operand_(domain.operands[index]), rank_(domain.rank), type_(sum_type(operand_.dtype)) {
  for (int d = rank_; d-- > 0;) {
    const bool summed = !operand_.stride[d] && (d < domain.batch_rank || !operand_.per_row);
    copy_stride_[d] = summed ? copies_ : 0;
    if (summed) copies_ *= plan.boxes[d];
  }
  copy_bytes_ = operand_.size * bytes_of(type_);
  chunk_size_ = std::max(kShortestChunk, kAddsPerChunk / copies_);
  data_ = operand_.data;
  if (copies_ > 1 || type_ != operand_.dtype) {
    owned_ = allocate(copies_ * copy_bytes_);
    data_ = owned_.get();
    chunks_ = ceil_div(operand_.size, chunk_size_);
    advise_huge_pages(data_, copies_ * copy_bytes_);
  }
}

char* Sums::copy_for(const Dims& coordinates) const {
  int64_t copy = 0;
  for (int d = 0; d < rank_; ++d) copy += coordinates[d] * copy_stride_[d];
  return data_ + copy * copy_bytes_;
}

void Sums::combine(int64_t chunk) const {
  const int64_t first = chunk * chunk_size_, count = std::min(chunk_size_, operand_.size - first);
  char* const total = data_ + first * bytes_of(type_);
  for (int64_t left = copies_; left > 1; left = ceil_div(left, 2)) {
    Transfer upper_half;
    upper_half.add_axis(left / 2, operand_.size, operand_.size);
    upper_half.add_axis(count, 1, 1);
    upper_half.add(total, total + ceil_div(left, 2) * copy_bytes_, type_);
  }
  store_floats(operand_.data + first * bytes_of(operand_.dtype), operand_.dtype, total, count);
}

}  // namespace jk
