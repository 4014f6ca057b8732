// Runs of consecutive numbers that a thread moves in one access, and dispatch on their type.
#pragma once

#include <cmath>
#include <cstring>
#include <initializer_list>

#include "../arch/hardware.h"

// A loop that is always unrolled, so that the arrays it indexes stay in registers.
#define AA_EACH(index, count) \
  AA_UNROLL                   \
  for (int index = 0; index < (count); ++index)

namespace aa::gpu {

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
constexpr int kFullLanes = 16 / sizeof(T);

template <class Int>
AA_INLINE constexpr Int ceil_div(Int value, std::common_type_t<Int> step) {
  return (value + step - 1) / step;
}

template <class Int>
AA_INLINE constexpr Int round_up(Int value, std::common_type_t<Int> step) {
  return ceil_div(value, step) * step;
}

template <class Int>
AA_INLINE constexpr Int lesser(Int a, std::common_type_t<Int> b) {
  return a < b ? a : b;
}

template <class Int>
AA_INLINE constexpr Int greater(Int a, std::common_type_t<Int> b) {
  return a < b ? b : a;
}

AA_INLINE int clamp_index(int index, int size) { return lesser(greater(index, 0), size - 1); }

// Division of numbers in [0, 2^31) by a multiplication and a shift.
class Divisor {
 public:
  Divisor(int divisor = 1) : value(divisor) {
    while ((int64_t(1) << shift_) < divisor) ++shift_;
    magic_ = uint32_t((((uint64_t(1) << shift_) - divisor) << 32) / divisor + 1);
  }

  // Divides `number` in place and returns the remainder.
  AA_INLINE int split(int& number) const {
    const int whole = number;
    number = int((uint32_t(uint64_t(uint32_t(whole)) * magic_ >> 32) + whole) >> shift_);
    return whole - number * value;
  }

  int value;

 private:
  uint32_t magic_;
  int shift_ = 0;
};

AA_DEVICE float widen(float value) { return value; }
AA_DEVICE double widen(double value) { return value; }
AA_DEVICE double max_or_nan(double a, double b) { return a > b || a != a ? a : b; }

template <class T>
AA_DEVICE T narrow(Accumulator<T> value) {
  if constexpr (sizeof(T) == 2) return {uint16_t(narrow_pair<T>(value, 0))};
  else return value;
}

template <class Real, int V>
struct Lanes {
  Real at[V];

  AA_DEVICE void add(Real weight, const Lanes& values) {
    AA_EACH(v, V) at[v] += weight * values.at[v];
  }

  AA_DEVICE void add(const Lanes& weights, const Lanes& values) {
    AA_EACH(v, V) at[v] += weights.at[v] * values.at[v];
  }

  AA_DEVICE void keep_max(const Lanes& values) {
    AA_EACH(v, V) at[v] = max_or_nan(at[v], values.at[v]);
  }

  AA_DEVICE void keep_if(bool keep) { AA_EACH(v, V) at[v] = keep ? at[v] : 0; }
};

// `from` is aligned to the run, and is read even if zeros take its place: a load that depends on
// no branch can start early.
template <int V, class T, class Real = Accumulator<T>>
AA_DEVICE Lanes<Real, V> load(const T* from, bool keep = true) {
  Lanes<Real, V> lanes;
  if constexpr (V == 1) {
    lanes.at[0] = widen(*from);
    lanes.keep_if(keep);
  } else {
    auto words = read<V * sizeof(T) / 4>(from);
    AA_EACH(w, int(V * sizeof(T) / 4)) words.at[w] = keep ? words.at[w] : 0;
    if constexpr (sizeof(T) == 2) {
      AA_EACH(v, V) lanes.at[v] = widen(T{uint16_t(words.at[v / 2] >> v % 2 * 16)});
    } else {
      T values[V];
      memcpy(values, &words, sizeof(words));
      AA_EACH(v, V) lanes.at[v] = values[v];
    }
  }
  return lanes;
}

template <int V, class T>
AA_DEVICE void store(T* to, const Lanes<Accumulator<T>, V>& lanes) {
  if constexpr (V == 1) {
    *to = narrow<T>(lanes.at[0]);
  } else {
    Words<V * sizeof(T) / 4> words;
    if constexpr (sizeof(T) == 2) {
      AA_EACH(w, V / 2) words.at[w] = narrow_pair<T>(lanes.at[2 * w], lanes.at[2 * w + 1]);
    } else {
      memcpy(&words, lanes.at, sizeof(words));
    }
    write(to, words);
  }
}

inline bool are_aligned(int bytes, std::initializer_list<const void*> pointers) {
  for (const void* pointer : pointers)
    if (reinterpret_cast<uintptr_t>(pointer) % bytes) return false;
  return true;
}

// Whether tensors with the channels and layout of `maps` can be read `V` channels at a time.
template <class T, int V>
bool has_runs(const FeatureMaps& maps, std::initializer_list<const void*> pointers) {
  return maps.channels_last && maps.channels % V == 0 && are_aligned(V * sizeof(T), pointers);
}

// Each of these calls `body` with a value whose type carries the choice.
template <int Value>
using Constant = std::integral_constant<int, Value>;

template <int V, class Body>
auto with_lanes(bool runs, Body body) {
  return runs ? body(Constant<V>{}) : body(Constant<1>{});
}

template <class Body>
auto with_half_type(DType dtype, Body body) {
  return dtype == DType::float16 ? body(Half{}) : body(BFloat16{});
}

template <class Body>
auto with_narrow_type(DType dtype, Body body) {
  return dtype == DType::float32 ? body(float{}) : with_half_type(dtype, body);
}

template <class Body>
auto with_type(DType dtype, Body body) {
  return dtype == DType::float64 ? body(double{}) : with_narrow_type(dtype, body);
}

}  // namespace aa::gpu
