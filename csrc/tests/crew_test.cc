// Shares loops among helpers that come at once, late or never. Each step must run exactly once,
// and see all that the last loop wrote.
#include "../runtime/crew.h"

#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include "check.h"

namespace jk {
namespace {

enum class Pool { kPrompt, kLate, kBusy };

struct Shift {
  const std::vector<int>& from;
  std::vector<int>& to;
  std::vector<int>& visits;
  std::vector<std::atomic<int>>& users;  // Of each member's scratch.
};

// Each entry comes from the far side, and so from another member's share.
void shift(const void* closure, jk_int first, jk_int end, int member) {
  const auto& [from, to, visits, users] = *static_cast<const Shift*>(closure);
  const bool is_alone = ++users.at(member) == 1;
  for (jk_int i = first; i < end; ++i) to[i] = from[from.size() - 1 - i] + 1, visits[i] += is_alone;
  --users[member];
}

void check_loops(int members, int count, Pool pool) {
  constexpr int kLoops = 200;
  std::vector<std::thread> threads;
  std::vector<std::function<void()>> waiting;
  std::vector<int> from(count), to(count), visits(count);
  {
    const Crew crew(members, [&](std::function<void()> helper) {
      if (pool == Pool::kBusy) return waiting.push_back(std::move(helper));
      threads.emplace_back([=] {
        std::this_thread::sleep_for(std::chrono::microseconds(pool == Pool::kLate ? 300 : 0));
        helper();
      });
    });
    std::vector<std::atomic<int>> users(Crew::members());
    for (int loop = 0; loop < kLoops; ++loop) {
      const Shift closure{from, to, visits, users};
      Crew::share(shift, &closure, count);
      from.swap(to);
      // Long enough for the helpers to leave, and be asked again.
      if (loop % 50 == 49) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }
  // Those that start after the crew has gone must find nothing to do.
  for (const auto& helper : waiting) helper();
  for (std::thread& thread : threads) thread.join();
  for (int i = 0; i < count; ++i) {
    CHECK(from[i] == kLoops && visits[i] == kLoops, "%d members, step %d of %d", members, i, count);
  }
}

}  // namespace
}  // namespace jk

int main() {
  for (const jk::Pool pool : {jk::Pool::kPrompt, jk::Pool::kLate, jk::Pool::kBusy}) {
    for (const int members : {1, 2, 5}) {
      for (const int count : {0, 1, 7, 1000}) jk::check_loops(members, count, pool);
    }
  }
  return jk::test::exit_code();
}
