// Runs small kernels through Job and Team, without XLA, on random shapes against plain loops.
//
//   runtime_test [cases]
//
// The data are small whole numbers, so sums are exact in any order and results must be equal.
#include <algorithm>
#include <cstdlib>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "../kernel/kernel.h"
#include "../runtime/job.h"
#include "../runtime/team.h"
#include "check.h"

namespace jk {
namespace {

using Shape = std::vector<int64_t>;
using V = Vec<f32, kVectorBytes / 4>;
using Elements = Row<Int<V>, 4, false>;
using Rows = Row<Int<V>, 6, true>;

// (a, b) -> (a - b, a * b)
JK_INLINE void pair_maths(Elements& row) {
  row.map<2>([&](auto at) JK_BODY {
    const V a = at.load(f32{}, 0), b = at.load(f32{}, 1);
    at.store(f32{}, 2, a - b);
    at.store(f32{}, 3, a * b);
  });
}

// (x, w, scale) -> (y, x * peak, sum(y)), where peak = max(x + scale) and y = (x - peak) * w + odd.
// `odd` is 1 at the odd positions of the row, and y passes through scratch.
JK_INLINE void row_maths(Rows& row) {
  const V scale = row.once().load(f32{}, 2);
  Total<Max, V> peak;
  const auto first = [&](auto at, auto& peak) JK_BODY { peak.add(at, at.load(f32{}, 0) + scale); };
  if (!row.reduce<4>(first, peak)) return;
  Total<Add, V> sum;
  const auto second = [&](auto at, auto& sum) JK_BODY {
    const V odd = convert<f32>(at.index(Int<V>{}) & 1);
    const V y = (at.load(f32{}, 0) - peak.value) * at.load(f32{}, 1) + odd;
    at.keep(0, y);
    sum.add(at, y);
  };
  if (!row.reduce<2, true>(second, sum)) return;
  const auto last = [&](auto at) JK_BODY {
    const V x = at.load(f32{}, 0);
    at.store(f32{}, 3, at.recall(V{}, 0));
    at.store(f32{}, 4, x * peak.value);
  };
  if (!row.map<1>(last)) return;
  row.once().store(f32{}, 5, sum.value);
}

constexpr jk_port kRow{JK_F32, 0}, kPerRow{JK_F32, 1};
const jk_port kPairPorts[] = {kRow, kRow, kRow, kRow};
const jk_port kRowPorts[] = {kRow, kRow, kPerRow, kRow, kRow, kPerRow};
const jk_reduction kReductions[] = {{0, Total<Max, V>::merge_slots},
                                    {1, Total<Add, V>::merge_slots}};

// The stated cost decides how finely the work is cut.
jk_kernel pair_kernel(int cost) {
  const auto run = [](const jk_block* block) { Elements::run<pair_maths>(*block, 0); };
  return {JK_ABI_VERSION, lanes<V>, 1,       0,   cost,    0,       0, 0, 2, 2,
          kPairPorts,     0,        nullptr, run, nullptr, nullptr, 0, 0};
}

jk_kernel row_kernel(int cost) {
  const auto run = [](const jk_block* block) { Rows::run<row_maths>(*block, 2); };
  return {JK_ABI_VERSION, lanes<V>, 1,           1,   cost,    4,       0, 2, 3, 3,
          kRowPorts,      2,        kReductions, run, nullptr, nullptr, 0, 0};
}

std::mt19937 generator(0);
int below(int limit) { return generator() % limit; }

Span span(const Shape& shape) { return {shape.data(), shape.size()}; }

int64_t size_of(const Shape& shape) {
  int64_t size = 1;
  for (int64_t n : shape) size *= n;
  return size;
}

struct Array {
  Shape shape;
  std::vector<f32> values = std::vector<f32>(size_of(shape));

  // The element that a flat position in the domain reads or adds to.
  f32& at(const Shape& domain, int64_t position) {
    int64_t offset = 0, stride = 1;
    for (size_t d = domain.size(); d-- > 0; position /= domain[d], stride *= shape[d]) {
      if (shape[d] != 1) offset += position % domain[d] * stride;
    }
    return values[offset];
  }

  Buffer buffer() { return {values.data(), JK_F32, span(shape)}; }
};

Array random_array(const Shape& shape) {
  Array array{shape};
  for (f32& x : array.values) x = below(5) - 2;
  return array;
}

// Mixes axes that are tiny, about a vector long, and long enough to be split.
Shape random_domain() {
  Shape shape(1 + below(4));
  int room = below(4) ? 20000 : 400000;
  for (int64_t& n : shape) {
    const int limits[] = {3, 20, 70, room, room};
    n = 1 + below(std::min(room, limits[below(5)]));
    room /= n;
  }
  std::shuffle(shape.begin(), shape.end(), generator);
  return shape;
}

Shape with_ones(Shape shape, const Shape& axes) {
  for (int64_t d : axes) shape[d] = 1;
  return shape;
}

Shape random_axes(const Shape& shape) {
  Shape axes;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (!below(3)) axes.push_back(d);
  }
  return axes;
}

Shape thinned(const Shape& shape) { return with_ones(shape, random_axes(shape)); }

void run(const jk_kernel& kernel, const Shape& shape, const Shape& axes,
         const std::vector<Buffer>& buffers) {
  const int members = 1 + below(4);
  int finished = 0;
  Team team(std::make_unique<Job>(kernel, span(shape), span(axes), buffers), members,
            [&](bool ok) { finished += ok; });
  // A busy pool may start a member only after the job has ended.
  const int on_time = below(4) ? members : 1;
  std::vector<std::thread> threads;
  for (int member = 1; member < on_time; ++member) threads.emplace_back(&Team::work, &team, member);
  team.work(0);
  for (std::thread& thread : threads) thread.join();
  CHECK(finished == 1);
  for (int member = on_time; member < members; ++member) team.work(member);
  CHECK(finished == 1);
}

void check_elementwise(int number) {
  const Shape shape = random_domain();
  Array a = random_array(thinned(shape)), b = random_array(thinned(shape));
  Array difference{shape}, product{thinned(shape)};
  for (int64_t i = 0; i < size_of(shape); ++i) {
    difference.values[i] = a.at(shape, i) - b.at(shape, i);
    product.at(shape, i) += a.at(shape, i) * b.at(shape, i);
  }

  Array fresh = random_array(shape), second = random_array(product.shape);
  Array& first = a.shape == shape && below(2) ? a : fresh;
  run(pair_kernel(1 << below(10)), shape, {},
      {a.buffer(), b.buffer(), first.buffer(), second.buffer()});
  CHECK(first.values == difference.values, "case %d", number);
  CHECK(second.values == product.values, "case %d", number);
}

void check_rows(int number) {
  const Shape shape = random_domain();
  Shape axes = random_axes(shape);
  if (axes.empty()) axes.push_back(below(shape.size()));
  const Shape batch = with_ones(shape, axes);
  if (batch == shape) return;
  Array x = random_array(below(4) ? shape : thinned(shape)), w = random_array(thinned(shape));
  Array scale = random_array(thinned(batch));
  Array y{shape}, scaled{thinned(shape)}, sum{thinned(batch)}, peak{batch}, seen{batch};
  std::fill(peak.values.begin(), peak.values.end(), -100);
  for (int64_t i = 0; i < size_of(shape); ++i) {
    peak.at(shape, i) = std::max(peak.at(shape, i), x.at(shape, i) + scale.at(shape, i));
  }
  for (int64_t i = 0; i < size_of(shape); ++i) {
    const f32 top = peak.at(shape, i), odd = int(seen.at(shape, i)++) % 2;
    sum.at(shape, i) += y.values[i] = (x.at(shape, i) - top) * w.at(shape, i) + odd;
    scaled.at(shape, i) += x.at(shape, i) * top;
  }

  Array fresh = random_array(shape), second = random_array(scaled.shape);
  Array third = random_array(sum.shape);
  Array& first = x.shape == shape && below(2) ? x : fresh;
  run(row_kernel(1 << below(10)), shape, axes,
      {x.buffer(), w.buffer(), scale.buffer(), first.buffer(), second.buffer(), third.buffer()});
  CHECK(first.values == y.values, "case %d", number);
  CHECK(second.values == scaled.values, "case %d", number);
  CHECK(third.values == sum.values, "case %d", number);
}

void check_refusal(const Shape& shape, const Shape& axes, Buffer last, const char* cause) {
  Array x{{3, 5}};
  const jk_kernel kernel = pair_kernel(1);
  try {
    const Job job(kernel, span(shape), span(axes), {x.buffer(), x.buffer(), x.buffer(), last});
    CHECK(false, "no error about %s", cause);
  } catch (const std::invalid_argument& error) {
    CHECK(std::string(error.what()).find(cause) != std::string::npos, "%s", error.what());
  }
}

void check_refusals() {
  Array fits{{3, 5}}, short_row{{3, 4}}, flat{{15}};
  check_refusal({3, 5}, {}, short_row.buffer(), "does not fit");
  check_refusal({3, 5}, {}, flat.buffer(), "does not fit");
  check_refusal({3, 5}, {}, {fits.values.data(), JK_I32, span(fits.shape)}, "element type");
  check_refusal({3, 5}, {1}, fits.buffer(), "row axes");
  check_refusal({3, 0}, {}, fits.buffer(), "empty");
  check_refusal({int64_t{1} << 32, int64_t{1} << 32}, {}, fits.buffer(), "too large");
}

}  // namespace
}  // namespace jk

int main(int argc, char** argv) {
  const int cases = argc > 1 ? std::atoi(argv[1]) : 300;
  for (int number = 0; number < cases; ++number) {
    jk::check_elementwise(number);
    jk::check_rows(number);
  }
  jk::check_refusals();
  return jk::test::exit_code();
}
