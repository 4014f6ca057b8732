// Subsampling and its transpose at any stride, in either layout. They only copy values.
#pragma once

#include "../base/table.h"
#include "../base/view.h"

namespace aa::cpu {

// Whether `move_pixels` applies. A transpose must add up the outputs that fold onto one sample.
inline bool moves_pixels(const BlurParams& params, bool transpose) {
  const Filter& filter = params.filter;
  const auto only_strides = [&](const Axis& axis) {
    const bool folds = params.phase && axis.size % axis.stride && filter.mode == Mode::reflect;
    return axis.period == axis.stride && axis.out == ceil_div(axis.size, axis.stride) &&
           !(transpose && folds);
  };
  return only_subsamples(filter) && only_strides(filter.rows) && only_strides(filter.cols);
}

// One loop of a copy, in bytes.
struct Sweep {
  int64_t count, from, from_step, to, to_step;
};

// What reaches places [begin, end) of the result along an axis: the evenly spaced outputs, and a
// last one that the border has folded back. The pitches are those of the source and the result.
struct AxisMoves {
  Sweep sweeps[2];
  int64_t count = 0;  // of places reached

  AxisMoves(const Axis& axis, Mode mode, int phase, bool transpose, int begin, int end,
            int64_t from_pitch, int64_t to_pitch) {
    const auto sweep = [&](int64_t output, int64_t outputs, int64_t sample) {
      const int64_t place = transpose ? sample : output, step = transpose ? axis.stride : 1;
      const int64_t skip = ceil_div(std::max<int64_t>(begin - place, 0), step);
      const int64_t stop = std::min(outputs, ceil_div(std::max<int64_t>(end - place, 0), step));
      const int64_t from_step = transpose ? 1 : axis.stride,
                    kept = std::max<int64_t>(stop - skip, 0);
      count += kept;
      return Sweep{kept, ((transpose ? output : sample) + skip * from_step) * from_pitch,
                   from_step * from_pitch, (place + skip * step - begin) * to_pitch,
                   step * to_pitch};
    };
    const bool folds = (axis.out - 1) * axis.stride + phase >= axis.size;
    const int last = folds ? axis.position(axis.out - 1, phase, mode) : kOutside;
    sweeps[0] = sweep(0, axis.out - folds, phase);
    sweeps[1] = sweep(axis.out - 1, last != kOutside, last);
  }
};

// Copies pixels of `bytes`, with the longest of the three loops innermost if `inner` is short.
inline void copy_pixels(const char* from, char* to, int64_t bytes, Sweep outer, Sweep middle,
                        Sweep inner) {
  if (outer.count * middle.count * inner.count == 0) return;
  from += middle.from + inner.from, to += middle.to + inner.to;
  if (inner.from_step == bytes && inner.to_step == bytes) bytes *= inner.count, inner.count = 1;
  if (inner.count < 8 && middle.count > inner.count) std::swap(middle, inner);
  if (inner.count < 8 && outer.count > inner.count) std::swap(outer, inner);
  const auto copy_each = [&](auto&& copy) AA_LAMBDA {
    for (int64_t a = 0; a < outer.count; ++a) {
      for (int64_t b = 0; b < middle.count; ++b) {
        const char* source = from + a * outer.from_step + b * middle.from_step;
        char* target = to + a * outer.to_step + b * middle.to_step;
        _Pragma("GCC unroll 4") for (int64_t c = 0; c < inner.count; ++c)
            copy(source + c * inner.from_step, target + c * inner.to_step);
      }
    }
  };
  // Copies of a fixed size compile to single moves. Two that overlap cover up to twice that size.
  const auto copy_in = [&](auto size) AA_LAMBDA {
    if (bytes == size)
      return copy_each([=](const char* source, char* target)
                           AA_LAMBDA { std::memcpy(target, source, size); });
    copy_each([=](const char* source, char* target) AA_LAMBDA {
      std::memcpy(target, source, size);
      std::memcpy(target + bytes - size, source + bytes - size, size);
    });
  };
  if (bytes < 4) copy_in(Constant<2>{});
  else if (bytes < 8) copy_in(Constant<4>{});
  else if (bytes < 16) copy_in(Constant<8>{});
  else if (bytes < 32) copy_in(Constant<16>{});
  else if (bytes <= 64) copy_in(Constant<32>{});
  else copy_each([=](const char* source, char* target) { std::memcpy(target, source, bytes); });
}

// Rows [begin, end) of the result go to the first rows of `to`.
template <class T>
void move_pixels(const View<T> from, const View<T> to, int begin, int end, const Filter& filter,
                 int row_phase, int col_phase, bool transpose) {
  constexpr int64_t kSize = sizeof(T);
  const int64_t pixel = from.pixel_stride * kSize, band = (end - begin) * to.width * pixel;
  const AxisMoves rows(filter.rows, filter.mode, row_phase, transpose, begin, end,
                       from.width * pixel, to.width * pixel);
  const AxisMoves cols(filter.cols, filter.mode, col_phase, transpose, 0, to.width, pixel, pixel);
  Sweep planes{from.planar ? from.channels : 1, 0, from.channel_stride * kSize, 0,
               to.channel_stride * kSize};
  const bool joined = planes.count == 1 || band == planes.to_step;
  char* const target = reinterpret_cast<char*>(to.data);
  const bool in_one_piece = joined && (planes.count == 1 || band == planes.from_step);
  if (filter.rows.stride * filter.cols.stride == 1 && in_one_piece)
    return void(std::memcpy(target, from.row(begin), planes.count * band));
  if (rows.count < end - begin || cols.count < to.width)
    for (int64_t plane = 0; plane < (joined ? 1 : planes.count); ++plane)
      std::memset(target + plane * planes.to_step, 0, (joined ? planes.count : 1) * band);
  for (const Sweep& down : rows.sweeps)
    for (const Sweep& across : cols.sweeps)
      copy_pixels(reinterpret_cast<const char*>(from.data), target, pixel, planes, down, across);
}

}  // namespace aa::cpu
