#include "crew.h"

#include <atomic>
#include <chrono>
#include <unordered_map>
#include <vector>

#include "platform.h"
#include "team.h"

namespace jk {
namespace {

// Each member's share of a loop is cut into this many pieces, so that others can help a slow one.
constexpr int64_t kPieces = 4;
// A piece that changes hands drags its arrays to another core, and back in the next loop. So a
// member that is done waits this long, and the time of a piece, before it takes another's.
constexpr std::chrono::nanoseconds kPatience{3000};
constexpr int64_t kClosed = -1;

using Clock = std::chrono::steady_clock;

thread_local Crew* current = nullptr;
// That of each kernel, by the first loop that it shares.
thread_local std::unordered_map<const void*, Pace> paces;

}  // namespace

// Every count runs on from loop to loop. A helper that is late for a loop then finds all its pieces
// claimed, and so never reads the fields of the next one by mistake.
struct Crew::Board {
  struct alignas(64) Share {
    std::atomic<int64_t> claimed{0};
    std::atomic<bool> is_manned{false};
  };

  explicit Board(int members) : shares(members) {}

  // Returns how many of a share's pieces the member has run.
  int64_t work(int member, int64_t share, int64_t number) {
    const int64_t end = number * kPieces, all = shares.size() * kPieces;
    std::atomic<int64_t>& claimed = shares[share].claimed;
    int64_t done = 0;
    for (int64_t seen = claimed.load(std::memory_order_relaxed); seen < end;) {
      if (!claimed.compare_exchange_weak(seen, seen + 1, std::memory_order_relaxed)) continue;
      const int64_t piece = share * kPieces + seen++ % kPieces;
      run(closure, count * piece / all, count * (piece + 1) / all, member);
      ++done;
    }
    return done;
  }

  // Each member has the same share in every loop, and so finds those arrays in its own cache.
  // It moves `time` from now to when the member should go on to the other shares.
  int64_t work_on_own(int member, int64_t number, Clock::time_point& time) {
    const int64_t done = work(member, member, number);
    const Clock::time_point end = Clock::now();
    time = end + (end - time) / kPieces + kPatience;
    return done;
  }

  int64_t work_on_others(int member, int64_t number) {
    int64_t done = 0;
    for (size_t i = 1; i < shares.size(); ++i)
      done += work(member, (member + i) % shares.size(), number);
    return done;
  }

  void help(int member) {
    present.fetch_add(1, std::memory_order_relaxed);
    Clock::time_point since = Clock::now(), others_from = Clock::time_point::max();
    for (int64_t last = 0, number; (number = loop.load(std::memory_order_acquire)) != kClosed;) {
      const Clock::time_point now = Clock::now();
      int64_t done = 0;
      if (number != last) {
        done = work_on_own(member, last = number, others_from = now);
        since = others_from;
      } else if (now > others_from) {
        done = work_on_others(member, number);
        since = Clock::now(), others_from = Clock::time_point::max();
      } else if (now > since + kLinger) {
        break;
      }
      done ? void(finished.fetch_add(done, std::memory_order_release)) : relax();
    }
    present.fetch_sub(1, std::memory_order_relaxed);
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
  std::atomic<int> present{0};                   // The helpers that have started, and not left.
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
  const bool are_all_here = board.present.load(std::memory_order_relaxed) == members - 1;
  const void* const loop = reinterpret_cast<const void*>(run);
  if (!pace_) (pace_ = &paces[loop])->start_call();
  Clock::time_point time = Clock::now();
  if (!pace_->shares(loop, time.time_since_epoch(), are_all_here)) return run(closure, 0, count, 0);
  const int64_t number = board.loop.load(std::memory_order_relaxed) + 1;
  board.run = run, board.closure = closure, board.count = count;
  board.loop.store(number, std::memory_order_release);
  if (board.absent.load(std::memory_order_relaxed) && board.absent.exchange(0)) {
    for (int member = 1; member < members; ++member) {
      if (!board.shares[member].is_manned.exchange(true))
        schedule_([board = board_, member] { board->help(member); });
    }
  }
  const auto is_over = [&] {
    return board.finished.load(std::memory_order_acquire) == board.awaited;
  };
  board.awaited += members * kPieces - board.work_on_own(0, number, time);
  while (are_all_here && !is_over() && Clock::now() < time) relax();
  if (!is_over()) board.awaited -= board.work_on_others(0, number);
  while (!is_over()) relax();
}

}  // namespace jk
