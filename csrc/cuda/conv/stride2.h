// The convolutions that have one-pass kernels: a 3-tap blur at stride 1, then a centred 3x3 or 1x1
// convolution at stride 2. `_has_kernel` in aa_kernels/_backends/cuda.py lets only these through.
//
// Output `o` is centred on position `2 * o + phase`. Kernels leave positions unfolded: the
// convolution pads with zeros, which is a mask, or both steps are circular and so commute with it.
#pragma once

#include <utility>

#include "../base/blurred_rows.h"
#include "../power.h"

namespace aa::gpu {

struct Stride2Conv : ConvParams {
  SmallBlur<float, 3> blur;

  // Checked here too, since the operators can be called directly.
  Stride2Conv(const ConvParams& params, int width)
      : ConvParams(checked(params, width)), blur(filter) {}

  // The input gradient blurs with the taps reversed, and gives positions `2 * step - phase` and
  // the next, folded.
  static Stride2Conv transposed(const ConvParams& params, int width) {
    Stride2Conv halving(params, width);
    require(params.filter.mode == params.conv.mode &&
                !(halving.wraps() && (params.x.height % 2 || params.x.width % 2)),
            kUnsupported);
    std::swap(halving.blur.row_taps[0], halving.blur.row_taps[2]);
    std::swap(halving.blur.col_taps[0], halving.blur.col_taps[2]);
    return halving;
  }

  int transposed_steps(int size) const { return ceil_div(size + (phase && !wraps()), 2); }

  AA_INLINE bool wraps() const { return conv.mode == Mode::circular; }

  // Whether a position of the blurred map lies outside the convolution's zero padding.
  AA_DEVICE bool has_row(int row) const { return wraps() || unsigned(row) < unsigned(x.height); }
  AA_DEVICE bool has_col(int col) const { return wraps() || unsigned(col) < unsigned(x.width); }

  // The index in `y` of an unfolded output, or kOutside if it is absent or a constant 0.
  AA_DEVICE int output_row(int row, int row_phase) const {
    return has_row(2 * row + row_phase) ? border(row, y.height, conv.mode) : kOutside;
  }

  AA_DEVICE int output_col(int col, int col_phase) const {
    return has_col(2 * col + col_phase) ? border(col, y.width, conv.mode) : kOutside;
  }

  // Applies the bias and the exponent to one output.
  template <class T>
  AA_DEVICE float finish(float sum, int64_t sample, int channel, int row, int col) const {
    if (bias) sum += widen(static_cast<const T*>(bias)[channel]);
    if (!exponent.data) return sum;
    const int64_t* strides = exponent.strides;
    const int64_t offset =
        sample * strides[0] + channel * strides[1] + row * strides[2] + col * strides[3];
    return Power<T>(sum, static_cast<const float*>(exponent.data)[offset]).value();
  }

  static constexpr const char* kUnsupported = "aa_kernels: no one-pass kernel for this convolution";

 private:
  static const ConvParams& checked(const ConvParams& params, int width) {
    const Filter& filter = params.filter;
    const Mode mode = params.conv.mode;
    require(SmallBlur<float, 3>::describes(filter) && params.dtype != DType::float64 &&
                counts_fit(params.x, params.y) &&
                (mode == Mode::zeros || (mode == Mode::circular && filter.mode == mode)),
            kUnsupported);
    for (const Axis& axis : {filter.rows, filter.cols})
      require(axis.stride == 1 && axis.out == axis.size, kUnsupported);
    for (const Axis& axis : {params.conv.rows, params.conv.cols})
      require(axis.width == width && axis.stride == 2 && axis.dilation == 1 &&
                  axis.pad == width / 2 && axis.extent == axis.size,
              kUnsupported);
    return params;
  }
};

}  // namespace aa::gpu
