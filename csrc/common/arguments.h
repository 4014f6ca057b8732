// Builds kernel parameters from operator arguments. Python has already explained users' mistakes;
// these checks keep a direct call of the operators within bounds.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "params.h"

#define AA_REQUIRE(condition) \
  STD_TORCH_CHECK(condition, "aa_kernels: invalid kernel arguments: expected " #condition)

namespace aa {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Numbers = torch::headeronly::HeaderOnlyArrayRef<double>;
using Shape = std::array<int64_t, 4>;

constexpr int64_t kMaxSide = int64_t(1) << 30;
constexpr int64_t kMaxReach = int64_t(1) << 24;  // how far outside its map a window may read
constexpr int64_t kMaxPeriod = 1024;

// What `pack` in aa_kernels/_backends/native.py writes: each field as a count and its values, in
// one float64 tensor on the CPU. The dispatcher would convert lists item by item, in every call.
class OptionReader {
 public:
  explicit OptionReader(const Tensor& packed) {
    AA_REQUIRE(packed.is_cpu() && packed.scalar_type() == ScalarType::Double);
    AA_REQUIRE(packed.is_contiguous());
    next_ = static_cast<const double*>(packed.data_ptr()), end_ = next_ + packed.numel();
    AA_REQUIRE(next_ != nullptr);
  }

  Numbers list() {
    AA_REQUIRE(next_ < end_ && *next_ >= 0 && *next_ < end_ - next_);
    const Numbers values(next_ + 1, size_t(*next_));
    next_ += 1 + values.size();
    return values;
  }

  double real() {
    const Numbers values = list();
    AA_REQUIRE(values.size() == 1);
    return values[0];
  }

  int64_t integer() {
    const double value = real();
    AA_REQUIRE(std::abs(value) < 0x1p62);
    return int64_t(value);
  }

 private:
  const double *next_, *end_;
};

inline Axis parse_axis(const double* numbers) {
  for (int field = 0; field < 8; ++field)
    AA_REQUIRE(numbers[field] >= (field == 5 ? 0 : 1) && numbers[field] <= kMaxSide + kMaxReach);
  const Axis axis{int(numbers[0]), int(numbers[1]), int(numbers[2]), int(numbers[3]),
                  int(numbers[4]), int(numbers[5]), int(numbers[6]), int(numbers[7])};
  const int64_t span = int64_t(axis.width - 1) * axis.dilation;
  AA_REQUIRE(axis.size <= kMaxSide && axis.pad <= kMaxReach);
  AA_REQUIRE(axis.stride <= kMaxPeriod && axis.period <= kMaxPeriod);
  AA_REQUIRE(int64_t(axis.out - 1) * axis.stride < axis.extent);
  AA_REQUIRE(axis.extent + span <= axis.size + kMaxReach);
  return axis;
}

inline Window parse_window(Numbers numbers) {
  AA_REQUIRE(numbers.size() == 17 && numbers[16] >= 0 && numbers[16] <= int(Mode::circular));
  return {parse_axis(&numbers[0]), parse_axis(&numbers[8]), Mode(int(numbers[16]))};
}

inline Filter parse_filter(Numbers numbers, Numbers taps) {
  const Window window = parse_window(numbers);
  AA_REQUIRE(taps.size() == size_t(window.rows.width) + window.cols.width);
  AA_REQUIRE(window.rows.dilation == 1 && window.cols.dilation == 1);
  return {window, taps.data(), taps.data() + window.rows.width};
}

// How the options of every op on maps begin.
struct MapOptions : OptionReader {
  bool channels_last;
  Filter filter;

  explicit MapOptions(const Tensor& packed) : OptionReader(packed), channels_last(integer()) {
    const Numbers window = list();
    filter = parse_filter(window, list());
  }
};

// `second` slides over the output of `first`, which therefore takes no phase.
inline void require_chained(const Window& first, const Window& second) {
  AA_REQUIRE(first.rows.out == second.rows.size && first.cols.out == second.cols.size);
}

// Whether the elements fill one block of memory, in any order of the dimensions.
inline bool is_dense(const Tensor& tensor) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  const int64_t count = tensor.numel();
  for (int64_t filled = 1; filled < count;) {
    size_t dim = 0;
    while (dim < sizes.size() && (sizes[dim] == 1 || strides[dim] != filled)) ++dim;
    if (dim == sizes.size()) return false;
    filled *= sizes[dim];
  }
  return count > 0;
}

// Whether a 4-D tensor is dense in the given layout, and not empty.
inline bool has_layout(const Tensor& tensor, bool channels_last) {
  constexpr int kInnermostFirst[2][4] = {{3, 2, 1, 0}, {1, 3, 2, 0}};
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t filled = 1;
  for (int dim : kInnermostFirst[channels_last]) {
    if (sizes[dim] != 1 && (sizes[dim] == 0 || strides[dim] != filled)) return false;
    filled *= sizes[dim];
  }
  return true;
}

// Reads tensors that must share the dtype and device of the first.
class Operands {
 public:
  explicit Operands(const Tensor& first) : type_(first.scalar_type()), device_(first.device()) {}

  DType dtype() const {
    if (type_ == ScalarType::Half) return DType::float16;
    if (type_ == ScalarType::BFloat16) return DType::bfloat16;
    if (type_ == ScalarType::Float) return DType::float32;
    AA_REQUIRE(type_ == ScalarType::Double);
    return DType::float64;
  }

  FeatureMaps inputs(const Tensor& tensor, bool channels_last, const Window& window) const {
    return maps(tensor, channels_last, window.rows.size, window.cols.size);
  }

  FeatureMaps outputs(const Tensor& tensor, bool channels_last, const Window& window) const {
    return maps(tensor, channels_last, window.rows.out, window.cols.out);
  }

  void* block(const Tensor& tensor, int64_t count) const { return block(tensor, count, type_); }

  void* sums(const Tensor& tensor, int64_t count) const { return block(tensor, count, sum_type()); }

  int64_t* phase(const OptionalTensor& tensor, int64_t batch) const {
    if (!tensor) return nullptr;
    AA_REQUIRE(tensor->is_contiguous());
    return static_cast<int64_t*>(block(*tensor, 2 * batch, ScalarType::Long));
  }

  Strided weight(const Tensor& tensor, const Shape& shape) const {
    const Strided weight = strided(tensor, shape, type_);
    AA_REQUIRE(has_layout(tensor, false) || has_layout(tensor, true));
    return weight;
  }

  Strided exponent(const OptionalTensor& tensor, const FeatureMaps& y) const {
    if (!tensor) return {};
    return strided(*tensor, {y.batch, y.channels, y.height, y.width}, sum_type());
  }

 private:
  ScalarType sum_type() const {
    return type_ == ScalarType::Double ? ScalarType::Double : ScalarType::Float;
  }

  void* data(const Tensor& tensor, ScalarType type) const {
    AA_REQUIRE(tensor.scalar_type() == type && tensor.device() == device_);
    void* pointer = tensor.data_ptr();
    AA_REQUIRE(pointer != nullptr);
    return pointer;
  }

  void* block(const Tensor& tensor, int64_t count, ScalarType type) const {
    AA_REQUIRE(tensor.numel() == count && is_dense(tensor));
    return data(tensor, type);
  }

  Strided strided(const Tensor& tensor, const Shape& shape, ScalarType type) const {
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    AA_REQUIRE(std::equal(shape.begin(), shape.end(), sizes.begin(), sizes.end()));
    return {data(tensor, type), {strides[0], strides[1], strides[2], strides[3]}};
  }

  FeatureMaps maps(const Tensor& tensor, bool channels_last, int height, int width) const {
    const auto sizes = tensor.sizes();
    AA_REQUIRE(sizes.size() == 4 && sizes[2] == height && sizes[3] == width);
    AA_REQUIRE(has_layout(tensor, channels_last));
    return {data(tensor, type_), sizes[0], sizes[1], height, width, channels_last};
  }

  ScalarType type_;
  torch::stable::Device device_;
};

inline void require_same_planes(const FeatureMaps& x, const FeatureMaps& y) {
  AA_REQUIRE(x.batch == y.batch && x.channels == y.channels);
}

inline BlurParams blur_params(const Tensor& packed, const Tensor& x, const Tensor& y,
                              const OptionalTensor& phase) {
  const MapOptions options(packed);
  const Filter& filter = options.filter;
  const bool channels_last = options.channels_last;
  const Operands read(x);
  BlurParams params{read.dtype(), read.inputs(x, channels_last, filter),
                    read.outputs(y, channels_last, filter), nullptr, filter};
  require_same_planes(params.x, params.y);
  params.phase = read.phase(phase, params.x.batch);
  return params;
}

inline PolyphaseParams polyphase_params(const Tensor& packed, const Tensor& x,
                                        const OptionalTensor& y, const Tensor& phase) {
  MapOptions options(packed);
  const Filter& filter = options.filter;
  const bool channels_last = options.channels_last;
  const double p = options.real();
  AA_REQUIRE(p == 1 || p == 2 || p == INFINITY);
  for (const Axis& axis : {filter.rows, filter.cols})
    AA_REQUIRE(axis.period == axis.stride && axis.extent == axis.size &&
               int64_t(axis.out) * axis.stride >= axis.extent);
  const Operands read(x);
  PolyphaseParams params{read.dtype(), read.inputs(x, channels_last, filter),
                         {},           nullptr,
                         filter,       p == 1 ? Norm::one : p == 2 ? Norm::two : Norm::max};
  params.phase = read.phase(phase, params.x.batch);
  if (y) {
    params.y = read.outputs(*y, channels_last, filter);
    require_same_planes(params.x, params.y);
  }
  return params;
}

inline MaxBlurParams max_blur_params(const Tensor& packed, const Tensor& x, const Tensor& y,
                                     const OptionalTensor& grad_x) {
  MapOptions options(packed);
  const Filter& filter = options.filter;
  const bool channels_last = options.channels_last;
  const Window pool = parse_window(options.list());
  AA_REQUIRE(pool.mode == Mode::replicate);
  for (const Axis& axis : {pool.rows, pool.cols})
    AA_REQUIRE(axis.stride == 1 && axis.dilation == 1 && 2 * axis.pad <= axis.width &&
               axis.out == axis.size + 2 * axis.pad - axis.width + 1 && axis.extent == axis.out);
  require_chained(pool, filter);
  const Operands read(x);
  MaxBlurParams params{read.dtype(),
                       read.inputs(x, channels_last, pool),
                       read.outputs(y, channels_last, filter),
                       nullptr,
                       pool,
                       filter};
  require_same_planes(params.x, params.y);
  if (grad_x) {
    const FeatureMaps gradient = read.inputs(*grad_x, channels_last, pool);
    require_same_planes(params.x, gradient);
    params.grad_x = gradient.data;
  }
  return params;
}

inline PowerParams power_params(const Tensor& packed, const Tensor& x, const Tensor& y,
                                const Tensor& exponent) {
  OptionReader options(packed);
  const int64_t inner = options.integer();
  const bool residual = options.integer();
  const Operands read(x);
  const int64_t total = x.numel(), count = exponent.numel();
  AA_REQUIRE(count > 0 && inner > 0 && total % count == 0 && total / count % inner == 0);
  return {read.dtype(),
          read.block(x, total),
          read.block(y, total),
          read.sums(exponent, count),
          nullptr,
          nullptr,
          total / count / inner,
          count,
          inner,
          residual};
}

inline ConvParams conv_params(const Tensor& packed, const Tensor& x, const Tensor& y,
                              const Tensor& weight, const OptionalTensor& phase) {
  MapOptions options(packed);
  const Filter& filter = options.filter;
  const bool channels_last = options.channels_last;
  const Window conv = parse_window(options.list());
  const int64_t groups = options.integer();
  const Numbers outer_window = options.list(), outer_taps = options.list();
  require_chained(filter, conv);
  const bool has_outer = !outer_window.empty() || !outer_taps.empty();
  const Filter outer = has_outer ? parse_filter(outer_window, outer_taps) : Filter{};
  if (has_outer) {
    AA_REQUIRE(x.is_cpu() && !phase);
    require_chained(conv, outer);
  }
  for (const Axis& axis : {conv.rows, conv.cols})
    AA_REQUIRE(axis.period == axis.stride && int64_t(axis.out) * axis.stride >= axis.extent);
  const Operands read(x);
  const FeatureMaps in = read.inputs(x, channels_last, filter);
  const FeatureMaps out = read.outputs(y, channels_last, has_outer ? outer : conv);
  AA_REQUIRE(in.batch == out.batch);
  AA_REQUIRE(groups > 0 && in.channels % groups == 0 && out.channels % groups == 0);
  const Shape shape{out.channels, in.channels / groups, conv.rows.width, conv.cols.width};
  return {read.dtype(),
          in,
          out,
          read.weight(weight, shape),
          nullptr,
          {},
          read.phase(phase, in.batch),
          filter,
          conv,
          groups,
          outer};
}

}  // namespace aa
