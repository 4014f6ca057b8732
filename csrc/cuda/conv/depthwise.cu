// Blur and depthwise 3x3 convolution in one pass, and both gradients.
#include "../base/general.h"
#include "../base/partials.h"
#include "stride2.h"

namespace aa::gpu {
namespace {

constexpr int kLanes = 4;  // Nine weights per channel leave no registers for more.

// Both layouts of a [C, 1, 3, 3] weight are the same in memory.
template <class T, int V>
AA_DEVICE void load_weights(const Stride2Conv& conv, int channel,
                            Lanes<float, V> (&weights)[3][3]) {
  const T* first = static_cast<const T*>(conv.weight.data) + int64_t(channel) * 9;
  AA_EACH(v, V) AA_EACH(tap, 9) weights[tap / 3][tap % 3].at[v] = widen(first[v * 9 + tap]);
}

// Calls `visit(row, patch, inside)` with the blurred 3x3 patch of each output of `item`.
template <int V, class T, class Visit>
AA_DEVICE void for_each_patch(const Stride2Conv& conv, const View<T>& x, int sample,
                              const Item& item, Visit visit) {
  const Phase phase = parity(conv.phase, sample);
  int centre = 2 * item.first_step + phase.row;
  const int left = 2 * item.column + phase.col - 1;
  BlurredRows<T, float, V, 3, 3> rows(conv.blur, x, centre - 1, left);
  Lanes<float, V> patch[3][3], first[1][3], fresh[2][3];
  const auto place = [&](int i, const Lanes<float, V>(&line)[3]) {
    AA_EACH(j, 3) {
      patch[i][j] = line[j];
      patch[i][j].keep_if(conv.has_row(centre - 1 + i) && conv.has_col(left + j));
    }
  };
  rows.next(first);
  place(0, first[0]);
  AA_NO_UNROLL for (int row = item.first_step; row < item.end_step; ++row, centre += 2) {
    rows.next(fresh);
    AA_EACH(i, 2) place(i + 1, fresh[i]);
    visit(row, patch, conv.has_row(centre) && conv.has_col(left + 1));
    AA_EACH(j, 3) patch[0][j] = patch[2][j];
  }
}

template <class T, int V>
struct DepthwiseWalk {
  static constexpr int kMaxThreads = kWalkThreads, kMinBlocks = 1;
  Walk walk;
  Stride2Conv conv;

  AA_DEVICE void operator()() const {
    Share<T, V> share(walk);
    const View<T> x = share.input(conv.x), y = share.output(conv.y);
    share.finish_loading();
    share.for_each_item([&](const Item& item) {
      Lanes<float, V> weights[3][3];
      load_weights<T>(conv, item.channel, weights);
      const auto convolve = [&](int row, const Lanes<float, V>(&patch)[3][3], bool inside) {
        Lanes<float, V> total{};
        AA_EACH(i, 3) AA_EACH(j, 3) total.add(weights[i][j], patch[i][j]);
        if (conv.bias || conv.exponent.data)
          AA_EACH(v, V)
          total.at[v] =
              conv.finish<T>(total.at[v], share.sample, item.channel + v, row, item.column);
        total.keep_if(inside);
        store(y.of(item).at(row, item.column), total);
      };
      for_each_patch<V>(conv, x.of(item), share.sample, item, convolve);
    });
    share.flush(y, conv.y);
  }
};

template <class T, int V>
struct DepthwiseInputGradWalk {
  static constexpr int kMaxThreads = kWalkThreads;
  using Values = Lanes<float, V>;
  Walk walk;
  Stride2Conv conv;

  AA_DEVICE void operator()() const {
    Share<T, V> share(walk);
    const View<T> grad = share.input(conv.y), grad_x = share.output(conv.x);
    const Phase phase = parity(conv.phase, share.sample);
    share.finish_loading();
    share.for_each_item(
        [&](const Item& item) { run(item, phase, grad.of(item), grad_x.of(item)); });
    share.flush(grad_x, conv.x);
  }

  // The two results of a step need the blurred map's gradient at four positions from one before
  // them, and that needs three outputs.
  AA_DEVICE void run(const Item& item, Phase phase, const View<T>& grad, const View<T>& x) const {
    Values weights[3][3];
    load_weights<T>(conv, item.channel, weights);
    const int left = 2 * item.column - phase.col;
    int from[3], to[2];
    AA_EACH(j, 3) from[j] = conv.output_col(item.column - phase.col - 1 + j, phase.col);
    AA_EACH(q, 2) to[q] = border(left + q, conv.x.width, conv.conv.mode);
    Values pending[2] = {}, lines[2][4] = {};
    AA_NO_UNROLL for (int step = item.first_step - 2; step < item.end_step; ++step) {
      const int top = 2 * step - phase.row, row = conv.output_row(step - phase.row + 1, phase.row);
      Values g[3], spread[3][2];
      AA_EACH(j, 3)
      g[j] = load<V>(grad.at(greater(row, 0), greater(from[j], 0)),
                     row != kOutside && from[j] != kOutside);
      AA_EACH(i, 3) spread_row(weights[i], g, left, spread[i]);
      AA_EACH(q, 2) {
        AA_EACH(i, 2) lines[q][i] = lines[q][i + 2];
        pending[q].add(1, spread[0][q]);
        lines[q][2] = pending[q], lines[q][3] = spread[1][q], pending[q] = spread[2][q];
        AA_EACH(i, 2) lines[q][i + 2].keep_if(conv.has_row(top + 1 + i));
      }
      if (step < item.first_step) continue;
      AA_EACH(p, 2) {
        const int to_row = border(top + p, conv.x.height, conv.conv.mode);
        AA_EACH(q, 2)
        if (to_row != kOutside && to[q] != kOutside)
            store(x.at(to_row, to[q]), filtered(conv.blur.row_taps, &lines[q][p]));
      }
    }
  }

  // Takes three outputs back through one row of the weights and the blur along it.
  AA_DEVICE void spread_row(const Values (&weights)[3], const Values (&g)[3], int left,
                            Values (&results)[2]) const {
    Values blurred[4] = {};
    AA_EACH(j, 2) {
      blurred[2 * j].add(weights[2], g[j]);
      blurred[2 * j].add(weights[0], g[j + 1]);
      blurred[2 * j + 1].add(weights[1], g[j + 1]);
    }
    AA_EACH(j, 4) blurred[j].keep_if(conv.has_col(left - 1 + j));
    AA_EACH(q, 2) results[q] = filtered(conv.blur.col_taps, &blurred[q]);
  }
};

template <class T, int V>
struct DepthwiseWeightGradWalk {
  static constexpr int kMaxThreads = kWalkThreads, kMinBlocks = 1;
  static constexpr int kPitch = kMaxThreads + 1, kSumBytes = 9 * V * kPitch * sizeof(float);
  Walk walk;
  Stride2Conv conv;
  float* partials;  // [sample, part, channel, tap]

  AA_DEVICE void operator()() const {
    Share<T, V> share(walk);
    const View<T> x = share.input(conv.x), grad = share.input(conv.y);
    share.finish_loading();
    Lanes<float, V> sums[9] = {};  // `Walk::spread` gives a thread items of one channel only.
    share.for_each_item([&](const Item& item) {
      const auto correlate = [&](int row, const Lanes<float, V>(&patch)[3][3], bool inside) {
        const Lanes<float, V> g = load<V>(grad.of(item).at(row, item.column));
        if (inside) AA_EACH(tap, 9) sums[tap].add(g, patch[tap / 3][tap % 3]);
      };
      for_each_patch<V>(conv, x.of(item), share.sample, item, correlate);
    });
    float* const by_thread = reinterpret_cast<float*>(shared_memory() + walk.stage_bytes);
    AA_EACH(v, V)
    AA_EACH(tap, 9) by_thread[(v * 9 + tap) * kPitch + thread_index()] = sums[tap].at[v];
    sync_block();
    sum_threads(share, by_thread);
  }

  AA_DEVICE void sum_threads(const Share<T, V>& share, const float* by_thread) const {
    const int runs = walk.runs.value, items = walk.items_per_plane();
    const int64_t block = int64_t(share.sample) * walk.parts.value + share.part;
    float* const results = partials + (block * conv.x.channels + share.first_plane * runs * V) * 9;
    for (int i = thread_index(); i < share.planes * runs * V * 9; i += thread_count()) {
      int plane = i / (V * 9);
      const int run = walk.runs.split(plane);
      const int first = plane * items + modulo(run - share.first_item, runs);
      const int end = lesser((plane + 1) * items, thread_count());
      float total = 0;
      for (int thread = first; thread < end; thread += runs)
        total += by_thread[i % (V * 9) * kPitch + thread];
      results[i] = total;
    }
  }
};

template <class Body>
void with_type_and_lanes(const Stride2Conv& conv, Body body) {
  require(conv.groups == conv.x.channels && conv.groups == conv.y.channels,
          Stride2Conv::kUnsupported);
  with_narrow_type(conv.dtype, [&](auto type) {
    const bool runs = has_runs<decltype(type), kLanes>(conv.x, {conv.x.data, conv.y.data});
    with_lanes<kLanes>(runs, [&](auto lanes) { body(type, lanes); });
  });
}

template <template <class, int> class Kernel>
void run_walk(Context& context, const Stride2Conv& conv, int steps, int columns) {
  with_type_and_lanes(conv, [&](auto type, auto lanes) {
    Walk walk(context, conv.x, lanes, steps, columns);
    const Grid grid = walk.spread<decltype(type)>(context, {conv.x, conv.y});
    launch(context, grid, Kernel<decltype(type), decltype(lanes)::value>{walk, conv});
  });
}

}  // namespace

void depthwise(Context& context, const ConvParams& params) {
  run_walk<DepthwiseWalk>(context, Stride2Conv(params, 3), params.y.height, params.y.width);
}

void depthwise_input_grad(Context& context, const ConvParams& params) {
  const Stride2Conv conv = Stride2Conv::transposed(params, 3);
  run_walk<DepthwiseInputGradWalk>(context, conv, conv.transposed_steps(params.x.height),
                                   conv.transposed_steps(params.x.width));
}

void depthwise_weight_grad(Context& context, const ConvParams& params) {
  const Stride2Conv conv(params, 3);
  with_type_and_lanes(conv, [&](auto type, auto lanes) {
    using Kernel = DepthwiseWeightGradWalk<decltype(type), decltype(lanes)::value>;
    // Few channels and many positions per block leave few partial sums.
    Walk walk(context, conv.x, lanes, conv.y.height, conv.y.width, 16);
    const Grid grid = walk.spread<decltype(type)>(context, {conv.x, conv.y}, Kernel::kSumBytes);
    const int64_t outer = conv.x.batch * walk.parts.value, count = conv.x.channels * 9;
    float* const partials = context.scratch<float>(outer * count);
    launch(context, grid, Kernel{walk, conv, partials});
    sum_partials(context, {partials, outer, count, 1}, conv.dtype, conv.weight.data);
  });
}

}  // namespace aa::gpu
