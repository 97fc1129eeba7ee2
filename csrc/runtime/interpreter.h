// Runs a GPU's kernel on the CPU, and stops at anything that a GPU would get wrong in silence.
//
//   Interpreter kernel({{"thread_id", {0}}, ..., {"end", {}}}, registers, blocks, 128, 0, {});
//   kernel.run(arguments, /*backwards=*/false);
//
// jaxkern/gpu/interpreter.py makes the program from the kernel's MLIR. Each thread has registers
// of 64 bits, and runs until it must wait for its warp or its block.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "operations.h"

namespace jk {

class Interpreter {
 public:
  // An instruction's name and its fields. Those with `@` are numbers of registers.
  //
  //   an operation of operations.h   @result @a @b @c, the bits of a, the bits of the result
  //   load, invariant_load, store    @first @byte_offset memory bytes count alignment
  //   atomic_add                     the same, for one float64
  //   shuffle                        @result @value @distance
  //   jump_unless                    @condition target
  //   thread_id, block_id            @result
  //   barrier, end
  //
  // The memories are the arguments, then the block's shared memory, then a thread's stack arrays.
  using Text = std::pair<std::string, std::vector<int>>;

  struct Memory {
    char* data;
    int64_t bytes;
    bool writable;
    int64_t pitch = 0;  // From one thread's copy to the next.
  };

  // `registers` are the starting values, and `stacks` the sizes of the stack arrays.
  Interpreter(const std::vector<Text>& program, std::vector<uint64_t> registers, int64_t blocks,
              int threads, int64_t shared_bytes, std::vector<int64_t> stacks);

  // Takes blocks, warps and threads in ascending order, or in descending order. Each goes as far
  // as it can before the next starts. Throws std::runtime_error at a fault.
  void run(std::vector<Memory> arguments, bool backwards) const;

 private:
  enum class Code {
    kOperation,
    kLoad,
    kInvariantLoad,
    kStore,
    kAtomicAdd,
    kShuffle,
    kJumpUnless,
    kThreadId,
    kBlockId,
    kBarrier,
    kEnd
  };

  struct Instruction {
    Code code;
    Operation operation;
    std::array<int, 6> fields;
  };

  class Block;

  std::vector<Instruction> program_;
  std::vector<uint64_t> registers_;
  int64_t blocks_;
  int threads_;
  int64_t shared_bytes_;
  std::vector<int64_t> stacks_;
};

}  // namespace jk
