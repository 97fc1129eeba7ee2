#include "team.h"

#include <algorithm>

#include "platform.h"

namespace jk {
namespace {

// A member joins only for at least this much work.
constexpr double kNanosecondsPerMember = 15000;

}  // namespace

Team::Team(std::unique_ptr<Work> job, int members, std::function<void(bool)> on_done)
    : job_(std::move(job)),
      members_(members),
      on_done_(std::move(on_done)),
      counters_(job_->steps() * (members + 1)) {}

int Team::useful_members(const Work& job) {
  const double most = std::min<double>(job.tasks(0), 1 << 16);
  return std::clamp(job.nanoseconds() / kNanosecondsPerMember, 1.0, most);
}

void Team::work(int member) {
  const int steps = job_->steps();
  for (int step; (step = step_.load(std::memory_order_acquire)) < steps;) {
    const int64_t count = run_tasks(step, member);
    std::atomic<int64_t>& finished = counters_[step * (members_ + 1) + members_].value;
    if (count &&
        finished.fetch_add(count, std::memory_order_acq_rel) + count == job_->tasks(step)) {
      if (step + 1 == steps) on_done_(!failed_);
      step_.store(step + 1, std::memory_order_release);
    } else if ((member > 0 && step + 1 == steps) || !linger_past(step)) {
      return;
    }
  }
}

// Each member starts on a run of its own, and then helps with the others'. It then tends to find
// its data in its own cache, and no two threads fault in the same huge page.
int64_t Team::run_tasks(int step, int member) {
  const int64_t tasks = job_->tasks(step);
  int64_t count = 0;
  for (int i = 0; i < members_; ++i) {
    const int share = (member + i) % members_;
    const int64_t first = tasks * share / members_, end = tasks * (share + 1) / members_;
    std::atomic<int64_t>& claimed = counters_[step * (members_ + 1) + share].value;
    for (int64_t task; (task = first + claimed.fetch_add(1, std::memory_order_relaxed)) < end;) {
      try {
        job_->run(step, task);
      } catch (const std::bad_alloc&) {
        failed_ = true;
      }
      ++count;
    }
  }
  return count;
}

bool Team::linger_past(int step) const {
  const auto deadline = std::chrono::steady_clock::now() + kLinger;
  while (step_.load(std::memory_order_acquire) == step) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    relax();
  }
  return true;
}

}  // namespace jk
