// The gradient of the folded depthwise weights, unfolded into that of the weight.
#include "../kernels.h"
#include "stencil.h"

namespace aa::cpu {
namespace {

// Adds gradient times input over a run, for `Count` of its products, which share the gradient.
template <int Count, class S>
AA_INLINE void correlate_run(const View<S>& x, const View<S>& grad, const Run& run,
                             const Product* products, Accumulator<S>* totals, int64_t kind_stride,
                             Lookahead& ahead) {
  constexpr int L = kLanes<S>;
  const int64_t stride = x.pixel_stride;
  int64_t offsets[Count];
  for (int k = 0; k < Count; ++k) offsets[k] = products[k].index * stride;
  for_each_block<S, 2>(x.channels, [&](int64_t at, auto vectors) AA_LAMBDA {
    ahead.step();
    Vec<S> sums[Count][vectors] = {};
    const S* from = x.data + at;
    const S* incoming = grad.data + run.first * stride + at;
    for (int pixel = 0; pixel < run.count;
         ++pixel, from += run.source_step * stride, incoming += stride) {
      const S* sources[Count];
      AA_UNROLL
      for (int k = 0; k < Count; ++k) sources[k] = opaque(from + offsets[k]);
      AA_UNROLL
      for (int v = 0; v < vectors.value; ++v) {
        const Vec<S> factor = load(incoming + v * L);
        AA_UNROLL
        for (int k = 0; k < Count; ++k) sums[k][v] += factor * load(sources[k] + v * L);
      }
    }
    AA_UNROLL
    for (int k = 0; k < Count; ++k) {
      Accumulator<S>* const total = totals + products[k].kind * kind_stride + at;
      AA_UNROLL
      for (int v = 0; v < vectors.value; ++v)
        store(total + v * L, load(total + v * L) + sums[k][v]);
    }
  });
}

// The channels must be whole vectors. `grad` starts at the row in question.
template <class S>
void correlate_row(const View<S> x, const View<S> grad, Span<Product> rows,
                   const std::vector<Run>& runs, Accumulator<S>* totals, int64_t row_kind_stride,
                   int64_t kind_stride, Lookahead& ahead) {
  for (const Run& run : runs) {
    for (const Product& down : rows) {
      const Product* next = run.products.begin();
      const auto take = [&](auto count) AA_LAMBDA {
        for (; run.products.end() - next >= count; next += count)
          correlate_run<count>(x.from_row(down.index), grad, run, next,
                               totals + down.kind * row_kind_stride, kind_stride, ahead);
      };
      take(Constant<5>{}), take(Constant<4>{}), take(Constant<2>{}), take(Constant<1>{});
    }
  }
}

template <class T>
void weight_grad(const ConvParams& params) {
  using R = Accumulator<T>;
  constexpr int64_t kTermsPerFlush = 4096;  // how far single precision is trusted to sum
  const Stencil<T> stencil(params, false, 14);
  const int64_t channels = params.x.channels, stride = stencil.kind_stride;
  const int width = params.conv.cols.width, taps = params.conv.rows.width * width;
  const bool in_place = stencil.in_place && channels % kLanes<T> == 0;
  const int64_t tasks = stencil.tiling.count(), parts = std::min<int64_t>(thread_count(), tasks);
  std::vector<double> partial(parts * taps * channels);
  const auto sum_part = [&](int64_t part) {
    BandCopy<T> band;
    Buffer<R> buffer, folded;
    R* const totals = folded.filled(stencil.kinds() * stride, 0);
    int64_t pending = 0;
    for (int64_t task = part * tasks / parts, end = (part + 1) * tasks / parts; task < end;
         ++task) {
      const Tile tile = stencil.tiling[task];
      Lookahead ahead = stencil.lookahead(task + 1);
      ahead.pace(ceil_div(tile.channels, 2 * kLanes<T>) * (tile.end - tile.begin) *
                 stencil.runs[0].size() * params.conv.rows.width);
      const View<T> x = tile.of<T>(params.x), grad = tile.of<T>(params.y);
      const Products& rows = stencil.rows.products[stencil.phases.row(tile.sample)];
      const auto correlate = [&](const auto& inputs, const auto& grads, Span<Product> products) {
        correlate_row(inputs, grads, products, stencil.runs[stencil.phases.col(tile.sample)],
                      totals + tile.channel, stencil.row_kind_stride(), stride, ahead);
      };
      const int count = tile.end - tile.begin;
      if (in_place) {
        for (int row = tile.begin; row < tile.end; ++row)
          correlate(x, grad.from_row(row), rows[row]);
      } else {
        const View<R> inputs = band.read(x, rows, tile);
        const View<R> grads = interleaved_scratch(buffer, count, grad.width, grad.channels);
        read_pixels(grad.from_row(tile.begin), grads, int64_t(count) * grad.width);
        for (int row = 0; row < count; ++row)
          correlate(inputs, grads.from_row(row), band.rows()[row]);
      }
      pending += int64_t(count) * grad.width * tile.channels;
      if (pending < kTermsPerFlush * channels && task + 1 < end) continue;
      stencil.for_each_fold([&](int64_t offset, int tap, double coefficient) {
        double* const to = &partial[(part * taps + tap) * channels];
        for (int64_t at = 0; at < channels; ++at) to[at] += coefficient * totals[offset + at];
      });
      std::fill_n(totals, stencil.kinds() * stride, 0);
      pending = 0;
    }
  };
  parallel_for(parts, params.x.batch * params.x.sample_size() / parts,
               [&](int64_t begin, int64_t end) {
                 for (int64_t part = begin; part < end; ++part) sum_part(part);
               });
  const int64_t* const strides = params.weight.strides;
  for (int tap = 0; tap < taps; ++tap) {
    T* const to =
        static_cast<T*>(params.weight.data) + tap / width * strides[2] + tap % width * strides[3];
    for (int64_t at = 0; at < channels; at += kLanes<T>) {
      Vec<T> sums{};
      for (int lane = 0; lane < std::min<int64_t>(kLanes<T>, channels - at); ++lane)
        for (int64_t part = 0; part < parts; ++part)
          sums[lane] += partial[(part * taps + tap) * channels + at + lane];
      store_strided(to + at * strides[0], strides[0], channels - at, sums);
    }
  }
}

}  // namespace

void depthwise_conv_weight_grad(const ConvParams& params) {
  with_dtype(params.dtype, [&](auto type) { weight_grad<decltype(type)>(params); });
}

}  // namespace aa::cpu
