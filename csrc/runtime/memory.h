// Scratch memory.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>

namespace jk {

struct Free {
  void operator()(char* memory) const { std::free(memory); }
};
using Bytes = std::unique_ptr<char[], Free>;

// Aligned for any vector, and not initialised. Throws std::bad_alloc.
Bytes allocate(int64_t size);

// One task's scratch. A thread keeps it for its next task, unless it is large.
class Scratch {
 public:
  explicit Scratch(int64_t size);
  char* get() const { return data_; }

 private:
  Bytes owned_;
  char* data_;
};

}  // namespace jk
