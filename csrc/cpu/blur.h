// The strided separable filter and its transpose, as tasks that other kernels can schedule.
#pragma once

#include "resample.h"
#include "tiling.h"

namespace aa::cpu {

template <class T>
class BlurTasks {
 public:
  BlurTasks(const BlurParams& params, bool transpose)
      : from_(arrange(transpose ? params.y : params.x, params)),
        to_(arrange(transpose ? params.x : params.y, params)),
        phases_(params.phase, params.filter),
        tiling_(Tiling(to_, kLanes<T>).share_among_threads()) {
    const auto oriented = [&](Table table) { return transpose ? table.transposed() : table; };
    for (int phase = 0; phase < phases_.row_count(); ++phase)
      rows_.push_back(oriented(row_table(params.filter, phase)));
    for (int phase = 0; phase < phases_.col_count(); ++phase)
      cols_.push_back(oriented(col_table(params.filter, phase)));
  }

  void run_all() const {
    tiling_.run(from_.area() > to_.area() ? from_ : to_, [&](int64_t begin, int64_t end) {
      Resampler<Sum<T>> resample;
      run(begin, end, resample);
    });
  }

  // Only with phases, since samples without them may be merged.
  void run_sample(int64_t sample, Resampler<Sum<T>>& resample) const {
    run(sample * tiling_.per_sample(), (sample + 1) * tiling_.per_sample(), resample);
  }

 private:
  static Maps arrange(const Maps& maps, const BlurParams& params) {
    return params.phase ? maps : merge_planar_samples(maps);
  }

  void run(int64_t begin, int64_t end, Resampler<Sum<T>>& resample) const {
    for (int64_t task = begin; task < end; ++task) {
      const Tile tile = tiling_[task];
      resample(tile.of<T>(from_), tile.of<T>(to_).from_row(tile.begin),
               rows_[phases_.row(tile.sample)], tile.begin, tile.end,
               cols_[phases_.col(tile.sample)]);
    }
  }

  Maps from_;
  Maps to_;
  Phases phases_;
  Tiling tiling_;
  std::vector<Table> rows_;  // by phase
  std::vector<Table> cols_;
};

}  // namespace aa::cpu
