// What differs between operating systems, and between processors.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace jk {

// The instruction sets that this CPU runs, best first.
std::vector<std::string> simd_targets();

// The descriptor of a new file that is only in memory. Throws std::system_error.
int memory_file(const std::string& name);

// Writing a large fresh output is mostly page faults, and a huge page takes one in place of 512.
constexpr uintptr_t kHugePage = 2 << 20;
constexpr int64_t kHugeBytes = 2 * kHugePage;  // A smaller buffer may hold no whole one.
void advise_huge_pages(char* data, int64_t size);
void enable_huge_pages(bool enabled);

// One turn of a loop that waits for another thread.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace jk
