// Depthwise blur + convolution as one stencil, with the blur folded into the weights.
#include "conv_epilogue.h"
#include "conv_plan.h"
#include "kernels.h"
#include "prefetch.h"
#include "tiling.h"

namespace aa::cpu {
namespace {

constexpr int64_t kBandBytes = 96 * 1024;

// Evenly spaced outputs of a row that use the same kinds on evenly spaced inputs.
struct Run {
  int first, count, step, source_step;
  Span<Product> products;  // of the first output
};

// Runs are short, so that a pass over their channels stays within a few cache pages.
std::vector<Run> find_runs(const Products& cols, int step, int source_step, int longest) {
  std::vector<Run> runs;
  std::vector<bool> taken(cols.size());
  for (int first = 0; first < cols.size(); ++first) {
    if (taken[first]) continue;
    int count = 1;
    for (int next = first + step; count < longest && next < cols.size() &&
                                  is_shifted(cols[first], cols[next], count * source_step);
         next += step)
      taken[next] = true, ++count;
    runs.push_back({first, count, step, source_step, cols[first]});
  }
  return runs;
}

// Both axes' plans for one pass, cut into tasks. `from` and `to` are swapped for a transpose.
template <class T>
struct Stencil {
  using R = Sum<T>;
  static constexpr int L = kLanes<T>;

  Maps from, to;
  Phases phases;
  FoldedPlan rows, cols;
  std::vector<std::vector<Run>> runs;  // by phase
  Tiling tiling;
  bool in_place;  // whether vectors can run over the tensors as they are
  int64_t kind_stride;

  Stencil(const ConvParams& p, bool transpose, int longest_run)
      : from(transpose ? p.y : p.x),
        to(transpose ? p.x : p.y),
        phases(p.phase, p.conv),
        rows(folded_plan(row_patches(p))),
        cols(folded_plan(col_patches(p))),
        tiling(to, 2 * L),
        in_place(to.channels_last && to.channels >= L),
        kind_stride(round_up(to.channels, L) | L) {
    const int stride = total_col_stride(p);
    for (Products& products : rows.products)
      if (transpose) products = products.transposed();
    for (Products& products : cols.products) {
      if (transpose) products = products.transposed();
      runs.push_back(
          find_runs(products, transpose ? stride : 1, transpose ? 1 : stride, longest_run));
    }
    const int64_t row_bytes = from.area() * round_up(tiling.group, L) * sizeof(R) / to.height + 1;
    tiling.limit_rows(std::max<int64_t>(kBandBytes / row_bytes, in_place ? 1 : 12));
    tiling.share_among_threads();
  }

  int64_t kinds() const { return int64_t(rows.kinds.size()) * cols.kinds.size(); }
  int64_t row_kind_stride() const { return cols.kinds.size() * kind_stride; }
  const Maps& larger() const { return from.area() > to.area() ? from : to; }

  Lookahead lookahead(int64_t task) const {
    if (task == tiling.count()) return {};
    const Tile tile = tiling[task];
    const Products& products = rows.products[phases.row(tile.sample)];
    const auto [low, high] = products.fresh_columns(tile.begin, tile.end);
    return {{tile.of<T>(from), low, high}, {tile.of<T>(to), tile.begin, tile.end}};
  }

  // Calls `body(offset of the folded weights, tap, coefficient)` for each way a tap is folded in.
  template <class Body>
  void for_each_fold(Body&& body) const {
    for (int row = 0; row < rows.kinds.size(); ++row)
      for (int col = 0; col < cols.kinds.size(); ++col)
        for (const Term& down : rows.kinds[row])
          for (const Term& across : cols.kinds[col])
            body(row * row_kind_stride() + col * kind_stride,
                 down.index * cols.kinds.columns() + across.index, down.wide * across.wide);
  }
};

// The input rows of a band, interleaved and padded to whole vectors.
template <class T>
class BandCopy {
 public:
  BandCopy() : excerpt_(Products(), 0, 0) {}

  const Products& rows() const { return excerpt_.rows; }

  View<Sum<T>> read(const View<T>& from, const Products& products, const Tile& tile) {
    if (&products != whole_ || tile.band != band_) excerpt_ = {products, tile.begin, tile.end};
    whole_ = &products, band_ = tile.band;
    const std::vector<int>& sources = excerpt_.sources;
    auto copy = interleaved_scratch(buffer_, sources.size(), from.width, from.channels);
    for (size_t first = 0, last; first < sources.size(); first = last) {
      for (last = first + 1; last < sources.size() && sources[last] == sources[last - 1] + 1;)
        ++last;
      read_pixels(from.from_row(sources[first]), copy.from_row(first), (last - first) * from.width);
    }
    copy.channels = copy.pixel_stride;
    return copy;
  }

 private:
  Excerpt<Product> excerpt_;
  const Products* whole_ = nullptr;
  int band_ = 0;
  Buffer<Sum<T>> buffer_;
};

// `Pixels` outputs of a run, from output `skip` on. They share each load of the weights.
template <int Pixels, class S, class D>
AA_INLINE void apply_run(const View<S>& from, const View<D>& to, Span<Product> rows, const Run& run,
                         int skip, const Sum<S>* weights, int64_t row_kind_stride,
                         int64_t kind_stride, Lookahead& ahead) {
  constexpr int L = kLanes<S>;
  const int64_t row_stride = from.row_stride(), pixel_stride = from.pixel_stride;
  const int64_t source_step = run.source_step * pixel_stride, step = run.step * to.pixel_stride;
  const S* const origin = from.data + skip * source_step;
  D* const target = to.data + run.first * to.pixel_stride + skip * step;
  for_each_block<S, 8 / Pixels>(from.channels, [&](int64_t at, auto vectors) AA_LAMBDA {
    ahead.step();
    Vec<S> sums[Pixels][vectors] = {};
    for (const Product& down : rows) {
      const S* const line = origin + down.index * row_stride + at;
      const Sum<S>* const kinds = weights + down.kind * row_kind_stride + at;
      for (const Product& across : run.products) {
        const S* const source = opaque(line + across.index * pixel_stride);
        const Sum<S>* const kind = opaque(kinds + across.kind * kind_stride);
        AA_UNROLL
        for (int v = 0; v < vectors.value; ++v) {
          const Vec<S> weight = load(kind + v * L);
          AA_UNROLL
          for (int pixel = 0; pixel < Pixels; ++pixel)
            sums[pixel][v] += weight * load(source + pixel * source_step + v * L);
        }
      }
    }
    AA_UNROLL
    for (int pixel = 0; pixel < Pixels; ++pixel)
      store_block(target + pixel * step + at, sums[pixel], to.streams);
  });
}

template <class S, class D>
void apply_row(const View<S> from, const View<D> to, Span<Product> rows,
               const std::vector<Run>& runs, const Sum<S>* weights, int64_t row_kind_stride,
               int64_t kind_stride, Lookahead& ahead) {
  for (const Run& run : runs) {
    const auto apply = [&](auto pixels, int skip) AA_LAMBDA {
      apply_run<pixels>(from, to, rows, run, skip, weights, row_kind_stride, kind_stride, ahead);
    };
    if (run.count == 4) apply(Constant<4>{}, 0);
    if (run.count & 2) apply(Constant<2>{}, 0);
    if (run.count & 1) apply(Constant<1>{}, run.count - 1);
  }
}

template <class T>
void fold_weights(const Stencil<T>& stencil, const ConvParams& p, Buffer<Sum<T>>& buffer) {
  using R = Sum<T>;
  const int64_t channels = p.x.channels, stride = stencil.kind_stride;
  const int width = p.conv.cols.width, taps = p.conv.rows.width * width;
  const int64_t* const strides = p.weight.strides;
  const Buffer<R> by_tap(taps * stride);
  for (int tap = 0; tap < taps; ++tap) {
    const T* from =
        static_cast<const T*>(p.weight.data) + tap / width * strides[2] + tap % width * strides[3];
    for (int64_t at = 0; at < channels; at += kLanes<T>)
      store(by_tap.data() + tap * stride + at,
            load_strided(from + at * strides[0], strides[0], channels - at));
  }
  R* const folded = buffer.filled(stencil.kinds() * stride, 0);
  stencil.for_each_fold([&](int64_t offset, int tap, double coefficient) {
    R* const to = folded + offset;
    const R* const from = by_tap.data() + tap * stride;
    for (int64_t at = 0; at < channels; at += kLanes<T>)
      store(to + at, load(to + at) + R(coefficient) * load(from + at));
  });
}

template <class T>
void convolve(const ConvParams& params, bool transpose) {
  using R = Sum<T>;
  const Stencil<T> stencil(params, transpose, 4);
  const Epilogue<T> epilogue(params, stencil.to);
  const bool streams = epilogue.only_copies() && streams_pixels<T>(stencil.to);
  Buffer<R> folded;
  fold_weights(stencil, params, folded);
  stencil.tiling.run(stencil.larger(), [&](int64_t begin, int64_t end) {
    BandCopy<T> band;
    Buffer<R> buffer;
    for (int64_t task = begin; task < end; ++task) {
      const Tile tile = stencil.tiling[task];
      Lookahead ahead = stencil.lookahead(task + 1);
      ahead.pace(
          ceil_div(tile.channels * (tile.end - tile.begin) * stencil.to.width, 8 * kLanes<T>));
      const View<T> from = tile.of<T>(stencil.from);
      View<T> to = tile.of<T>(stencil.to);
      to.streams = streams;
      if (streams) ahead.output = {};
      const Products& rows = stencil.rows.products[stencil.phases.row(tile.sample)];
      const std::vector<Run>& runs = stencil.runs[stencil.phases.col(tile.sample)];
      const auto apply = [&](const auto& source, const auto& target, Span<Product> products) {
        apply_row(source, target, products, runs, folded.data() + tile.channel,
                  stencil.row_kind_stride(), stencil.kind_stride, ahead);
      };
      if (stencil.in_place && epilogue.only_copies()) {
        for (int row = tile.begin; row < tile.end; ++row) apply(from, to.from_row(row), rows[row]);
        continue;
      }
      const View<R> copy = stencil.in_place ? View<R>{} : band.read(from, rows, tile);
      const int together = stencil.in_place ? 1 : 4;
      const View<R> sums = interleaved_scratch(buffer, together, to.width, to.channels);
      for (int first = tile.begin; first < tile.end; first += together) {
        const int count = std::min(together, tile.end - first);
        for (int row = first; row < first + count; ++row) {
          if (stencil.in_place) apply(from, sums, rows[row]);
          else apply(copy, sums.from_row(row - first), band.rows()[row - tile.begin]);
        }
        epilogue(sums, tile.sample, tile.channel, first, count);
      }
    }
    finish_streaming();
  });
}

// Adds gradient times input over a run, for `Count` of its products, which share the gradient.
template <int Count, class S>
AA_INLINE void correlate_run(const View<S>& x, const View<S>& grad, const Run& run,
                             const Product* products, Sum<S>* totals, int64_t kind_stride,
                             Lookahead& ahead) {
  constexpr int L = kLanes<S>;
  const int64_t stride = x.pixel_stride;
  for_each_block<S, 2>(x.channels, [&](int64_t at, auto vectors) AA_LAMBDA {
    ahead.step();
    Vec<S> sums[Count][vectors] = {};
    const S* from = x.data + at;
    const S* incoming = grad.data + run.first * stride + at;
    for (int pixel = 0; pixel < run.count;
         ++pixel, from += run.source_step * stride, incoming += stride) {
      AA_UNROLL
      for (int v = 0; v < vectors.value; ++v) {
        const Vec<S> factor = load(incoming + v * L);
        AA_UNROLL
        for (int k = 0; k < Count; ++k)
          sums[k][v] += factor * load(from + products[k].index * stride + v * L);
      }
    }
    AA_UNROLL
    for (int k = 0; k < Count; ++k) {
      Sum<S>* const total = totals + products[k].kind * kind_stride + at;
      AA_UNROLL
      for (int v = 0; v < vectors.value; ++v)
        store(total + v * L, load(total + v * L) + sums[k][v]);
    }
  });
}

// The channels must be whole vectors. `grad` starts at the row in question.
template <class S>
void correlate_row(const View<S> x, const View<S> grad, Span<Product> rows,
                   const std::vector<Run>& runs, Sum<S>* totals, int64_t row_kind_stride,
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
  using R = Sum<T>;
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

void depthwise_conv(const ConvParams& params) {
  with_dtype(params.dtype, [&](auto type) { convolve<decltype(type)>(params, false); });
}

void depthwise_conv_input_grad(const ConvParams& params) {
  with_dtype(params.dtype, [&](auto type) { convolve<decltype(type)>(params, true); });
}

void depthwise_conv_weight_grad(const ConvParams& params) {
  with_dtype(params.dtype, [&](auto type) { weight_grad<decltype(type)>(params); });
}

}  // namespace aa::cpu
