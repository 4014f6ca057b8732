// Parts of the general kernels, which take any window and size. A thread computes one output from
// scratch, with 64-bit offsets.
#pragma once

#include <algorithm>

#include "lanes.h"

namespace aa::gpu {

constexpr int kGeneralThreads = 256;

// A grid whose threads share `count` items by `for_each_index`.
inline Grid flat_grid(int64_t count) {
  return {lesser(ceil_div(count, kGeneralThreads), 1 << 20), kGeneralThreads};
}

template <class Visit>
AA_DEVICE void for_each_index(int64_t count, Visit visit) {
  const int64_t step = int64_t(block_count()) * thread_count();
  int64_t index = int64_t(block_index()) * thread_count() + thread_index();
  AA_NO_UNROLL for (; index < count; index += step) visit(index);
}

AA_INLINE int64_t size_of(const FeatureMaps& maps) { return maps.batch * maps.sample_size(); }

// The element at an offset in memory.
struct Place {
  int64_t sample, channel;
  int row, col;

  AA_DEVICE Place(const FeatureMaps& maps, int64_t offset) {
    const int64_t inner = maps.channels_last ? maps.channels : 1;
    const int64_t pixel = offset / inner, line = pixel / maps.width, plane = line / maps.height;
    col = int(pixel - line * maps.width);
    row = int(line - plane * maps.height);
    sample = maps.channels_last ? plane : plane / maps.channels;
    channel = maps.channels_last ? offset - pixel * inner : plane - sample * maps.channels;
  }
};

// One channel of one sample.
template <class T>
struct Plane {
  const T* data;
  int64_t row_stride, col_stride;

  AA_DEVICE Plane(const FeatureMaps& maps, int64_t sample, int64_t channel) {
    col_stride = maps.channels_last ? maps.channels : 1;
    row_stride = col_stride * maps.width;
    data = static_cast<const T*>(maps.data) + sample * maps.sample_size() +
           channel * (maps.channels_last ? 1 : maps.area());
  }

  AA_DEVICE const T* at(int row, int col) const {
    return data + row * row_stride + col * col_stride;
  }
};

struct Phase {
  int row, col;
};

AA_DEVICE Phase phase_of(const int64_t* phases, int64_t sample, const Window& window) {
  if (!phases) return {0, 0};
  return {window.rows.wrap(phases[2 * sample]), window.cols.wrap(phases[2 * sample + 1])};
}

// Visits every index in [low, high) that `border` folds onto `target`.
template <class Visit>
AA_INLINE void for_each_alias(int target, int size, Mode mode, int low, int high, Visit visit) {
  int64_t first = target, last = target, step = 1, mirror = 0;
  if (mode == Mode::replicate || (mode == Mode::reflect && size == 1)) {
    if (target == 0) first = low;
    if (target == size - 1) last = high - 1;
  } else if (mode != Mode::zeros && (low < 0 || high > size)) {
    step = mode == Mode::circular ? size : 2 * (size - 1);
    if (mode == Mode::reflect && target != 0 && target != size - 1) mirror = step - 2 * target;
    while (first + mirror - step >= low) first -= step;
    last = high - 1;
  }
  // A reflection alternates between two gaps.
  int64_t gap = mirror ? mirror : step;
  for (int64_t index = first; index <= last && index < high;) {
    if (index >= low) visit(int(index));
    index += gap;
    if (mirror) gap = step - gap;
  }
}

// Visits every (output, tap) whose `Axis::source` is `source`, in a fixed order.
template <class Visit>
AA_INLINE void for_each_reader(const Axis& axis, Mode mode, int phase, int source, Visit&& visit) {
  const int last = (axis.out - 1) * axis.stride + phase;
  const int end = axis.extent + axis.width - 1 - axis.pad;
  for_each_alias(source, axis.size, mode, -axis.pad, end, [&](int unfolded) {
    const int top = unfolded + axis.pad;  // the position whose first tap reads it
    const int stop = lesser(top + 1, axis.extent);
    for (int position = greater(top - axis.width + 1, 0); position < stop; ++position)
      for_each_alias(position, axis.extent, mode, phase, last + 1, [&](int shifted) {
        const int output = (shifted - phase) / axis.stride;
        if (output * axis.stride + phase == shifted) visit(output, top - position);
      });
  });
}

// Kernel parameters are the only way to the device that a CUDA graph records by value.
template <class Real>
struct TapUpload {
  static constexpr int kMaxThreads = 256;
  Real values[kMaxThreads];
  Real* to;
  int count;

  AA_DEVICE void operator()() const {
    if (thread_index() < count) to[thread_index()] = values[thread_index()];
  }
};

// A `Filter` for the device. `read(row, col)` gives the samples that it filters.
template <class Real>
class GeneralFilter : public Window {
 public:
  GeneralFilter(Context& context, const Filter& filter) : Window(filter) {
    const int count = rows.width + cols.width;
    const auto tap = [&](int i) {
      return Real(i < rows.width ? filter.row_taps[i] : filter.col_taps[i - rows.width]);
    };
    for (int i = 0; i < std::min(count, kFew); ++i) few_[i] = tap(i);
    if (count <= kFew) return;
    many_ = context.scratch<Real>(count);
    constexpr int kBatch = TapUpload<Real>::kMaxThreads;
    for (int first = 0; first < count; first += kBatch) {
      TapUpload<Real> upload{{}, many_ + first, std::min(kBatch, count - first)};
      for (int i = 0; i < upload.count; ++i) upload.values[i] = tap(first + i);
      launch(context, {1, kBatch}, upload);
    }
  }

  template <int V, class Read>
  AA_DEVICE Lanes<Real, V> apply(int row, int col, Phase phase, Read read) const {
    const int top = rows.position(row, phase.row, mode), left = cols.position(col, phase.col, mode);
    Lanes<Real, V> total{};
    AA_NO_UNROLL for (int i = 0; i < rows.width; ++i) {
      const int source_row = rows.source(top, i, mode);
      if (source_row == kOutside) continue;
      Lanes<Real, V> line{};
      AA_NO_UNROLL for (int j = 0; j < cols.width; ++j) {
        const int source_col = cols.source(left, j, mode);
        if (source_col != kOutside) line.add(tap(rows.width + j), read(source_row, source_col));
      }
      total.add(tap(i), line);
    }
    return total;
  }

  template <int V, class T>
  AA_DEVICE Lanes<Real, V> transpose(int row, int col, Phase phase, const Plane<T>& grad) const {
    Lanes<Real, V> total{};
    for_each_reader(rows, mode, phase.row, row, [&](int output_row, int i) {
      Lanes<Real, V> line{};
      for_each_reader(cols, mode, phase.col, col, [&](int output_col, int j) {
        line.add(tap(rows.width + j), load<V>(grad.at(output_row, output_col)));
      });
      total.add(tap(i), line);
    });
    return total;
  }

 private:
  static constexpr int kFew = 32;

  AA_DEVICE Real tap(int index) const { return many_ ? many_[index] : few_[index]; }

  Real few_[kFew] = {};
  Real* many_ = nullptr;
};

}  // namespace aa::gpu
