// What a call is to the threads: steps that run in order, whose tasks may run in parallel.
//
//   for (int step = 0; step < job.steps(); ++step)
//     for (int64_t task = 0; task < job.tasks(step); ++task) job.run(step, task);
#pragma once

#include <algorithm>
#include <cstdint>

namespace jk {

constexpr double kNanosecondsPerByte = 0.012;
constexpr double kNanosecondsPerInstruction = 0.2;

// A task is long enough to hide its set-up, and there are enough for threads to finish together.
inline double task_nanoseconds(double whole) { return std::clamp(whole / 16, 6000.0, 24000.0); }

class Work {
 public:
  Work() = default;
  Work(const Work&) = delete;
  virtual ~Work() = default;

  virtual int steps() const = 0;
  virtual int64_t tasks(int step) const = 0;
  virtual double nanoseconds() const = 0;    // A rough guess, for one thread.
  virtual int sharers() const { return 0; }  // The threads that one task can keep busy.
  virtual void run(int step, int64_t task) const = 0;
};

}  // namespace jk
