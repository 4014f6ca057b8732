// The signed power and its gradients.
#include <numeric>

#include "base/general.h"
#include "base/partials.h"
#include "power.h"

namespace aa::gpu {
namespace {

// The tensor as `rows` rows whose columns keep their exponents. A thread takes one run of columns
// in every `splits`-th row, so it loads its exponents once and sums their gradients in registers.
// Where a run has one exponent, it also takes every `span`-th run that shares it.
struct PowerPlan {
  int64_t rows, row_runs;
  bool uniform;
  int64_t inner_runs, span, columns, splits;

  PowerPlan(const PowerParams& params, int lanes, int steps) {
    const int64_t fold = rows_per_run(params, lanes);
    rows = params.outer / fold;
    row_runs = fold * params.count * params.inner / lanes;
    uniform = params.inner % lanes == 0;
    inner_runs = uniform ? params.inner / lanes : 1;
    const int64_t repeats = ceil_div<int64_t>(steps, lesser(rows, steps));
    span = lesser(inner_runs, round_up(ceil_div(inner_runs, repeats), 32));
    columns = row_runs / inner_runs * span;
    splits = ceil_div(rows, steps);
  }

  // How many of the outer rows make up a whole number of runs.
  static int rows_per_run(const PowerParams& params, int lanes) {
    return lanes / int(std::gcd<int64_t>(params.count * params.inner, lanes));
  }
};

template <class T, int V, bool Backward>
struct PowerRuns {
  static constexpr int kMaxThreads = kGeneralThreads;
  using Values = Lanes<Accumulator<T>, V>;
  PowerParams params;
  PowerPlan plan;
  Accumulator<T>* partials;  // per thread, one if the plan is uniform and else `V`

  AA_DEVICE void operator()() const {
    for_each_index(plan.splits * plan.columns, [&](int64_t index) {
      const int64_t split = index / plan.columns, column = index - split * plan.columns;
      const int64_t group = column / plan.span, first = column - group * plan.span;
      const Values exponents = exponents_from(group * plan.inner_runs * V);
      Values sums{};
      AA_NO_UNROLL for (int64_t row = split; row < plan.rows; row += plan.splits)
          AA_NO_UNROLL for (int64_t run = first; run < plan.inner_runs; run += plan.span)
              apply((row * plan.row_runs + group * plan.inner_runs + run) * V, exponents, sums);
      if constexpr (Backward) {
        if (plan.uniform) {
          AA_EACH(v, V - 1) sums.at[0] += sums.at[v + 1];
          partials[index] = sums.at[0];
        } else {
          AA_EACH(v, V) partials[index * V + v] = sums.at[v];
        }
      }
    });
  }

  AA_DEVICE Values exponents_from(int64_t offset) const {
    int64_t within = offset % params.inner, which = offset / params.inner % params.count;
    Values exponents;
    AA_EACH(v, V) {
      exponents.at[v] = static_cast<const Accumulator<T>*>(params.exponent)[which];
      if (++within == params.inner) within = 0, which = which + 1 == params.count ? 0 : which + 1;
    }
    return exponents;
  }

  AA_DEVICE void apply(int64_t offset, const Values& exponents, Values& sums) const {
    const Values x = load<V>(static_cast<const T*>(params.x) + offset);
    T* const y = static_cast<T*>(params.y) + offset;
    Values result;
    if constexpr (Backward) result = load<V>(y);
    AA_EACH(v, V) {
      const Power<T> power(x.at[v], exponents.at[v]);
      if constexpr (Backward) {
        sums.at[v] += result.at[v] * power.by_exponent();
        result.at[v] *= power.by_base() + Accumulator<T>(params.residual);
      } else {
        result.at[v] = params.residual ? power.value() + x.at[v] : power.value();
      }
    }
    store(Backward ? static_cast<T*>(params.grad_x) + offset : y, result);
  }
};

template <class T, int V, bool Backward>
void run_power(Context& context, const PowerParams& params) {
  // Longer runs of rows leave the backward pass fewer partial sums.
  const PowerPlan plan(params, V, context.tuning.power_steps * (Backward ? 2 : 1));
  const int64_t threads = plan.splits * plan.columns, terms = threads * (plan.uniform ? 1 : V);
  Accumulator<T>* const partials = Backward ? context.scratch<Accumulator<T>>(terms) : nullptr;
  launch(context, flat_grid(threads), PowerRuns<T, V, Backward>{params, plan, partials});
  if (!Backward) return;
  const int64_t inner = plan.uniform ? plan.span : params.inner;
  sum_partials(context, {partials, terms / inner / params.count, params.count, inner},
               sizeof(T) == 8 ? DType::float64 : DType::float32, params.grad_exponent);
}

template <bool Backward>
void dispatch_power(Context& context, const PowerParams& params) {
  with_type(params.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int kLanes = sizeof(T) == 8 ? 1 : kFullLanes<T>;  // Arithmetic bounds float64.
    const bool runs = params.outer % PowerPlan::rows_per_run(params, kLanes) == 0 &&
                      are_aligned(16, {params.x, params.y, params.grad_x});
    with_lanes<kLanes>(
        runs, [&](auto v) { run_power<T, decltype(v)::value, Backward>(context, params); });
  });
}

}  // namespace

void power(Context& context, const PowerParams& params) { dispatch_power<false>(context, params); }

void power_backward(Context& context, const PowerParams& params) {
  dispatch_power<true>(context, params);
}

}  // namespace aa::gpu
