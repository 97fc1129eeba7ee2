// Runs a job's steps on several threads of a pool that may be running the caller too.
//
//   auto team = std::make_shared<Team>(std::move(job), 4, on_done);
//   for (int i = 1; i < 4; ++i) pool.Schedule([team, i] { team->work(i); });
//   team->work(0);
//
// Waiting for a scheduled task could deadlock the pool. So any member can do all the work, whoever
// ends a step carries on with the next, and the others linger only briefly before they leave.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#include "work.h"

namespace jk {

// How long an idle thread spins. It is several tasks' time: there is almost always work by then.
constexpr std::chrono::microseconds kLinger{200};

class Team {
 public:
  // `on_done` is told whether every task found the memory that it needed.
  Team(std::unique_ptr<Work> job, int members, std::function<void(bool)> on_done);

  void work(int member);

  // How many threads the job can keep busy for longer than it takes to wake them.
  static int useful_members(const Work& job);

 private:
  struct alignas(64) Counter {
    std::atomic<int64_t> value{0};
  };

  int64_t run_tasks(int step, int member);
  bool linger_past(int step) const;

  const std::unique_ptr<Work> job_;
  const int members_;
  const std::function<void(bool)> on_done_;
  // For each step: the tasks claimed from each member's share, then the tasks finished.
  std::vector<Counter> counters_;
  std::atomic<int> step_{0};
  std::atomic<bool> failed_{false};
};

}  // namespace jk
