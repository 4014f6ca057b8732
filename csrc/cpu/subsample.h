// Keeps or restores every second sample of planar maps. With nothing to sum, shuffles within a
// row beat the transposes of the general path.
#pragma once

#include "prefetch.h"
#include "table.h"
#include "view.h"

namespace aa::cpu {

inline bool only_subsamples(const Filter& filter) {
  return filter.rows.width == 1 && filter.cols.width == 1 && filter.row_taps[0] == 1 &&
         filter.col_taps[0] == 1 && filter.rows.pad == 0 && filter.cols.pad == 0;
}

// Whether the functions below apply: each output row and column has one source of its own.
inline bool halves_columns(const Filter& filter) {
  const Axis &rows = filter.rows, &cols = filter.cols;
  return only_subsamples(filter) && cols.stride == 2 && cols.period == 2 &&
         cols.size == 2 * cols.out && cols.extent == cols.size && rows.period == rows.stride &&
         rows.size == rows.stride * rows.out && rows.extent == rows.size;
}

// Rows [begin, end) of the result go to the first rows of `to`. Each is written in whole vectors,
// whose excess the next row overwrites.
template <class T>
void halve_columns(const View<T> from, const View<T> to, const Table& rows, int begin, int end,
                   int phase) {
  constexpr int L = kLanes<T>;
  for (int64_t plane = 0; plane < from.channels; ++plane) {
    T* target = to.data + plane * to.channel_stride;
    const T* const stop = whole_planes(to, end - begin) ? to.data + to.channels * to.channel_stride
                                                        : target + int64_t(end - begin) * to.width;
    for (int row = begin; row < end; ++row, target += to.width) {
      const T* source = from.row(rows[row][0].index) + plane * from.channel_stride + phase;
      for (int col = 0; col < to.width; col += L, source += 2 * L) {
        const int64_t readable = from.limit - source;
        const Vec<T> high = readable > L ? load_up_to(source + L, readable - L) : Vec<T>{};
        store_up_to(target + col, stop - (target + col),
                    even_lanes(load_up_to(source, readable), high));
      }
    }
  }
}

// The transpose, with `rows` transposed too.
template <class T>
void double_columns(const View<T> from, const View<T> to, const Table& rows, int begin, int end,
                    int phase) {
  constexpr int L = kLanes<T>;
  for (int64_t plane = 0; plane < from.channels; ++plane) {
    T* target = to.data + plane * to.channel_stride;
    const T* const stop = whole_planes(to, end - begin) ? to.data + to.channels * to.channel_stride
                                                        : target + int64_t(end - begin) * to.width;
    for (int row = begin; row < end; ++row, target += to.width) {
      const Span<Term> terms = rows[row];
      const T* source =
          terms.size() ? from.row(terms[0].index) + plane * from.channel_stride : nullptr;
      for (int col = 0; col < to.width; col += 2 * L) {
        const Vec<T> values =
            source ? load_up_to(source + col / 2, from.limit - (source + col / 2)) : Vec<T>{};
        const Vec<T> even = phase ? Vec<T>{} : values, odd = phase ? values : Vec<T>{};
        store_up_to(target + col, stop - (target + col), interleave<0>(even, odd));
        if (col + L < to.width)
          store_up_to(target + col + L, stop - (target + col + L), interleave<1>(even, odd));
      }
    }
  }
}

}  // namespace aa::cpu
