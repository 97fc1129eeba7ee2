// Runs a kernel of items through ItemJob and Team, without XLA, against plain loops.
//
// Every array is exactly as long as it must be, so that ASan sees a lane that strays. The data are
// small whole numbers, so sums are exact in any order.
#include "../kernel/items.h"

#include <stdexcept>
#include <thread>
#include <vector>

#include "../runtime/item_job.h"
#include "../runtime/team.h"
#include "check.h"

namespace jk {
namespace {

using Shape = std::vector<int64_t>;
using V = Vec<f32, kVectorBytes / 4>;
constexpr int kTable = 7;

// (x[3], table[kTable]) -> (y[3], counts[kTable]). y is x reversed, plus table[x[0]], and passes
// through scratch. counts[x[0]] gains x[1], summed over the items.
template <class At>
JK_INLINE void one_vector(At at, V* spare) {
  const auto x = at.load_run(f32{}, Port<0, 3, true>{}, i64(0), Indices<3>{});
  const auto place = convert<i32>(x.rows[0]);
  put<true>(spare, place, at.load(f32{}, Port<1, 0, true>{}, place));
  const V entry = get<false>(spare, place);
  at.store_run(f32{}, Port<2, 3, true>{}, i64(0), x.rows[2] + entry, x.rows[1] + entry);
  at.store(f32{}, Port<2, 3>{}, i64(2), at.load(f32{}, Port<0, 3>{}, i64(0)) + entry);
  at.add(Port<3, 0>{}, place, x.rows[1]);
}

void run_items(const jk_items* given) {
  const Items<Int<V>, 4> items(*given);
  items.for_each<2, true>([&](auto a, auto b) JK_BODY {
    one_vector(a, buffer<V>(items.scratch(), 0));
    one_vector(b, buffer<V>(items.scratch(), 0));
  });
}

constexpr jk_port kFloat{JK_F32, 0};
const jk_port kPorts[] = {kFloat, kFloat, kFloat, kFloat};
const jk_item_port kItemPorts[] = {{3, 3, 0}, {0, kTable, 0}, {3, 3, 0}, {0, kTable, 1}};

jk_kernel kernel_of_cost(int cost) {
  jk_kernel kernel{};
  kernel.lanes = lanes<V>, kernel.together = 2, kernel.cost = cost;
  kernel.scratch_bytes = kTable * sizeof(V);
  kernel.input_count = kernel.output_count = 2;
  kernel.ports = kPorts, kernel.item_ports = kItemPorts, kernel.run_items = run_items;
  return kernel;
}

Span span(const Shape& shape) { return {shape.data(), shape.size()}; }

struct Array {
  Shape shape;
  std::vector<f32> values = std::vector<f32>(shape[0]);

  Buffer buffer() { return {values.data(), JK_F32, span(shape)}; }
};

// Each of the runs has a table and counts of its own.
void check_items(int64_t runs, int64_t run, int cost) {
  Array x{{runs * run * 3}}, table{{runs * kTable}}, y = x, counts = table;
  for (size_t i = 0; i < x.values.size(); ++i) x.values[i] = i * i / 3 % kTable;
  for (size_t i = 0; i < table.values.size(); ++i) table.values[i] = 10 * i;
  Array want_y = y, want_counts = counts;
  for (int64_t i = 0; i < runs * run; ++i) {
    const f32* const item = &x.values[3 * i];
    const int64_t place = i / run * kTable + int(item[0]);
    for (int k = 0; k < 3; ++k) want_y.values[3 * i + k] = item[2 - k] + table.values[place];
    want_counts.values[place] += item[1];
  }

  const jk_kernel kernel = kernel_of_cost(cost);
  const Shape shape{runs, run}, strides{3 * run, 3, kTable, 0, 3 * run, 3, kTable, 0};
  const std::vector buffers{x.buffer(), table.buffer(), y.buffer(), counts.buffer()};
  Team team(std::make_unique<ItemJob>(kernel, span(shape), span(strides), buffers), 2,
            [](bool had_memory) { CHECK(had_memory); });
  std::thread helper([&] { team.work(1); });
  team.work(0);
  helper.join();
  CHECK(y.values == want_y.values && counts.values == want_counts.values, "%d runs of %d, cost %d",
        int(runs), int(run), cost);
}

void check_refusal(const Shape& shape, const Shape& strides) {
  const jk_kernel kernel = kernel_of_cost(1);
  Array x{{15}}, table{{kTable}};
  try {
    const ItemJob job(kernel, span(shape), span(strides),
                      {x.buffer(), table.buffer(), x.buffer(), table.buffer()});
    CHECK(false, "%d items were taken", int(shape[0]));
  } catch (const std::invalid_argument&) {
  }
}

}  // namespace
}  // namespace jk

int main() {
  for (const int cost : {1, 100000}) {
    for (const int runs : {1, 3}) {
      for (int run = 1; run < 5000; run += 1 + run / 8) jk::check_items(runs, run, cost);
    }
  }
  jk::check_refusal({6}, {3, 0, 3, 0});
  jk::check_refusal({0}, {3, 0, 3, 0});
  jk::check_refusal({5}, {2, 0, 3, 0});
  jk::check_refusal({5}, {3, 0, 3});
  return jk::test::exit_code();
}
