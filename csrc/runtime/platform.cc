#include "platform.h"

#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <system_error>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace jk {
namespace {

std::atomic<bool> huge_pages{true};

}  // namespace

std::vector<std::string> simd_targets() {
#if defined(__x86_64__)
  // Clang 14's __builtin_cpu_supports does not know F16C.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx2 && avx512) return {"avx512", "avx2", "sse2"};
  if (avx2) return {"avx2", "sse2"};
  return {"sse2"};
#elif defined(__aarch64__)
  return {"neon"};
#else
  return {"generic"};
#endif
}

int memory_file([[maybe_unused]] const std::string& name) {
#if defined(__linux__)
  if (const int descriptor = memfd_create(name.c_str(), MFD_CLOEXEC); descriptor >= 0) {
    return descriptor;
  }
#else
  errno = ENOSYS;
#endif
  throw std::system_error(errno, std::generic_category(), "no copy of it can be made");
}

void advise_huge_pages([[maybe_unused]] char* data, int64_t size) {
  if (size < kHugeBytes || !huge_pages.load(std::memory_order_relaxed)) return;
#if defined(MADV_HUGEPAGE)
  // Only whole huge pages inside the buffer: its neighbours belong to someone else.
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, end = (start + size) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

void enable_huge_pages(bool enabled) { huge_pages = enabled; }

}  // namespace jk
