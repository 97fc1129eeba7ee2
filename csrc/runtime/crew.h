// Lets the loops of one running kernel borrow the pool's threads, without leaving the call.
//
//   const Crew crew(4, [&](std::function<void()> helper) { pool.Schedule(std::move(helper)); });
//   kernel.run_items(&items);   // Its loops call Crew::share.
//
// The caller can do all of a loop by itself, and waits only for pieces that a helper has begun. So
// a busy pool costs speed, and never deadlocks. A helper spins between loops, but not for long.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "../abi.h"
#include "pace.h"

namespace jk {

class Crew {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  // It serves the thread that makes it, for as long as it lives.
  Crew(int members, Schedule schedule);
  Crew(const Crew&) = delete;
  ~Crew();

  // As `jk_items::share`. A thread with no crew takes every step itself.
  static void share(jk_steps run, const void* closure, jk_int count);
  // How many threads may take the steps that this thread shares.
  static int members();

 private:
  struct Board;

  void lead(jk_steps run, const void* closure, jk_int count);

  const Schedule schedule_;
  const std::shared_ptr<Board> board_;
  Pace* pace_ = nullptr;
};

}  // namespace jk
