// The interpreter's arithmetic: MLIR's operations, LLVM's intrinsics and libdevice's functions.
#pragma once

#include <cstdint>
#include <string>

namespace jk {

// Each value is its bits, with zeros above them. The caller clears those above the result's.
struct Operands {
  uint64_t a, b, c;
  int bits;  // Those of `a`.
  int result_bits;
};

using Operation = uint64_t (*)(const Operands&);

// By its name in MLIR, less any type. Throws std::runtime_error if there is none.
Operation find_operation(const std::string& name);

}  // namespace jk
