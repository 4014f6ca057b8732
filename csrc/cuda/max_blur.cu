// A max filter followed by a blur, and its gradient.
#include "base/band.h"

namespace aa::gpu {
namespace {

// The rule of F.max_pool2d, for samples that come in row-major order.
template <class Real>
AA_DEVICE bool beats(Real value, Real best) {
  return value > best || value != value;
}

// Adjacent columns of the input. Repeating the edge equals padding that never wins.
template <class T, int V, int Count>
struct ClampedRows {
  View<T> view;
  int height, cols[Count];

  AA_DEVICE ClampedRows(const View<T>& view, const FeatureMaps& maps, int left)
      : view(view), height(maps.height) {
    AA_EACH(j, Count) cols[j] = clamp_index(left + j, maps.width);
  }

  AA_DEVICE void fetch(int row, Lanes<float, V> (&samples)[Count]) const {
    AA_EACH(j, Count) samples[j] = load<V>(view.at(clamp_index(row, height), cols[j]));
  }
};

// A source of rows for `BandWindow`: the maxima of the `Pool` x `Pool` windows from (top, left).
template <class T, int V, int Pool, int Reach>
class PooledRows {
 public:
  AA_DEVICE PooledRows(const View<T>& view, const FeatureMaps& maps, int top, int left)
      : input_(view, maps, left), row_(top) {
    AA_EACH(i, Pool - 1) row_maxima(above_[i]);
  }

  template <int Count>
  AA_DEVICE void fetch(int, Lanes<float, V> (&maxima)[Count][Reach]) {
    AA_EACH(n, Count) {
      row_maxima(maxima[n]);
      AA_EACH(m, Reach) {
        const Lanes<float, V> newest = maxima[n][m];
        AA_EACH(i, Pool - 1) maxima[n][m].keep_max(above_[i][m]);
        AA_EACH(i, Pool - 2) above_[i][m] = above_[i + 1][m];
        above_[Pool - 2][m] = newest;
      }
    }
  }

 private:
  AA_DEVICE void row_maxima(Lanes<float, V> (&maxima)[Reach]) {
    Lanes<float, V> samples[Reach + Pool - 1];
    input_.fetch(row_++, samples);
    AA_EACH(m, Reach) {
      maxima[m] = samples[m];
      AA_EACH(j, Pool - 1) maxima[m].keep_max(samples[m + j + 1]);
    }
  }

  ClampedRows<T, V, Reach + Pool - 1> input_;
  int row_;
  Lanes<float, V> above_[Pool - 1][Reach];
};

template <class T, int V, int Pool, class B>
struct MaxBlurWalk {
  static constexpr int kMaxThreads = kWalkThreads;
  Walk walk;
  MaxBlurParams params;
  Bands<B> bands;

  AA_DEVICE void operator()() const {
    Share<T, V> share(walk);
    const View<T> x = share.input(params.x), y = share.output(params.y);
    share.finish_loading();
    share.for_each_item([&](const Item& item) {
      const int top = bands.rows.start(0, item.first_step) - params.pool.rows.pad;
      const int left = bands.cols.start(0, item.column) - params.pool.cols.pad;
      const PooledRows<T, V, Pool, B::kReach> source(x.of(item), params.x, top, left);
      write_band<V>(bands, source, {0, 0}, item, y.of(item), params.y);
    });
    share.flush(y, params.y);
  }
};

// Hands the gradients of `Pool + 1` adjacent maxima to the two columns that they all might choose.
// A maximum is found along rows and then across them, and its gradient goes back the same way.
template <class T, int V, int Pool>
class MaxRouter {
 public:
  static constexpr int kWindows = Pool + 1;

  AA_DEVICE MaxRouter(const View<T>& view, const FeatureMaps& maps, int top, int col)
      : input_(view, maps, col - (Pool - 1)), top_(top), col_(col) {
    AA_EACH(i, Pool - 1) scan(top + i, lines_[i + 1]);
  }

  // Takes the next row of windows. Their top row, which is returned, is then complete.
  AA_DEVICE int next(const Lanes<float, V> (&grads)[kWindows], Lanes<float, V> (&results)[2]) {
    AA_EACH(i, Pool - 1) lines_[i] = lines_[i + 1];
    scan(top_ + Pool - 1, lines_[Pool - 1]);
    AA_EACH(q, 2) results[q] = {};
    AA_EACH(w, kWindows) AA_EACH(v, V) {
      float best = lines_[0].best[w][v];
      int winner = clamp_index(top_, input_.height);
      AA_EACH(i, Pool - 1) if (beats(lines_[i + 1].best[w][v], best)) {
        best = lines_[i + 1].best[w][v];
        winner = clamp_index(top_ + i + 1, input_.height);
      }
      AA_EACH(i, Pool) if (winner == top_ + i) lines_[i].grad[w][v] += grads[w].at[v];
      AA_EACH(q, 2)
      if (w >= q && w < q + Pool && lines_[0].winner[w][v] == col_ + q) results[q].at[v] +=
          lines_[0].grad[w][v];
    }
    return top_++;
  }

 private:
  struct Line {
    float best[kWindows][V], grad[kWindows][V];
    int winner[kWindows][V];
  };

  AA_DEVICE void scan(int row, Line& line) const {
    Lanes<float, V> samples[2 * Pool];
    input_.fetch(row, samples);
    AA_EACH(w, kWindows) AA_EACH(v, V) {
      line.best[w][v] = samples[w].at[v];
      line.winner[w][v] = input_.cols[w];
      line.grad[w][v] = 0;
      AA_EACH(j, Pool - 1) if (beats(samples[w + j + 1].at[v], line.best[w][v])) {
        line.best[w][v] = samples[w + j + 1].at[v];
        line.winner[w][v] = input_.cols[w + j + 1];
      }
    }
  }

  ClampedRows<T, V, 2 * Pool> input_;
  int top_, col_;
  Line lines_[Pool];
};

AA_INLINE FeatureMaps input_gradient(const MaxBlurParams& params) {
  FeatureMaps maps = params.x;
  maps.data = params.grad_x;
  return maps;
}

template <int Pool>
using GradientBands = Bands<Band<2, 1, 3>, Band<Pool + 1, 1, 3>>;

template <class T, int V, int Pool>
struct MaxBlurBackwardWalk {
  static constexpr int kMaxThreads = kWalkThreads;
  Walk walk;
  MaxBlurParams params;
  GradientBands<Pool> bands;

  AA_DEVICE void operator()() const {
    using Rows = decltype(bands.rows);
    using Cols = decltype(bands.cols);
    Share<T, V> share(walk);
    const View<T> x = share.input(params.x), grad = share.input(params.y);
    const View<T> grad_x = share.output(input_gradient(params));
    share.finish_loading();
    share.for_each_item([&](const Item& item) {
      // The windows of the step before reach into this strip.
      const int first = greater(item.first_step - 1, 0), col = 2 * item.column;
      const PlainRows<T, V, Rows, Cols> source(grad.of(item), bands, {0, 0}, item.column);
      BandWindow<V, Rows, Cols, PlainRows<T, V, Rows, Cols>> window(bands, source, {0, 0}, first,
                                                                    item.column);
      MaxRouter<T, V, Pool> router(x.of(item), params.x, 2 * first - params.pool.rows.pad, col);
      AA_NO_UNROLL for (int step = first; step < item.end_step; ++step) {
        Lanes<float, V> pooled[2][Pool + 1], results[2];
        window.next(step, pooled);
        AA_EACH(p, 2) {
          const int row = router.next(pooled[p], results);
          if (step < item.first_step || row < 0 || row >= params.x.height) continue;
          AA_EACH(q, 2)
          if (col + q < params.x.width) store(grad_x.of(item).at(row, col + q), results[q]);
        }
      }
    });
    share.flush(grad_x, input_gradient(params));
  }
};

template <class T>
struct Winner {
  Accumulator<T> value;
  int row, col;

  // Of the window whose maximum is pooled sample (top, left).
  AA_DEVICE Winner(const Plane<T>& plane, const Window& pool, int top, int left)
      : value(-INFINITY),
        row(greater(top - pool.rows.pad, 0)),
        col(greater(left - pool.cols.pad, 0)) {
    const int end_row = lesser(top - pool.rows.pad + pool.rows.width, pool.rows.size);
    const int end_col = lesser(left - pool.cols.pad + pool.cols.width, pool.cols.size);
    const int first_col = col;
    AA_NO_UNROLL for (int i = row; i < end_row; ++i)
        AA_NO_UNROLL for (int j = first_col; j < end_col;
                          ++j) if (const Accumulator<T> sample = widen(*plane.at(i, j));
                                   beats(sample, value)) value = sample,
                                                         row = i, col = j;
  }
};

template <class T>
struct MaxBlurGeneral {
  static constexpr int kMaxThreads = kGeneralThreads, kMinBlocks = 1;
  MaxBlurParams params;
  GeneralFilter<Accumulator<T>> filter;

  AA_DEVICE void operator()() const {
    for_each_index(size_of(params.y), [&](int64_t index) {
      const Place place(params.y, index);
      const Plane<T> x(params.x, place.sample, place.channel);
      const auto maximum = [&](int row, int col) {
        return Lanes<Accumulator<T>, 1>{{Winner<T>(x, params.pool, row, col).value}};
      };
      store(static_cast<T*>(params.y.data) + index,
            filter.template apply<1>(place.row, place.col, {0, 0}, maximum));
    });
  }
};

template <class T>
struct MaxBlurBackwardGeneral {
  static constexpr int kMaxThreads = kGeneralThreads, kMinBlocks = 1;
  MaxBlurParams params;
  GeneralFilter<Accumulator<T>> filter;

  AA_DEVICE void operator()() const {
    const Axis &rows = params.pool.rows, &cols = params.pool.cols;
    for_each_index(size_of(params.x), [&](int64_t index) {
      const Place place(params.x, index);
      const Plane<T> x(params.x, place.sample, place.channel);
      const Plane<T> grad(params.y, place.sample, place.channel);
      const int last_row = place.row + rows.pad, last_col = place.col + cols.pad;
      Lanes<Accumulator<T>, 1> total{};
      for (int i = greater(last_row - rows.width + 1, 0); i <= last_row && i < rows.out; ++i)
        for (int j = greater(last_col - cols.width + 1, 0); j <= last_col && j < cols.out; ++j) {
          const Winner<T> winner(x, params.pool, i, j);
          if (winner.row == place.row && winner.col == place.col)
            total.add(1, filter.template transpose<1>(i, j, {0, 0}, grad));
        }
      store(static_cast<T*>(params.grad_x) + index, total);
    });
  }
};

bool can_walk_pool(const Context& context, const MaxBlurParams& params, int pool) {
  return can_walk(context, params.dtype, params.x, params.y) && params.pool.rows.width == pool &&
         params.pool.cols.width == pool;
}

template <int Pool, class B>
bool try_forward_walk(Context& context, const MaxBlurParams& params) {
  Bands<B> bands;
  // The maxima come in order, so the window cannot wrap around.
  if (!can_walk_pool(context, params, Pool) || params.filter.mode == Mode::circular ||
      !bands.set_filter(params.filter, false))
    return false;
  with_narrow_type(params.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int kLanes = kFullLanes<T>;
    with_lanes<kLanes>(has_runs<T, kLanes>(params.x, {params.x.data, params.y.data}), [&](auto v) {
      Walk walk(context, params.x, v, bands.rows.steps(), bands.cols.steps());
      const Grid grid = walk.spread<T>(context, {params.x, params.y});
      launch(context, grid, MaxBlurWalk<T, decltype(v)::value, Pool, B>{walk, params, bands});
    });
  });
  return true;
}

// `V` is as many channels as the registers hold.
template <int Pool, int V>
bool try_backward_walk(Context& context, const MaxBlurParams& params) {
  GradientBands<Pool> bands;
  const Filter& filter = params.filter;
  const int steps = ceil_div(params.x.height + params.pool.rows.pad, 2);
  const int columns = ceil_div(params.x.width, 2), offset = params.pool.cols.pad - (Pool - 1);
  if (!can_walk_pool(context, params, Pool) ||
      !bands.rows.set_transpose(filter.rows, filter.mode, filter.row_taps, false, steps) ||
      !bands.cols.set_transpose(filter.cols, filter.mode, filter.col_taps, false, columns, offset))
    return false;
  with_narrow_type(params.dtype, [&](auto type) {
    using T = decltype(type);
    const bool runs = has_runs<T, V>(params.x, {params.x.data, params.y.data, params.grad_x});
    with_lanes<V>(runs, [&](auto v) {
      Walk walk(context, params.x, v, steps, columns);
      const Grid grid = walk.spread<T>(context, {params.x, params.y, input_gradient(params)});
      launch(context, grid, MaxBlurBackwardWalk<T, decltype(v)::value, Pool>{walk, params, bands});
    });
  });
  return true;
}

template <template <class> class Kernel>
void run_general(Context& context, const MaxBlurParams& params, const FeatureMaps& written) {
  with_type(params.dtype, [&](auto type) {
    launch(context, flat_grid(size_of(written)),
           Kernel<decltype(type)>{params, {context, params.filter}});
  });
}

}  // namespace

void max_blur(Context& context, const MaxBlurParams& params) {
  if (try_forward_walk<2, Band<1, 2, 3>>(context, params)) return;
  if (try_forward_walk<3, Band<1, 2, 3>>(context, params)) return;
  if (try_forward_walk<2, Band<1, 2, 5>>(context, params)) return;
  run_general<MaxBlurGeneral>(context, params, params.y);
}

void max_blur_backward(Context& context, const MaxBlurParams& params) {
  if (try_backward_walk<2, 4>(context, params)) return;
  if (try_backward_walk<3, 2>(context, params)) return;
  run_general<MaxBlurBackwardGeneral>(context, params, params.x);
}

}  // namespace aa::gpu
