// What each kernel is handed. Everything here has been validated, and no tensor is empty.
#pragma once

#include <cstdint>

#include "border.h"

namespace aa {

enum class DType { float16, bfloat16, float32, float64 };

// A dense 4-D tensor.
struct FeatureMaps {
  void* data;
  int64_t batch;
  int64_t channels;
  int height;
  int width;
  bool channels_last;

  AA_INLINE int64_t area() const { return int64_t(height) * width; }
  AA_INLINE int64_t sample_size() const { return channels * area(); }
};

// A 4-D tensor with any strides.
struct Strided {
  void* data;
  int64_t strides[4];
};

struct Filter : Window {
  const double* row_taps;  // in host memory
  const double* col_taps;
};

// A transpose reads `y` and writes `x`.
struct BlurParams {
  DType dtype;
  FeatureMaps x;
  FeatureMaps y;
  const int64_t* phase;  // [batch, 2] or null; not yet wrapped
  Filter filter;
};

enum class Norm { one, two, max };

struct PolyphaseParams {
  DType dtype;
  FeatureMaps x;
  FeatureMaps y;  // null data: only choose
  int64_t* phase;
  Filter filter;
  Norm norm;
};

// The backward pass reads the gradient from `y`.
struct MaxBlurParams {
  DType dtype;
  FeatureMaps x;
  FeatureMaps y;
  void* grad_x;  // laid out as x; backward only
  Window pool;
  Filter filter;
};

// Tensors are [outer, count, inner], and exponents [count] in float32, or float64 with float64.
// The backward pass reads the gradient from `y`.
struct PowerParams {
  DType dtype;
  const void* x;
  void* y;
  const void* exponent;
  void* grad_x;
  void* grad_exponent;
  int64_t outer;
  int64_t count;
  int64_t inner;
  bool residual;
};

// Each of the three passes writes one of `y`, `x` and `weight` from the other two.
struct ConvParams {
  DType dtype;
  FeatureMaps x;
  FeatureMaps y;
  Strided weight;    // [y.channels, x.channels / groups, conv.rows.width, conv.cols.width], dense
  const void* bias;  // or null
  Strided exponent;  // shaped as y, typed as in PowerParams; or null data
  const int64_t* phase;  // of `conv`, or null
  Filter filter;
  Window conv;
  int64_t groups;
  Filter outer;  // a second blur, after the bias, if it has taps; CPU only
};

}  // namespace aa
