// Finds the values that Winograd's transforms must not see. They mix all the inputs of a tile, so
// every output of the tile gets a rounding error in proportion to the largest, or its NaN, whether
// it reads that input or not.
//
// A cell is 2x2 pixels, and its size is the largest magnitude in its channels. Beside a cell of
// size 1e8, an output that reads only cells of size 2 would be off by about 1e8 * 2^-24 = 6. Such
// cells are "drowned". In a trained ResNet, the cells of a map are within 30x of each other.
#pragma once

#include <limits>
#include <vector>

#include "../base/view.h"

namespace aa::cpu {

// Holds one thread's scratch.
template <class T>
class OutlierScan {
  using R = Accumulator<T>;
  using Bits = Mask<T>;  // Magnitudes sort as their bits do, with NaN on top.
  static constexpr int L = kLanes<T>;
  static constexpr R kMostSpread = 512;
  static constexpr R kMostSize = std::numeric_limits<R>::max() / 65536;  // or a transform overflows

 public:
  // The share of drowned cells in `rows` of `view`, which has at least a vector of channels.
  double drowned_share(const View<T>& view, const std::vector<int>& rows) {
    const int height = int(rows.size());
    if (height == 0) return 0;
    // On a tiny map, one outlier could lie in every cell.
    const int side = std::min(height, view.width) >= 4 ? 2 : 1;
    const int64_t down = ceil_div(height, side), across = ceil_div(view.width, side);
    const int64_t pitch = view.planar ? round_up(view.width, L) : across * L;
    R* const sizes = sizes_.reserve(down * pitch);
    Bits peaks{};
    for (int line = 0; line < down; ++line) {
      const int row = std::min(line * side, height - side);
      const T *top = view.row(rows[row]), *bottom = view.row(rows[row + side - 1]);
      R* const to = sizes + line * pitch;
      peaks = larger(peaks, view.planar ? measure_columns(view, top, bottom, to)
                                        : measure_cells(view, top, bottom, side, to));
    }
    R peak = 0;
    for (int lane = 0; lane < L; ++lane) {
      const R size = bit_cast<Vec<T>>(peaks)[lane];
      if (!(size <= kMostSize)) return 1;
      peak = std::max(peak, size);
    }
    const R least = peak / kMostSpread;
    int64_t drowned = 0;
    for (const R* line = sizes; line < sizes + down * pitch; line += pitch) {
      for (int cell = 0; cell < across; ++cell) {
        const int col = std::min(cell * side, view.width - side);
        drowned += view.planar ? std::max(line[col], line[col + side - 1]) < least
                               : !any(load(line + cell * L) >= least);
      }
    }
    return double(drowned) / (down * across);
  }

 private:
  static AA_INLINE Bits magnitude(Vec<T> values) {
    return bit_cast<Bits>(values) & ~bit_cast<Bits>(splat(R(-0.0)));
  }

  static AA_INLINE Bits larger(Bits a, Bits b) { return a > b ? a : b; }

  // Writes a vector for each cell of two interleaved rows, whose largest lane is the cell's size.
  static Bits measure_cells(const View<T> view, const T* top, const T* bottom, int side, R* to) {
    const int64_t next = (side - 1) * view.pixel_stride;
    Bits peaks{};
    for (int col = 0; col < view.width; col += side, to += L) {
      const int64_t left = std::min(col, view.width - side) * view.pixel_stride;
      Bits sizes{};
      const auto pair = [=](const T* at) AA_LAMBDA {
        return larger(magnitude(load(at)), magnitude(load(at + next)));
      };
      for (int64_t channel = 0; channel < view.channels; channel += L) {
        const int64_t at = left + std::min(channel, view.channels - L);
        sizes = larger(sizes, larger(pair(top + at), pair(bottom + at)));
      }
      peaks = larger(peaks, sizes);
      store(to, bit_cast<Vec<T>>(sizes));
    }
    return peaks;
  }

  // Writes the size of each column of two planar rows.
  static Bits measure_columns(const View<T> view, const T* top, const T* bottom, R* to) {
    Bits peaks{};
    for (int col = 0; col < view.width; col += L) {
      const auto read = [=](const T* at)
                            AA_LAMBDA { return magnitude(load_up_to(at, view.limit - at)); };
      Bits sizes{};
      for (int64_t plane = 0, at = col; plane < view.channels; ++plane, at += view.channel_stride)
        sizes = larger(sizes, larger(read(top + at), read(bottom + at)));
      sizes &= lane_numbers<T>() < view.width - col;
      peaks = larger(peaks, sizes);
      store(to + col, bit_cast<Vec<T>>(sizes));
    }
    return peaks;
  }

  Buffer<R> sizes_;
};

}  // namespace aa::cpu
