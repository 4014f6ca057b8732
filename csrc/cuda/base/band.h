// A short filter or its transpose as a band matrix, with the border rule folded into the weights
// of its first and last rows. One walk then serves every padding mode in both directions.
#pragma once

#include "general.h"
#include "walk.h"

namespace aa::gpu {

// Step `g` gives `Outputs` results from the `Reach` samples that start at `Stride * g + first`.
template <int Outputs, int Stride, int Reach>
class Band {
 public:
  static constexpr int kOutputs = Outputs, kStride = Stride, kReach = Reach;
  using Weights = float[Outputs][Reach];

  // These return false where the filter is not such a band.
  bool set_filter(const Axis& axis, Mode mode, const double* taps, bool phased) {
    if (axis.stride != Stride || !is_short(axis, taps, phased)) return false;
    const auto first = [&](int phase) { return phase - axis.pad; };
    const auto terms = [&](int phase, int step, int, Row& row) {
      const int position = axis.position(step, phase, mode);
      for (int tap = 0; tap < axis.width; ++tap)
        if (const int source = axis.source(position, tap, mode); source != kOutside)
          row(source, tap);
    };
    return fill(axis.out, axis.size, mode, taps, phased, first, terms);
  }

  // The results of step `g` are the gradients of inputs `axis.stride * g + offset` onward.
  bool set_transpose(const Axis& axis, Mode mode, const double* taps, bool phased, int steps,
                     int offset = 0) {
    if (axis.stride != lesser(Outputs, 2) || !is_short(axis, taps, phased)) return false;
    const auto first = [&](int phase) {
      return int(std::ceil(double(offset + axis.pad - phase - (axis.width - 1)) / axis.stride));
    };
    const auto terms = [&](int phase, int step, int result, Row& row) {
      const int input = axis.stride * step + offset + result;
      if (input >= 0 && input < axis.size) for_each_reader(axis, mode, phase, input, row);
    };
    return fill(steps, axis.out, mode, taps, phased, first, terms);
  }

  AA_INLINE int steps() const { return steps_; }
  AA_DEVICE int start(int phase, int step) const { return Stride * step + first_[phase]; }

  // A sample that does not exist has weight 0, so any valid index can stand for it.
  AA_DEVICE int index(int sample) const {
    return wraps_ ? border(sample, size_, Mode::circular) : clamp_index(sample, size_);
  }

  AA_DEVICE const Weights& weights(int phase, int step) const {
    return weights_[phase][step < kEdge ? step : greater(kEdge, step - skipped())];
  }

 private:
  static constexpr int kEdge = 4, kKinds = 2 * kEdge + 1;

  AA_INLINE int skipped() const { return greater(steps_ - kKinds, 0); }

  // Whether the border touches only the first and last `kEdge` steps, and a weight of 0 can mean
  // that a sample is not read, as it must for NaN and infinity to stay in their windows.
  static bool is_short(const Axis& axis, const double* taps, bool phased) {
    const int after = axis.extent + axis.width - 1 - axis.pad - axis.size;
    if (axis.width > 5 || axis.pad > 2 || after > 2 || after < -1) return false;
    if ((phased && axis.period != 2) || axis.out * axis.stride + 1 < axis.extent) return false;
    return std::all_of(taps, taps + axis.width, [](double tap) { return float(tap) != 0; });
  }

  // Collects the terms of one result.
  struct Row {
    const double* taps;
    int start, wrap;
    double sums[Reach] = {};
    bool fits = true;

    AA_INLINE void operator()(int sample, int tap) {
      const int slot = wrap ? modulo(sample - start, wrap) : sample - start;
      if (slot >= 0 && slot < Reach) sums[slot] += taps[tap];
      else fits = false;
    }
  };

  template <class First, class Terms>
  bool fill(int steps, int size, Mode mode, const double* taps, bool phased, First first,
            Terms terms) {
    steps_ = steps, size_ = size, wraps_ = mode == Mode::circular;
    for (int phase = 0; phase <= int(phased); ++phase) {
      // A reflection at the end can read one sample before the regular window.
      if (!fill_phase(phase, first(phase), taps, terms) &&
          !fill_phase(phase, first(phase) - 1, taps, terms))
        return false;
    }
    return true;
  }

  template <class Terms>
  bool fill_phase(int phase, int first, const double* taps, Terms terms) {
    first_[phase] = first;
    for (int kind = 0; kind < lesser(steps_, kKinds); ++kind) {
      const int step = kind <= kEdge ? kind : kind + skipped();
      for (int result = 0; result < Outputs; ++result) {
        Row row{taps, Stride * step + first, wraps_ ? size_ : 0};
        terms(phase, step, result, row);
        if (!row.fits) return false;
        std::copy(row.sums, row.sums + Reach, weights_[phase][kind][result]);
      }
    }
    return true;
  }

  Weights weights_[2][kKinds] = {};
  int first_[2] = {};
  int steps_ = 0, size_ = 0;
  bool wraps_ = false;
};

template <class Rows, class Cols = Rows>
struct Bands {
  Rows rows;
  Cols cols;

  bool set_filter(const Filter& filter, bool phased) {
    return rows.set_filter(filter.rows, filter.mode, filter.row_taps, phased) &&
           cols.set_filter(filter.cols, filter.mode, filter.col_taps, phased);
  }

  bool set_transpose(const Filter& filter, bool phased) {
    const auto set = [&](auto& band, const Axis& axis, const double* taps) {
      return band.set_transpose(axis, filter.mode, taps, phased, ceil_div(axis.size, axis.stride));
    };
    return set(rows, filter.rows, filter.row_taps) && set(cols, filter.cols, filter.col_taps);
  }
};

// A source of rows for `BandWindow`: the samples as they are.
template <class T, int V, class Rows, class Cols>
class PlainRows {
 public:
  AA_DEVICE PlainRows(const View<T>& view, const Bands<Rows, Cols>& bands, Phase phase, int column)
      : view_(view), rows_(bands.rows) {
    const int left = bands.cols.start(phase.col, column);
    AA_EACH(m, Cols::kReach) cols_[m] = bands.cols.index(left + m);
  }

  template <int Count>
  AA_DEVICE void fetch(int top, Lanes<float, V> (&samples)[Count][Cols::kReach]) {
    int rows[Count];  // Branches come first, so that all the loads start together.
    AA_EACH(i, Count) rows[i] = rows_.index(top + i);
    AA_EACH(i, Count) AA_EACH(m, Cols::kReach) samples[i][m] = load<V>(view_.at(rows[i], cols_[m]));
  }

 private:
  View<T> view_;
  const Rows& rows_;
  int cols_[Cols::kReach];
};

// Slides down a column of steps. It filters each row of its source once, in order.
template <int V, class Rows, class Cols, class Source>
class BandWindow {
 public:
  using Values = Lanes<float, V>;

  AA_DEVICE BandWindow(const Bands<Rows, Cols>& bands, const Source& source, Phase phase, int step,
                       int column)
      : rows_(bands.rows), source_(source), phase_(phase.row) {
    const auto& weights = bands.cols.weights(phase.col, column);
    AA_EACH(q, Cols::kOutputs) AA_EACH(m, Cols::kReach) col_weights_[q][m] = weights[q][m];
    if constexpr (kKept > 0) push<kKept>(rows_.start(phase_, step));
  }

  AA_DEVICE void next(int step, Values (&results)[Rows::kOutputs][Cols::kOutputs]) {
    AA_EACH(m, kKept) AA_EACH(q, Cols::kOutputs) lines_[m][q] = lines_[m + kNew][q];
    push<kNew>(rows_.start(phase_, step) + kKept);
    const auto& weights = rows_.weights(phase_, step);
    AA_EACH(p, Rows::kOutputs) {
      AA_EACH(q, Cols::kOutputs) results[p][q] = {};
      AA_EACH(m, Rows::kReach) {
        const float weight = weights[p][m];
        AA_EACH(q, Cols::kOutputs) add_if_read(results[p][q], weight, lines_[m][q]);
      }
    }
  }

 private:
  static constexpr int kNew = lesser(Rows::kStride, Rows::kReach), kKept = Rows::kReach - kNew;

  // A select and not a branch, which would hold back the loads behind it.
  static AA_DEVICE void add_if_read(Values& total, float weight, const Values& values) {
    AA_EACH(v, V) {
      const float added = total.at[v] + weight * values.at[v];
      total.at[v] = weight != 0 ? added : total.at[v];
    }
  }

  template <int Count>
  AA_DEVICE void push(int top) {
    Values samples[Count][Cols::kReach];
    source_.fetch(top, samples);
    AA_EACH(i, Count) AA_EACH(q, Cols::kOutputs) {
      Values& line = lines_[Rows::kReach - Count + i][q] = {};
      AA_EACH(m, Cols::kReach) add_if_read(line, col_weights_[q][m], samples[i][m]);
    }
  }

  const Rows& rows_;
  Source source_;
  int phase_;
  typename Cols::Weights col_weights_;
  Values lines_[Rows::kReach][Cols::kOutputs];
};

// Writes the results of one item to `y`, which has the size of `maps`.
template <int V, class T, class B, class Source>
AA_DEVICE void write_band(const Bands<B>& bands, const Source& source, Phase phase,
                          const Item& item, const View<T>& y, const FeatureMaps& maps) {
  constexpr int kOutputs = B::kOutputs;
  BandWindow<V, B, B, Source> window(bands, source, phase, item.first_step, item.column);
  AA_NO_UNROLL for (int step = item.first_step; step < item.end_step; ++step) {
    Lanes<float, V> results[kOutputs][kOutputs];
    window.next(step, results);
    AA_EACH(p, kOutputs) AA_EACH(q, kOutputs) {
      const int row = step * kOutputs + p, col = item.column * kOutputs + q;
      if ((p == 0 || row < maps.height) && (q == 0 || col < maps.width))
        store(y.at(row, col), results[p][q]);
    }
  }
}

}  // namespace aa::gpu
