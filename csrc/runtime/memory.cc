#include "memory.h"

#include <new>

#include "domain.h"
#include "platform.h"

namespace jk {
namespace {

constexpr int64_t kMostKept = 16 << 20;

}  // namespace

Bytes allocate(int64_t size) {
  void* memory = std::aligned_alloc(JK_SLOT_BYTES, round_up(size + 1, JK_SLOT_BYTES));
  if (!memory) throw std::bad_alloc();
  return Bytes(static_cast<char*>(memory));
}

Scratch::Scratch(int64_t size) {
  thread_local Bytes kept;
  thread_local int64_t capacity = -1;
  if (size > kMostKept) {
    owned_ = allocate(size);
    advise_huge_pages(owned_.get(), size);
  } else if (size > capacity) {
    kept = allocate(size);
    capacity = size;
  }
  data_ = owned_ ? owned_.get() : kept.get();
}

}  // namespace jk
