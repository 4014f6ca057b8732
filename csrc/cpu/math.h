// Vector log2 and exp2, accurate to about an ulp, and the power rule built on them.
#pragma once

#include <limits>

#include "../common/power.h"
#include "simd.h"

namespace aa::cpu {

template <class R>
struct VectorMath {
  using V = Vec<R>;
  using Bits = Mask<R>;
  using Limits = std::numeric_limits<R>;
  using Int = std::conditional_t<sizeof(R) == 4, int32_t, int64_t>;
  using Unsigned = typename VectorOf<std::make_unsigned_t<Int>, kLanes<R>>::type;
  static constexpr int kMantissa = Limits::digits - 1;
  static constexpr Int kSign = std::numeric_limits<Int>::min();
  static constexpr double kLn2 = 0.693147180559945309417;
  // Adding this leaves a number's nearest integer in the low bits.
  static constexpr R kRounder = R(3) * (Int(1) << (kMantissa - 1));

  static AA_INLINE V abs(V x) { return bit_cast<V>(bit_cast<Bits>(x) & ~kSign); }

  static AA_INLINE V with_sign(V magnitude, V x) {
    return bit_cast<V>(bit_cast<Bits>(magnitude) | (bit_cast<Bits>(x) & kSign));
  }

  static AA_INLINE V log2(V x) {
    const Bits subnormal = x < Limits::min();
    const Bits bits = bit_cast<Bits>(subnormal ? x * R(0x1p64) : x);
    // x = m * 2^e with m within a factor of sqrt(2) of 1.
    const Bits e = (bits - bit_cast<Bits>(splat(R(0.70710678118654752)))) >> kMantissa;
    const V m = bit_cast<V>(bit_cast<Unsigned>(bits) - (bit_cast<Unsigned>(e) << kMantissa));
    const V whole = bit_cast<V>(e - (subnormal & 64) + bit_cast<Bits>(splat(kRounder))) - kRounder;
    // ln m = 2 atanh s
    const V s = (m - 1) / (m + 1), square = s * s;
    constexpr int kTerms = sizeof(R) == 4 ? 5 : 11;
    V series = splat(R(2 / kLn2 / (2 * kTerms - 1)));
    AA_UNROLL for (int n = kTerms - 2; n >= 0; --n)
      series = series * square + R(2 / kLn2 / (2 * n + 1));
    return x < Limits::infinity() ? series * s + whole : x;
  }

  static AA_INLINE V exp2(V x) {
    constexpr R kLimit = 2 * (Limits::max_exponent - 4);  // past overflow and underflow
    x = splat(kLimit) < x ? splat(kLimit) : x;
    x = splat(-kLimit) > x ? splat(-kLimit) : x;
    const V shifted = x + kRounder, fraction = x - (shifted - kRounder);
    constexpr int kDegree = sizeof(R) == 4 ? 7 : 13;
    V series = splat(R(taylor(kDegree)));
    AA_UNROLL for (int n = kDegree - 1; n >= 0; --n) series = series * fraction + R(taylor(n));
    // Scaling in two halves reaches subnormals and infinity with one rounding.
    const Unsigned whole = bit_cast<Unsigned>(shifted), half = whole >> 1;
    const V scaled = bit_cast<V>(bit_cast<Unsigned>(series) + (half << kMantissa));
    const V rest = bit_cast<V>((whole - half + (Limits::max_exponent - 1)) << kMantissa);
    return x == x ? scaled * rest : x;
  }

 private:
  static constexpr double taylor(int n) {
    double coefficient = 1;
    for (int factor = 1; factor <= n; ++factor) coefficient *= kLn2 / factor;
    return coefficient;
  }
};

template <class R>
using VectorPower = SignedPower<VectorMath<R>, R, Vec<R>>;

}  // namespace aa::cpu
