// The choice of the component with the largest norm, and its gather.
//
// Blurs and norms are taken in float64, where no input overflows or cancels early. How a sample is
// divided among threads depends on its own shape only, so the batch cannot change its choice.
#include "base/band.h"
#include "base/blurred_rows.h"

namespace aa::gpu {
namespace {

constexpr int kMaxWarps = 16;

AA_DEVICE double merge(Norm norm, double a, double b) {
  return norm == Norm::max ? max_or_nan(a, b) : a + b;
}

template <int V>
AA_DEVICE void accumulate(Norm norm, double& total, const Lanes<double, V>& values) {
  if (norm == Norm::two) {
    AA_EACH(v, V) total += values.at[v] * values.at[v];
  } else {
    AA_EACH(v, V) total = merge(norm, total, fabs(values.at[v]));
  }
}

// Whether a later component takes the place of the best so far.
AA_DEVICE bool displaces(double norm, double best) { return best == best && !(norm <= best); }

AA_DEVICE double merge_warp(Norm norm, double total) {
  AA_NO_UNROLL for (int mask = 16; mask; mask /= 2) total =
      merge(norm, total, shuffle_xor(total, mask));
  return total;
}

// Thread `c` of the first `Count` gets the block's total of `totals[c]`.
template <int Count>
AA_DEVICE double merge_block(Norm norm, const double (&totals)[Count], double* by_warp) {
  const int thread = thread_index();
  AA_EACH(c, Count) {
    const double total = merge_warp(norm, totals[c]);
    if (thread % 32 == 0) by_warp[thread / 32 * Count + c] = total;
  }
  sync_block();
  double total = 0;
  if (thread < Count)
    AA_NO_UNROLL for (int warp = 0; warp < thread_count() / 32; ++warp) total =
        merge(norm, total, by_warp[warp * Count + thread]);
  return total;
}

struct Exchange {
  double by_warp[kMaxWarps * 4], of_block[4], of_sample[4];
};

// Stride 2. Without `partials`, a cluster holds one sample and finishes it: the gather reads the
// staged planes, or in channels_last what the norms have just brought into the L2 cache.
template <class T, int V, int Taps>
struct PolyphaseWalk {
  static constexpr int kMaxThreads = 32 * kMaxWarps, kMinBlocks = 1;
  using B = Band<1, 2, Taps>;
  Walk walk;
  PolyphaseParams params;
  SmallBlur<double, Taps> blur;
  Bands<B> bands;
  double* partials;  // [sample, block, component]

  AA_DEVICE void operator()() const {
    Share<T, V> share(walk);
    const View<T> x = share.input(params.x);
    share.finish_loading();
    double totals[4] = {};
    share.for_each_item([&](const Item& item) {
      BlurredRows<T, double, V, Taps, 2> rows(blur, x.of(item), 2 * item.first_step,
                                              2 * item.column);
      AA_NO_UNROLL for (int step = item.first_step; step < item.end_step; ++step) {
        Lanes<double, V> values[2][2];
        rows.next(values);
        AA_EACH(c, 4) accumulate(params.norm, totals[c], values[c / 2][c % 2]);
      }
    });
    Exchange& exchange = *reinterpret_cast<Exchange*>(shared_memory() + walk.stage_bytes);
    const double total = merge_block(params.norm, totals, exchange.by_warp);
    if (partials) {
      if (thread_index() < 4) partials[int64_t(block_index()) * 4 + thread_index()] = total;
      return;
    }
    const Phase phase = agree(exchange, total);
    if (block_index() % walk.blocks_per_sample() == 0 && thread_index() < 2)
      params.phase[2 * int64_t(share.sample) + thread_index()] =
          thread_index() ? phase.col : phase.row;
    if (!params.y.data) return;
    const View<T> y = share.in_place(params.y);
    share.for_each_item([&](const Item& item) {
      const PlainRows<T, V, B, B> source(x.of(item), bands, phase, item.column);
      write_band<V>(bands, source, phase, item, y.of(item), params.y);
    });
  }

  AA_DEVICE Phase agree(Exchange& exchange, double total) const {
    const int thread = thread_index(), blocks = walk.blocks_per_sample();
    if (blocks > 1) {
      if (thread < 4) exchange.of_block[thread] = total;
      sync_cluster();
      total = 0;
      if (thread < 4)
        AA_NO_UNROLL for (int rank = 0; rank < blocks; ++rank) total =
            merge(params.norm, total, *in_block(&exchange.of_block[thread], rank));
    }
    if (thread < 4) exchange.of_sample[thread] = total;
    // No block may end while another reads its shared memory.
    if (blocks > 1) sync_cluster();
    else sync_block();
    int best = 0;
    AA_EACH(c, 4) if (displaces(exchange.of_sample[c], exchange.of_sample[best])) best = c;
    return {best / 2, best % 2};
  }
};

// Any stride and filter. A block takes one of the `parts` of one component at a time.
template <class T>
struct NormsGeneral {
  static constexpr int kMaxThreads = kGeneralThreads;
  FeatureMaps x, y;
  Norm norm;
  GeneralFilter<double> filter;
  int parts, components;
  double* partials;  // [sample, part, component]

  AA_DEVICE void operator()() const {
    const int64_t jobs = x.batch * parts * components, step = int64_t(parts) * thread_count();
    for (int64_t job = block_index(); job < jobs; job += block_count()) {
      const int component = int(job % components), part = int(job / components % parts);
      const Phase phase{component / filter.cols.period, component % filter.cols.period};
      double totals[1] = {};
      for (int64_t i = part * thread_count() + thread_index(); i < y.sample_size(); i += step) {
        const Place place(y, i);
        const Plane<T> plane(x, job / components / parts, place.channel);
        const auto sample = [&](int i, int j) { return load<1, T, double>(plane.at(i, j)); };
        accumulate(norm, totals[0], filter.apply<1>(place.row, place.col, phase, sample));
      }
      const double total = merge_block(norm, totals, reinterpret_cast<double*>(shared_memory()));
      if (thread_index() == 0) partials[job] = total;
      sync_block();
    }
  }
};

// One warp per sample.
struct ChoosePhase {
  static constexpr int kMaxThreads = 32;
  PolyphaseParams params;
  int parts;
  const double* partials;

  AA_DEVICE void operator()() const {
    const int period = params.filter.cols.period, components = params.filter.rows.period * period;
    for (int64_t sample = block_index(); sample < params.x.batch; sample += block_count()) {
      int best = 0;
      double best_total = -1;
      for (int c = 0; c < components; ++c) {
        double total = 0;
        for (int part = thread_index(); part < parts; part += 32)
          total = merge(params.norm, total, partials[(sample * parts + part) * components + c]);
        total = merge_warp(params.norm, total);
        if (displaces(total, best_total)) best = c, best_total = total;
      }
      if (thread_index() < 2)
        params.phase[2 * sample + thread_index()] = thread_index() ? best % period : best / period;
    }
  }
};

void choose_and_gather(Context& context, const PolyphaseParams& params, int parts,
                       const double* partials) {
  launch(context, {lesser(params.x.batch, kMaxInt), 32}, ChoosePhase{params, parts, partials});
  if (params.y.data) blur(context, {params.dtype, params.x, params.y, params.phase, params.filter});
}

// Gives each sample to one cluster, unless it would not fit the cluster's shared memory.
template <class T>
bool fit_cluster(const Context& context, const FeatureMaps& x, Walk& walk) {
  const int most = lesser(context.tuning.cluster, context.gpu.cluster_blocks);
  const int limit = context.gpu.shared_bytes - int(sizeof(Exchange));
  const int64_t bytes = x.sample_size() * sizeof(T);
  int blocks = 1;
  while (2 * blocks <= most && bytes > int64_t(blocks) * context.tuning.cluster_kib * 1024)
    blocks *= 2;
  if (most == 0 || bytes > int64_t(blocks) * limit) return false;
  walk.share_out(x.channels_last ? 1 : blocks, x.channels_last ? blocks : 1);
  return x.channels_last || walk.stage<T>({x}, limit);
}

template <class T, int V, int Taps>
void run_walk(Context& context, const PolyphaseParams& params) {
  using Kernel = PolyphaseWalk<T, V, Taps>;
  const Filter& filter = params.filter;
  Kernel kernel{Walk(context, params.x, V, filter.rows.out, filter.cols.out),
                params,
                SmallBlur<double, Taps>(filter),
                {},
                nullptr};
  Walk& walk = kernel.walk;
  if (kernel.bands.set_filter(filter, true) && fit_cluster<T>(context, params.x, walk)) {
    Grid grid = walk.grid(params.x.batch, Kernel::kMaxThreads, sizeof(Exchange));
    grid.cluster = walk.blocks_per_sample();
    return launch(context, grid, kernel);
  }
  const Grid grid = walk.spread<T>(context, {params.x}, sizeof(Exchange));
  kernel.partials = context.scratch<double>(grid.blocks * 4);
  launch(context, grid, kernel);
  choose_and_gather(context, params, walk.blocks_per_sample(), kernel.partials);
}

template <int Taps>
bool try_walk(Context& context, const PolyphaseParams& params) {
  const Filter& filter = params.filter;
  if (!can_walk(context, params.dtype, params.x, params.x) ||
      !SmallBlur<double, Taps>::describes(filter))
    return false;
  for (const Axis& axis : {filter.rows, filter.cols})
    if (axis.stride != 2 || (axis.size % 2 && filter.mode != Mode::circular)) return false;
  with_narrow_type(params.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int kLanes = Taps == 1 ? kFullLanes<T> : 2;  // A window of doubles is large.
    with_lanes<kLanes>(has_runs<T, kLanes>(params.x, {params.x.data, params.y.data}),
                       [&](auto v) { run_walk<T, decltype(v)::value, Taps>(context, params); });
  });
  return true;
}

}  // namespace

void polyphase(Context& context, const PolyphaseParams& params) {
  if (try_walk<1>(context, params) || try_walk<3>(context, params)) return;
  const Filter& filter = params.filter;
  FeatureMaps y = params.x;
  y.height = filter.rows.out, y.width = filter.cols.out;
  const int parts = int(lesser(ceil_div(y.sample_size(), 16 * kGeneralThreads), 1024));
  const int components = filter.rows.period * filter.cols.period;
  const int64_t jobs = y.batch * parts * components;
  double* const partials = context.scratch<double>(jobs);
  with_type(params.dtype, [&](auto type) {
    launch(context, {lesser(jobs, kMaxInt), kGeneralThreads, kMaxWarps * sizeof(double)},
           NormsGeneral<decltype(type)>{
               params.x, y, params.norm, {context, filter}, parts, components, partials});
  });
  choose_and_gather(context, params, parts, partials);
}

}  // namespace aa::gpu
