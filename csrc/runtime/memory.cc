#include "memory.h"

#include <sys/mman.h>

#include <atomic>
#include <new>

#include "domain.h"

namespace jk {
namespace {

constexpr uintptr_t kHugePage = 2 << 20;
constexpr int64_t kMostKept = 16 << 20;
std::atomic<bool> huge_pages{true};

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

void advise_huge_pages([[maybe_unused]] char* data, int64_t size) {
  if (size < int64_t{2 * kHugePage} || !huge_pages.load(std::memory_order_relaxed)) return;
#ifdef MADV_HUGEPAGE
  // Only whole huge pages inside the buffer: its neighbours belong to someone else.
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, end = (start + size) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

void enable_huge_pages(bool enabled) { huge_pages = enabled; }

}  // namespace jk
