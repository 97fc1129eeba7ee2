#include "operations.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <stdexcept>

#include "../kernel/convert.h"

namespace jk {
namespace {

using In = const Operands&;

i64 with_sign(In in, uint64_t x) { return i64(x << (64 - in.bits)) >> (64 - in.bits); }

double real(In in, uint64_t x) { return in.bits == 32 ? bit_cast<f32>(u32(x)) : bit_cast<f64>(x); }

// A float32 sum, product, quotient or root is right even though it was rounded to a double first.
template <class T>
uint64_t rounded(In in, T x) {
  return in.result_bits == 32 ? bit_cast<u32>(f32(x)) : bit_cast<u64>(f64(x));
}

uint64_t sign_of(In in) { return uint64_t{1} << (in.bits - 1); }

// LLVM leaves these undefined, and the graph guards against them.
void require(bool condition, const char* fault) {
  if (!condition) throw std::runtime_error(std::string("a thread ") + fault);
}

uint64_t divisor(In in, bool is_signed) {
  require(in.b != 0, "divides an integer by zero");
  require(!is_signed || in.a != sign_of(in) || with_sign(in, in.b) != -1, "overflows a quotient");
  return in.b;
}

int shift(In in) {
  require(in.b < uint64_t(in.bits), "shifts by more bits than there are");
  return in.b;
}

uint64_t truncated(In in, bool is_signed) {
  const double x = std::trunc(real(in, in.a)), limit = std::ldexp(1, in.result_bits - is_signed);
  require(x < limit && x >= (is_signed ? -limit : 0), "casts a float that is out of range");
  return is_signed ? uint64_t(i64(x)) : uint64_t(x);
}

// NaN wins, and -0 is less than +0.
uint64_t extreme(In in, bool greater) {
  const double x = real(in, in.a), y = real(in, in.b);
  if (x == y) return greater ? in.a & in.b : in.a | in.b;
  return x != x || (greater ? x > y : x < y) ? in.a : in.b;
}

uint64_t fused(In in) {
  const double x = real(in, in.a), y = real(in, in.b), z = real(in, in.c);
  return in.bits == 32 ? rounded(in, std::fma(f32(x), f32(y), f32(z)))
                       : rounded(in, std::fma(x, y, z));
}

template <class Half>
uint64_t narrowed(In in) {
  return to_half<Half>(splat<Vec<f32, 4>>(bit_cast<f32>(u32(in.a))))[0];
}

template <class Half>
uint64_t widened(In in) {
  return bit_cast<u32>(f32(from_half<Half>(splat<Vec<u16, 4>>(u16(in.a)))[0]));
}

#define JK_BITS(expression) [](In in) -> uint64_t { return expression; }
// Of the floats `x` and `y`.
#define JK_TEST(expression)                                               \
  [](In in) -> uint64_t {                                                 \
    [[maybe_unused]] const double x = real(in, in.a), y = real(in, in.b); \
    return expression;                                                    \
  }
#define JK_REAL(expression) JK_TEST(rounded(in, expression))
// The C library's double stands in for libdevice, whose last bits may differ.
#define JK_LIBDEVICE(name, ...) {"__nv_" #name, JK_REAL(std::name(__VA_ARGS__))}

const std::map<std::string, Operation>& operations() {
  static const std::map<std::string, Operation> kOperations = {
      {"move", JK_BITS(in.a)},
      {"arith.select", JK_BITS(in.a ? in.b : in.c)},
      {"arith.addi", JK_BITS(in.a + in.b)},
      {"arith.subi", JK_BITS(in.a - in.b)},
      {"arith.muli", JK_BITS(in.a * in.b)},
      {"arith.divui", JK_BITS(in.a / divisor(in, false))},
      {"arith.divsi", JK_BITS(with_sign(in, in.a) / with_sign(in, divisor(in, true)))},
      {"arith.andi", JK_BITS(in.a & in.b)},
      {"arith.ori", JK_BITS(in.a | in.b)},
      {"arith.xori", JK_BITS(in.a ^ in.b)},
      {"arith.shli", JK_BITS(in.a << shift(in))},
      {"arith.shrui", JK_BITS(in.a >> shift(in))},
      {"arith.shrsi", JK_BITS(with_sign(in, in.a) >> shift(in))},
      {"arith.maxui", JK_BITS(std::max(in.a, in.b))},
      {"arith.minui", JK_BITS(std::min(in.a, in.b))},
      {"arith.maxsi", JK_BITS(std::max(with_sign(in, in.a), with_sign(in, in.b)))},
      {"arith.minsi", JK_BITS(std::min(with_sign(in, in.a), with_sign(in, in.b)))},
      {"arith.cmpi eq", JK_BITS(in.a == in.b)},
      {"arith.cmpi ne", JK_BITS(in.a != in.b)},
      {"arith.cmpi ult", JK_BITS(in.a < in.b)},
      {"arith.cmpi ule", JK_BITS(in.a <= in.b)},
      {"arith.cmpi slt", JK_BITS(with_sign(in, in.a) < with_sign(in, in.b))},
      {"arith.cmpi sle", JK_BITS(with_sign(in, in.a) <= with_sign(in, in.b))},

      {"arith.trunci", JK_BITS(in.a)},
      {"arith.extsi", JK_BITS(with_sign(in, in.a))},
      {"arith.uitofp", JK_BITS(rounded(in, in.a))},
      {"arith.sitofp", JK_BITS(rounded(in, with_sign(in, in.a)))},
      {"arith.fptoui", JK_BITS(truncated(in, false))},
      {"arith.fptosi", JK_BITS(truncated(in, true))},
      {"arith.extf", JK_REAL(x)},
      {"arith.truncf", JK_REAL(x)},
      {"arith.extf f16", widened<f16>},
      {"arith.extf bf16", widened<bf16>},
      {"arith.truncf f16", narrowed<f16>},
      {"arith.truncf bf16", narrowed<bf16>},

      {"arith.addf", JK_REAL(x + y)},
      {"arith.subf", JK_REAL(x - y)},
      {"arith.mulf", JK_REAL(x * y)},
      {"arith.negf", JK_BITS(in.a ^ sign_of(in))},
      {"arith.cmpf oeq", JK_TEST(x == y)},
      {"arith.cmpf une", JK_TEST(x != y)},
      {"arith.cmpf olt", JK_TEST(x < y)},
      {"arith.cmpf ole", JK_TEST(x <= y)},
      {"llvm.nvvm.div.rn", JK_REAL(x / y)},
      {"llvm.nvvm.sqrt.rn", JK_REAL(std::sqrt(x))},
      {"llvm.maximum", JK_BITS(extreme(in, true))},
      {"llvm.minimum", JK_BITS(extreme(in, false))},
      {"llvm.fma", fused},
      {"llvm.fabs", JK_BITS(in.a & ~sign_of(in))},
      {"llvm.floor", JK_REAL(std::floor(x))},
      {"llvm.ceil", JK_REAL(std::ceil(x))},
      {"llvm.roundeven", JK_REAL(std::nearbyint(x))},

      JK_LIBDEVICE(exp, x),
      JK_LIBDEVICE(exp2, x),
      JK_LIBDEVICE(expm1, x),
      JK_LIBDEVICE(log, x),
      JK_LIBDEVICE(log2, x),
      JK_LIBDEVICE(log1p, x),
      JK_LIBDEVICE(sin, x),
      JK_LIBDEVICE(cos, x),
      JK_LIBDEVICE(tan, x),
      JK_LIBDEVICE(asin, x),
      JK_LIBDEVICE(acos, x),
      JK_LIBDEVICE(atan, x),
      JK_LIBDEVICE(atan2, x, y),
      JK_LIBDEVICE(sinh, x),
      JK_LIBDEVICE(cosh, x),
      JK_LIBDEVICE(tanh, x),
      JK_LIBDEVICE(asinh, x),
      JK_LIBDEVICE(acosh, x),
      JK_LIBDEVICE(atanh, x),
      JK_LIBDEVICE(pow, x, y),
      JK_LIBDEVICE(fmod, x, y),
      // glibc's for a double is off by up to 4 ULP.
      JK_LIBDEVICE(cbrt, static_cast<long double>(x)),
  };
  return kOperations;
}

}  // namespace

Operation find_operation(const std::string& name) {
  const auto found = operations().find(name);
  if (found == operations().end()) throw std::runtime_error("the interpreter has no " + name);
  return found->second;
}

}  // namespace jk
