// exp, exp2, expm1 and logistic.
#pragma once

#include "arithmetic.h"

namespace jk {
namespace detail {

// Where one permute reads a table of 2^(i / 16), the reduction takes steps of 1/16 and the
// polynomial is half as long. Elsewhere a lookup costs more than the terms that it saves.
template <class V>
constexpr int kExpSteps = kAvx512 && sizeof(V) == 64 ? 16 : 1;

// Past this, exp(x) / 2 has overflowed and exp(-x) has flushed to zero.
template <class V>
constexpr Lane<V> kExpLimit = is_f32<V> ? 90 : 712;

// mantissa * 2^floor(n), with n from round_exponent.
template <class V>
struct Exponential {
  V mantissa;
  Rounded<V> n;
};

// 2^(n - floor(n)), given the steps of n.
template <class V>
JK_INLINE V exp2_of_fraction([[maybe_unused]] Bits<V> steps) {
  // Clang checks an asm statement's registers even in a branch that is discarded.
#if defined(__x86_64__)
  [[maybe_unused]] const Lane<V>* table = Constants<V>::kExpTable;
  if constexpr (kExpSteps<V> > 1 && is_f32<V>) {
    V result;
    asm("vpermps %2, %1, %0" : "=v"(result) : "v"(steps), "v"(load<V>(table)));
    return result;
  } else if constexpr (kExpSteps<V> > 1) {
    asm("vpermi2pd %2, %1, %0" : "+v"(steps) : "v"(load<V>(table)), "v"(load<V>(table + 8)));
    return bit_cast<V>(steps);
  }
#endif
  return splat<V>(1);
}

// x - n ln 2. The first step is exact.
template <class V>
JK_INLINE V subtract_ln2s(V x, V n) {
  using C = Constants<V>;
  return fma(n, splat<V>(-C::kLn2Short[1]), fma(n, splat<V>(-C::kLn2Short[0]), x));
}

// exp(x) for |x| <= kExpLimit, before its scaling.
template <class V>
JK_INLINE Exponential<V> exp_unscaled(V x) {
  using C = Constants<V>;
  const Rounded<V> n = round_exponent<kExpSteps<V>>(x, C::kLog2E);
  const V r = subtract_ln2s(x, n.value), t = exp2_of_fraction<V>(n.steps);
  const V p = kExpSteps<V> == 1 ? polynomial(r, C::kExp) : polynomial(r, C::kExpFine);
  return {fma(t * r, fma(r, p, splat<V>(1)), t), n};
}

}  // namespace detail

// exp(x) = 2^n exp(r), with n the step nearest to x / ln 2 and r = x - n ln 2. The scaling
// underflows by itself, so the large negative inputs of a masked softmax cost nothing extra.
// Bound: exp 1.5 ULP.
template <class V>
JK_INLINE V exp(V x) {
  using namespace detail;
  if constexpr (!has_scale_instruction<V>) {
    // Within these limits one power of two does for the scaling, and gives the same bits.
    constexpr Lane<V> kLimit = is_f32<V> ? 88 : 709;
    if (__builtin_expect(all_less(x, splat<V>(kLimit)), true)) {
      const Exponential<V> e = exp_unscaled(greater_of(splat<V>(-kLimit), x));
      return e.mantissa * power_of_two(e.n);
    }
  }
  const Exponential<V> e = exp_unscaled(clamp(x, -kExpLimit<V>, kExpLimit<V>));
  return scale(e.mantissa, e.n.value);
}

// As exp, with the exact r = x - n. Integers give exact results.
// Bound: exp2 1.5 ULP.
template <class V>
JK_INLINE V exp2(V x) {
  using namespace detail;
  using C = Constants<V>;
  constexpr Lane<V> kLimit = Format<V>::kBias + 2;
  x = clamp(x, -kLimit, kLimit);
  const Rounded<V> n = round_product<kExpSteps<V>>(x, 1);
  const V r = x - n.value, t = exp2_of_fraction<V>(n.steps);
  const V p = kExpSteps<V> == 1 ? polynomial(r, C::kExp2) : polynomial(r, C::kExp2Fine);
  return scale(fma(t * r, p, t), n.value);
}

// expm1(x) = 2^n (expm1(r) + (1 - 2^-n)), where the inner difference is exact whenever it matters.
// Bound: expm1 2.5 ULP.
template <class V>
JK_INLINE V expm1(V x) {
  using namespace detail;
  constexpr Lane<V> kNegligible = 64;  // Beside 1, both exp(-64) and 2^-64 are lost.
  const V clamped = clamp(x, -kNegligible, kExpLimit<V>);
  const V n = round_product(clamped, Constants<V>::kLog2E).value, r = subtract_ln2s(clamped, n);
  const V small = fma(r * r, polynomial(r, Constants<V>::kExpm1), r);
  const V offset = 1 - power_of_two(greater_of(-n, splat<V>(-kNegligible)));
  return copysign(scale(small + offset, n), x);
}

// 1 / (1 + exp(-x)), which never cancels. By the time that 2^n overflows, the result is subnormal.
// Bound: logistic 3.5 ULP.
template <class V>
JK_INLINE V logistic(V x) {
  using namespace detail;
  constexpr Lane<V> kZero = is_f32<V> ? -89 : -710, kSaturated = 64;
  const Exponential<V> e = exp_unscaled(-clamp(x, kZero, kSaturated));
  return 1 / fma(e.mantissa, power_of_two(e.n), splat<V>(1));
}

}  // namespace jk
