#include "interpreter.h"

#include <algorithm>
#include <cfenv>
#include <cstring>
#include <map>
#include <stdexcept>

namespace jk {
namespace {

constexpr int kWarp = 32;
// As a float it is a NaN, and as an index it is out of bounds.
constexpr char kPoison = '\xff';

// XLA's threads flush subnormals, and a GPU does not.
class DefaultRounding {
 public:
  DefaultRounding() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultRounding() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

}  // namespace

// The state of the block that is running.
class Interpreter::Block {
 public:
  Block(const Interpreter& kernel, std::vector<Memory> arguments, bool backwards)
      : kernel_(kernel),
        backwards_(backwards),
        memories_(std::move(arguments)),
        arguments_(memories_.size()),
        next_(kernel.threads_),
        registers_(kernel.threads_, kernel.registers_) {
    int64_t bytes = kernel.shared_bytes_;
    for (const int64_t size : kernel.stacks_) bytes += size * kernel.threads_;
    own_.resize(bytes);
    memories_.push_back({own_.data(), kernel.shared_bytes_, true});
    char* start = own_.data() + kernel.shared_bytes_;
    for (const int64_t size : kernel.stacks_) {
      memories_.push_back({start, size, true, size});
      start += size * kernel.threads_;
    }
  }

  void run_all() {
    for (int64_t i = 0; i < kernel_.blocks_; ++i) {
      block_ = nth(i, kernel_.blocks_);
      std::fill(own_.begin(), own_.end(), kPoison);
      std::fill(next_.begin(), next_.end(), 0);
      while (run_to_barrier()) {
        for (int& next : next_) ++next;
      }
    }
  }

 private:
  int64_t nth(int64_t i, int64_t count) const { return backwards_ ? count - 1 - i : i; }

  [[noreturn]] void fail(int thread, const std::string& what) const {
    throw std::runtime_error("thread " + std::to_string(thread) + " of block " +
                             std::to_string(block_) + " " + what);
  }

  // The instruction that some threads have all stopped at.
  const Instruction& meeting(int first, int count, const char* what) const {
    for (int thread = first; thread < first + count; ++thread) {
      if (next_[thread] != next_[first]) {
        fail(thread, "and thread " + std::to_string(first) + " do not reach the same " + what);
      }
    }
    return kernel_.program_[next_[first]];
  }

  // Returns false if the threads have ended instead.
  bool run_to_barrier() {
    const int warps = kernel_.threads_ / kWarp;
    for (int i = 0; i < warps; ++i) run_warp(nth(i, warps) * kWarp);
    return meeting(0, kernel_.threads_, "barrier").code == Code::kBarrier;
  }

  void run_warp(int first) {
    for (;;) {
      bool shuffles = false;
      for (int i = 0; i < kWarp; ++i)
        shuffles |= run_thread(first + nth(i, kWarp)) == Code::kShuffle;
      if (!shuffles) return;
      const auto& fields = meeting(first, kWarp, "shuffle").fields;
      for (int thread = first; thread < first + kWarp; ++thread) {
        std::vector<uint64_t>& own = registers_[thread];
        own[fields[0]] = registers_[thread ^ (own[fields[2]] % kWarp)][fields[1]];
        ++next_[thread];
      }
    }
  }

  // Returns what it has stopped at.
  Code run_thread(int thread) {
    uint64_t* const r = registers_[thread].data();
    for (int next = next_[thread];;) {
      const Instruction& x = kernel_.program_[next++];
      const auto& f = x.fields;
      switch (x.code) {
        case Code::kOperation:
          r[f[0]] = x.operation({r[f[1]], r[f[2]], r[f[3]], f[4], f[5]}) & ~0ull >> (64 - f[5]);
          break;
        case Code::kLoad:
        case Code::kInvariantLoad:
        case Code::kStore:
        case Code::kAtomicAdd:
          access(thread, x, r);
          break;
        case Code::kJumpUnless:
          if (!r[f[0]]) next = f[1];
          break;
        case Code::kThreadId:
          r[f[0]] = thread;
          break;
        case Code::kBlockId:
          r[f[0]] = block_;
          break;
        case Code::kShuffle:
        case Code::kBarrier:
        case Code::kEnd:
          next_[thread] = next - 1;
          return x.code;
      }
    }
  }

  // Registers hold their values in their low bytes, as every supported CPU does.
  void access(int thread, const Instruction& x, uint64_t* r) const {
    const auto [first, address, number, bytes, count, alignment] = x.fields;
    const Memory& memory = memories_[number];
    const int64_t offset = r[address];
    const bool writes = x.code == Code::kStore || x.code == Code::kAtomicAdd;
    const char* problem = nullptr;
    if (offset < 0 || offset > memory.bytes - bytes * count) {
      problem = "out of bounds";
    } else if (offset % alignment) {
      problem = "which is misaligned";
    } else if (memory.writable ? x.code == Code::kInvariantLoad : writes) {
      problem = writes ? "which is only for reading" : "as if nothing wrote there";
    }
    if (problem) {
      const std::string name = number < arguments_    ? "argument " + std::to_string(number)
                               : number == arguments_ ? "shared memory"
                                                      : "a stack array";
      fail(thread, (writes ? "writes " : "reads ") + std::to_string(bytes * count) + " bytes at " +
                       std::to_string(offset) + " of the " + std::to_string(memory.bytes) + " in " +
                       name + ", " + problem);
    }
    char* at = memory.data + thread * memory.pitch + offset;
    for (int i = first; i < first + count; ++i, at += bytes) {
      uint64_t value = 0;
      std::memcpy(&value, at, bytes);
      if (!writes) {
        r[i] = value;
        continue;
      }
      value = x.code == Code::kStore ? r[i] : x.operation({value, r[i], 0, 64, 64});
      std::memcpy(at, &value, bytes);
    }
  }

  const Interpreter& kernel_;
  const bool backwards_;
  std::vector<Memory> memories_;
  const int arguments_;
  std::vector<char> own_;
  std::vector<int> next_;
  std::vector<std::vector<uint64_t>> registers_;
  int64_t block_ = 0;
};

Interpreter::Interpreter(const std::vector<Text>& program, std::vector<uint64_t> registers,
                         int64_t blocks, int threads, int64_t shared_bytes,
                         std::vector<int64_t> stacks)
    : registers_(std::move(registers)),
      blocks_(blocks),
      threads_(threads),
      shared_bytes_(shared_bytes),
      stacks_(std::move(stacks)) {
  static const std::map<std::string, Code> kCodes = {
      {"load", Code::kLoad},          {"invariant_load", Code::kInvariantLoad},
      {"store", Code::kStore},        {"atomic_add", Code::kAtomicAdd},
      {"shuffle", Code::kShuffle},    {"jump_unless", Code::kJumpUnless},
      {"thread_id", Code::kThreadId}, {"block_id", Code::kBlockId},
      {"barrier", Code::kBarrier},    {"end", Code::kEnd}};
  for (const auto& [name, fields] : program) {
    const auto found = kCodes.find(name);
    Instruction& x = program_.emplace_back();
    x.code = found == kCodes.end() ? Code::kOperation : found->second;
    if (x.code == Code::kOperation) x.operation = find_operation(name);
    if (x.code == Code::kAtomicAdd) x.operation = find_operation("arith.addf");
    for (size_t i = 0; i < fields.size(); ++i) x.fields.at(i) = fields[i];
  }
}

void Interpreter::run(std::vector<Memory> arguments, bool backwards) const {
  const DefaultRounding rounding;
  Block(*this, std::move(arguments), backwards).run_all();
}

}  // namespace jk
