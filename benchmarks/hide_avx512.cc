// Hides AVX-512 from a process, for libraries that have no option for it, as XLA's products do not.
//
// Linux can make CPUID fault. The handler then runs the instruction itself, and clears some bits.
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstring>

namespace {

struct sigaction earlier;

bool allow_cpuid(bool allowed) { return !syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

void on_fault(int, siginfo_t* fault, void* context) {
  greg_t* const registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const auto* const code = reinterpret_cast<const char*>(registers[REG_RIP]);
  if (fault->si_code != SI_KERNEL || std::memcmp(code, "\x0f\xa2", 2)) {
    // A true fault, which comes again when this returns.
    sigaction(SIGSEGV, &earlier, nullptr);
    return;
  }
  const unsigned leaf = registers[REG_RAX], part = registers[REG_RCX];
  unsigned a, b, c, d;
  allow_cpuid(true);
  __cpuid_count(leaf, part, a, b, c, d);
  allow_cpuid(false);
  if (leaf == 7 && part == 0) {
    b &=
        ~(bit_AVX512F | bit_AVX512DQ | bit_AVX512IFMA | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL);
    c &= ~(bit_AVX512VBMI | bit_AVX512VBMI2 | bit_AVX512VNNI | bit_AVX512BITALG);
    c &= ~bit_AVX512VPOPCNTDQ;
    d &= ~(bit_AVX512VP2INTERSECT | bit_AVX512FP16 | bit_AMX_BF16 | bit_AMX_TILE | bit_AMX_INT8);
  } else if (leaf == 7 && part == 1) {
    a &= ~bit_AVX512BF16;
  }
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

}  // namespace

// For this thread and those that it starts. Returns 0 if the processor cannot.
extern "C" int hide_avx512() {
  struct sigaction action = {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, &earlier);
  return allow_cpuid(false);
}
