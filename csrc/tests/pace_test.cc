// Gives a pace the times of machines whose cores are near each other, or far apart.
#include "../runtime/pace.h"

#include "check.h"

namespace jk {
namespace {

using std::chrono::microseconds;

struct Machine {
  // Returns the share of the loops that ran alone. Every `slip`th shared one is interrupted.
  double run(int alone, int shared, int slip = 0) {
    constexpr int kLoops = 20000, kCall = 50;
    static const char sites[3] = {};
    int apart = 0;
    for (int i = 0; i < kLoops; ++i) {
      if (i % kCall == 0) pace.start_call(), now += microseconds(5000);
      const bool shares = pace.shares(&sites[i % 3], now, true);
      const bool slips = shares && slip && i % slip == 0;
      now += microseconds((1 + i % 3) * (shares ? shared : alone) + 4000 * slips);
      apart += !shares;
    }
    return double(apart) / kLoops;
  }

  Pace pace;
  Pace::Time now{};
};

}  // namespace
}  // namespace jk

int main() {
  jk::Machine machine;
  CHECK(machine.run(4, 2) < 0.01, "near cores share");
  CHECK(machine.run(4, 2, 20) == 0, "an interruption changes nothing");
  CHECK(machine.run(4, 9) > 0.95, "far ones do not");
  CHECK(machine.run(4, 2) < 0.5, "a spell alone ends");
  CHECK(machine.run(4, 2) == 0, "and they share again");
  CHECK(jk::Machine().run(100, 50) == 0, "long loops are never tried alone");
  return jk::test::exit_code();
}
