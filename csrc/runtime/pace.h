// Finds out, while a kernel runs, whether sharing its loops makes it faster.
//
// A cache line takes from 40 to 200 ns to pass between two cores, depending on where they are. With
// short loops that decides whether a second thread gains or loses, and no price can know it. So the
// loops are timed alone once, and from then on are run alone for a spell whenever sharing is
// slower. Who runs a loop's steps changes no bit of the result.
#pragma once

#include <chrono>
#include <unordered_map>

namespace jk {

class Pace {
 public:
  using Time = std::chrono::nanoseconds;

  // What is learnt holds for the kernel's later calls too.
  void start_call() { last_ = nullptr; }
  // Whether to share the loop that starts now. `has_helpers` is false while any is still waking.
  bool shares(const void* loop, Time now, bool has_helpers);

 private:
  // Some shared loops in a row, compared with their times alone, where those are known.
  struct Trial {
    int loops = 0, known = 0, lost = 0;
    Time time{}, gain{};
  };

  void note_alone(Time took);
  void note_shared(Time took);

  // A loop's time runs to the start of the next, since the code between them waits for lines too.
  std::unordered_map<const void*, Time> alone_;
  const void* last_ = nullptr;
  Time started_{}, rest_of_spell_{};
  int since_change_ = 0, losses_ = 0;
  Trial trial_;
};

}  // namespace jk
