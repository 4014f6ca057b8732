// The separable filter and its transpose.
#include "base/band.h"

namespace aa::gpu {
namespace {

template <class T, int V, class B>
struct BlurWalk {
  static constexpr int kMaxThreads = kWalkThreads;
  Walk walk;
  FeatureMaps from, to;
  const int64_t* phases;
  Bands<B> bands;

  AA_DEVICE void operator()() const {
    Share<T, V> share(walk);
    const View<T> x = share.input(from), y = share.output(to);
    const Phase phase = parity(phases, share.sample);
    share.finish_loading();
    share.for_each_item([&](const Item& item) {
      const PlainRows<T, V, B, B> source(x.of(item), bands, phase, item.column);
      write_band<V>(bands, source, phase, item, y.of(item), to);
    });
    share.flush(y, to);
  }
};

template <class T, int V, bool Transposed>
struct BlurGeneral {
  static constexpr int kMaxThreads = kGeneralThreads, kMinBlocks = 1;
  FeatureMaps from, to;
  const int64_t* phases;
  GeneralFilter<Accumulator<T>> filter;

  AA_DEVICE void operator()() const {
    for_each_index(size_of(to) / V, [&](int64_t index) {
      const Place place(to, index * V);
      const Plane<T> plane(from, place.sample, place.channel);
      const Phase phase = phase_of(phases, place.sample, filter);
      T* const result = static_cast<T*>(to.data) + index * V;
      if constexpr (Transposed) {
        store(result, filter.template transpose<V>(place.row, place.col, phase, plane));
      } else {
        const auto sample = [&](int row, int col) { return load<V>(plane.at(row, col)); };
        store(result, filter.template apply<V>(place.row, place.col, phase, sample));
      }
    });
  }
};

template <class T, class Body>
void with_full_lanes(const BlurParams& params, Body body) {
  with_lanes<kFullLanes<T>>(has_runs<T, kFullLanes<T>>(params.x, {params.x.data, params.y.data}),
                            body);
}

template <class B>
bool try_walk(Context& context, const BlurParams& params, bool transposed) {
  if (!can_walk(context, params.dtype, params.x, params.y)) return false;
  Bands<B> bands;
  const bool phased = params.phase != nullptr;
  if (!(transposed ? bands.set_transpose(params.filter, phased)
                   : bands.set_filter(params.filter, phased)))
    return false;
  const FeatureMaps &from = transposed ? params.y : params.x,
                    &to = transposed ? params.x : params.y;
  with_narrow_type(params.dtype, [&](auto type) {
    using T = decltype(type);
    with_full_lanes<T>(params, [&](auto lanes) {
      Walk walk(context, from, lanes, bands.rows.steps(), bands.cols.steps());
      const Grid grid = walk.spread<T>(context, {from, to});
      using Kernel = BlurWalk<T, decltype(lanes)::value, B>;
      launch(context, grid, Kernel{walk, from, to, params.phase, bands});
    });
  });
  return true;
}

template <bool Transposed>
void run_general(Context& context, const BlurParams& params) {
  const FeatureMaps &from = Transposed ? params.y : params.x,
                    &to = Transposed ? params.x : params.y;
  with_type(params.dtype, [&](auto type) {
    using T = decltype(type);
    with_full_lanes<T>(params, [&](auto lanes) {
      using Kernel = BlurGeneral<T, decltype(lanes)::value, Transposed>;
      launch(context, flat_grid(size_of(to) / lanes),
             Kernel{from, to, params.phase, {context, params.filter}});
    });
  });
}

}  // namespace

void blur(Context& context, const BlurParams& params) {
  if (try_walk<Band<1, 2, 1>>(context, params, false)) return;
  if (try_walk<Band<1, 2, 3>>(context, params, false)) return;
  if (try_walk<Band<1, 2, 5>>(context, params, false)) return;
  if (try_walk<Band<1, 1, 3>>(context, params, false)) return;
  run_general<false>(context, params);
}

void blur_transpose(Context& context, const BlurParams& params) {
  if (try_walk<Band<2, 1, 2>>(context, params, true)) return;
  if (try_walk<Band<2, 1, 3>>(context, params, true)) return;
  if (try_walk<Band<1, 1, 3>>(context, params, true)) return;
  run_general<true>(context, params);
}

}  // namespace aa::gpu
