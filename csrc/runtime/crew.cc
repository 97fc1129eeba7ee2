#include "crew.h"

#include <atomic>
#include <chrono>
#include <vector>

#include "platform.h"
#include "team.h"

namespace jk {
namespace {

// Each member's share of a loop is cut into this many pieces, so that others can help a slow one.
constexpr int64_t kPieces = 4;
// A helper reads the clock once in so many spins.
constexpr int kSpins = 64;
constexpr int64_t kClosed = -1;

thread_local Crew* current = nullptr;

}  // namespace

// Every count runs on from loop to loop. A helper that is late for a loop then finds all its pieces
// claimed, and so never reads the fields of the next one by mistake.
struct Crew::Board {
  struct alignas(64) Share {
    std::atomic<int64_t> claimed{0};
    std::atomic<bool> is_manned{false};
  };

  explicit Board(int members) : shares(members) {}

  // Returns how many pieces it has run. Each member starts on its own share, as in the last loop,
  // and so finds that part of the arrays in its own cache.
  int64_t work(int member, int64_t number) {
    const int64_t members = shares.size(), end = number * kPieces;
    int64_t done = 0;
    for (int i = 0; i < members; ++i) {
      const int64_t share = (member + i) % members;
      std::atomic<int64_t>& claimed = shares[share].claimed;
      for (int64_t seen = claimed.load(std::memory_order_relaxed); seen < end;) {
        if (!claimed.compare_exchange_weak(seen, seen + 1, std::memory_order_relaxed)) continue;
        const int64_t piece = share * kPieces + seen++ % kPieces, all = members * kPieces;
        run(closure, count * piece / all, count * (piece + 1) / all, member);
        ++done;
      }
    }
    return done;
  }

  void help(int member) {
    auto deadline = std::chrono::steady_clock::now() + kLinger;
    for (int64_t last = 0, spins = 1;; ++spins) {
      const int64_t number = loop.load(std::memory_order_acquire);
      if (number == kClosed) break;
      if (number != last) {
        if (const int64_t done = work(member, last = number))
          finished.fetch_add(done, std::memory_order_release);
        spins = 0;
      } else if (spins % kSpins) {
        relax();
      } else if (spins == kSpins) {
        deadline = std::chrono::steady_clock::now() + kLinger;
      } else if (std::chrono::steady_clock::now() > deadline) {
        break;
      }
    }
    shares[member].is_manned.store(false, std::memory_order_relaxed);
    absent.fetch_add(1, std::memory_order_release);
  }

  std::vector<Share> shares;
  alignas(64) std::atomic<int64_t> loop{0};
  jk_steps run = nullptr;
  const void* closure = nullptr;
  int64_t count = 0;
  alignas(64) std::atomic<int64_t> finished{0};  // By the helpers.
  alignas(64) std::atomic<int> absent{1};        // Whether some share may have no helper.
  int64_t awaited = 0;
};

Crew::Crew(int members, Schedule schedule)
    : schedule_(std::move(schedule)), board_(std::make_shared<Board>(members)) {
  current = this;
}

Crew::~Crew() {
  current = nullptr;
  board_->loop.store(kClosed, std::memory_order_relaxed);
}

void Crew::share(jk_steps run, const void* closure, jk_int count) {
  current ? current->lead(run, closure, count) : run(closure, 0, count, 0);
}

int Crew::members() { return current ? current->board_->shares.size() : 1; }

void Crew::lead(jk_steps run, const void* closure, jk_int count) {
  Board& board = *board_;
  const int64_t members = board.shares.size();
  const int64_t number = board.loop.load(std::memory_order_relaxed) + 1;
  board.run = run, board.closure = closure, board.count = count;
  board.loop.store(number, std::memory_order_release);
  if (board.absent.load(std::memory_order_relaxed) && board.absent.exchange(0)) {
    for (int member = 1; member < members; ++member) {
      if (!board.shares[member].is_manned.exchange(true))
        schedule_([board = board_, member] { board->help(member); });
    }
  }
  board.awaited += members * kPieces - board.work(0, number);
  while (board.finished.load(std::memory_order_acquire) != board.awaited) relax();
}

}  // namespace jk
