// A same-size blur at stride 1, produced row by row in registers.
#pragma once

#include "walk.h"

namespace aa::gpu {

template <class Real, int Taps>
struct SmallBlur {
  Real row_taps[Taps], col_taps[Taps];
  int height, width;
  Mode mode;

  static bool describes(const Filter& filter) {
    for (const Axis& axis : {filter.rows, filter.cols})
      if (axis.width != Taps || axis.pad != Taps / 2 || axis.extent != axis.size) return false;
    return true;
  }

  explicit SmallBlur(const Filter& filter)
      : height(filter.rows.size), width(filter.cols.size), mode(filter.mode) {
    for (int tap = 0; tap < Taps; ++tap)
      row_taps[tap] = Real(filter.row_taps[tap]), col_taps[tap] = Real(filter.col_taps[tap]);
  }
};

// `Taps` consecutive values, filtered.
template <class Real, int V, int Taps>
AA_DEVICE Lanes<Real, V> filtered(const Real (&taps)[Taps], const Lanes<Real, V>* values) {
  Lanes<Real, V> total;
  AA_EACH(v, V) total.at[v] = taps[0] * values[0].at[v];
  AA_EACH(tap, Taps - 1) total.add(taps[tap + 1], values[tap + 1]);
  return total;
}

// Gives `Cols` adjacent columns, downward from (top, left). Past the edge of the map it blurs the
// padded input, which with circular padding equals padding the blurred map.
template <class T, class Real, int V, int Taps, int Cols>
class BlurredRows {
 public:
  using Values = Lanes<Real, V>;

  AA_DEVICE BlurredRows(const SmallBlur<Real, Taps>& blur, const View<T>& view, int top, int left)
      : blur_(blur), view_(view), row_(top - Taps / 2) {
    AA_EACH(j, kReach) cols_[j] = border(left - Taps / 2 + j, blur.width, blur.mode);
    if constexpr (Taps > 1) push<Taps - 1>(0);
  }

  template <int Count>
  AA_DEVICE void next(Values (&results)[Count][Cols]) {
    push<Count>(Taps - 1);
    AA_EACH(j, Cols) {
      AA_EACH(i, Count) results[i][j] = filtered(blur_.row_taps, &lines_[j][i]);
      AA_EACH(i, Taps - 1) lines_[j][i] = lines_[j][i + Count];
    }
  }

 private:
  static constexpr int kReach = Cols + Taps - 1, kMaxCount = 2;

  template <int Count>
  AA_DEVICE void push(int slot) {
    int rows[Count];  // Branches come first, so that all the loads start together.
    AA_EACH(i, Count) rows[i] = border(row_++, blur_.height, blur_.mode);
    AA_EACH(i, Count) {
      Values samples[kReach];
      AA_EACH(j, kReach) {
        const T* sample = view_.at(greater(rows[i], 0), greater(cols_[j], 0));
        samples[j] = load<V, T, Real>(sample, rows[i] != kOutside && cols_[j] != kOutside);
      }
      AA_EACH(j, Cols) lines_[j][slot + i] = filtered(blur_.col_taps, &samples[j]);
    }
  }

  const SmallBlur<Real, Taps>& blur_;
  View<T> view_;
  int row_, cols_[kReach];
  Values lines_[Cols][Taps - 1 + kMaxCount];
};

}  // namespace aa::gpu
