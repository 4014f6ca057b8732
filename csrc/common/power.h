// The signed power and its derivatives, for one number or a vector of them.
//
// `Math` supplies `abs`, `log2` of a positive number, `exp2`, and `with_sign(magnitude, x)`.
#pragma once

#include "border.h"

namespace aa {

template <class Math, class Real, class V>
struct SignedPower {
  V x;
  V exponent;
  V log;  // log2 |x|, and 0 at x == 0

  AA_INLINE SignedPower(V base, V power) : SignedPower(base, power, log_of(base)) {}
  AA_INLINE SignedPower(V base, V power, V base_log) : x(base), exponent(power), log(base_log) {}

  static AA_INLINE V log_of(V base) { return Math::log2(base == 0 ? V{} + 1 : Math::abs(base)); }

  AA_INLINE V value() const {
    // An infinite x to the power 0 is 1, which 0 * inf would lose; a NaN x must stay NaN.
    const V scaled = exponent * (((exponent == 0) & (log > 0)) ? V{} : log);
    return ((exponent == 1) | (x == 0)) ? x : Math::with_sign(Math::exp2(scaled), x);
  }

  // A second exp2 rather than value / x, which fails where the value overflows or underflows.
  AA_INLINE V by_base() const {
    const V slope = exponent * Math::exp2((exponent - 1) * log);
    return exponent == 1 ? V{} + 1 : (((exponent == 0) | (x == 0)) ? V{} : slope);
  }

  AA_INLINE V by_exponent() const { return value() * (log * Real(0.6931471805599453)); }
};

}  // namespace aa
