// The shared power rule with the GPU's arithmetic.
#pragma once

#include "../common/power.h"
#include "base/lanes.h"

namespace aa::gpu {

template <class T>
struct PowerMath {
  using Real = Accumulator<T>;

  static AA_DEVICE Real abs(Real x) { return std::fabs(x); }
  static AA_DEVICE Real exp2(Real x) { return std::exp2(x); }
  static AA_DEVICE Real with_sign(Real magnitude, Real x) { return std::copysign(magnitude, x); }

  // The hardware's logarithm is off by 2^-22, which half precision cannot show.
  static AA_DEVICE Real log2(Real x) {
    if constexpr (sizeof(T) == 2) return quick_log2(x);
    else return std::log2(x);
  }
};

template <class T>
using Power = SignedPower<PowerMath<T>, Accumulator<T>, Accumulator<T>>;

}  // namespace aa::gpu
