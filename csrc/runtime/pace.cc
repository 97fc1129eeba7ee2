#include "pace.h"

#include <algorithm>

namespace jk {
namespace {

// After a change, the arrays take so many loops to reach the caches where they will stay.
constexpr int kSettling = 8;
constexpr int kTrialLoops = 32;
// Loops that take longer on average always gain, and are never timed alone.
constexpr std::chrono::microseconds kShortLoop{40};
// A spell alone takes this many times as long as the trial that was lost. Each further loss doubles
// that, up to so many times.
constexpr int kSpell = 8, kDoublings = 4;
// Each time that a loop runs alone has this share in its mean.
constexpr int kMemory = 8;

}  // namespace

bool Pace::shares(const void* loop, Time now, bool has_helpers) {
  if (last_ && rest_of_spell_ > Time{}) {
    note_alone(now - started_);
  } else if (!has_helpers) {
    since_change_ = 0;
  } else if (last_ && ++since_change_ > kSettling) {
    note_shared(now - started_);
  }
  last_ = loop, started_ = now;
  return rest_of_spell_ <= Time{};
}

void Pace::note_alone(Time took) {
  if (++since_change_ > kSettling) {
    Time& mean = alone_.try_emplace(last_, took).first->second;
    mean += (took - mean) / kMemory;
  }
  if ((rest_of_spell_ -= took) <= Time{}) since_change_ = 0;
}

void Pace::note_shared(Time took) {
  since_change_ = kSettling;
  trial_.time += took;
  if (const auto found = alone_.find(last_); found != alone_.end()) {
    ++trial_.known, trial_.lost += took > found->second;
    trial_.gain += found->second - took;
  }
  if (++trial_.loops < kTrialLoops) return;
  if (2 * trial_.known < trial_.loops) {
    if (trial_.time < kTrialLoops * kShortLoop) rest_of_spell_ = 2 * trial_.time;
  } else if (trial_.gain < Time{} && 2 * trial_.lost > trial_.known) {
    // Most of the loops must lose, so that one that was interrupted does not decide.
    rest_of_spell_ = trial_.time * (kSpell << losses_);
    losses_ = std::min(losses_ + 1, kDoublings);
  } else {
    losses_ = 0;
  }
  if (rest_of_spell_ > Time{}) since_change_ = 0;
  trial_ = {};
}

}  // namespace jk
