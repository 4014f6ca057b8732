#include "lanes.h"
#include "partials.h"

namespace aa::gpu {
namespace {

constexpr int kThreads = 256;

// A block sums one of the `slices` of the terms of `width` adjacent results, a power of 2.
template <class T>
struct SumPartials {
  static constexpr int kMaxThreads = kThreads;
  Partials partials;
  int width, slices;
  T* out;  // [slices, count]

  AA_DEVICE void operator()() const {
    const auto* terms = static_cast<const Accumulator<T>*>(partials.data);
    const int thread = thread_index(), depth = kThreads / width, slice = block_index() % slices;
    const int64_t result = int64_t(block_index() / slices) * width + thread % width;
    const int64_t end = result < partials.count ? partials.outer * partials.inner : 0;
    Accumulator<T> total = 0;
    for (int64_t term = slice * depth + thread / width; term < end; term += slices * depth) {
      const int64_t outer = partials.inner == 1 ? term : term / partials.inner;
      total += terms[(outer * (partials.count - 1) + result) * partials.inner + term];
    }
    auto* totals = reinterpret_cast<Accumulator<T>*>(shared_memory());
    totals[thread] = total;
    for (int half = kThreads / 2; half >= width; half /= 2) {
      sync_block();
      if (thread < half) totals[thread] += totals[thread + half];
    }
    if (thread < width && result < partials.count)
      out[slice * partials.count + result] = narrow<T>(totals[thread]);
  }
};

template <class T>
void run_sum(Context& context, const Partials& partials, T* out) {
  const int64_t terms = partials.outer * partials.inner;
  // Adjacent threads should read adjacent terms, and each should have a few.
  int width = 1;
  while (width < lesser(partials.count, kThreads) &&
         (width * partials.inner < 32 || terms * width < 8 * kThreads))
    width *= 2;
  const int64_t blocks = ceil_div(partials.count, width);
  const int slices = int(lesser(terms * width / (32 * kThreads), 1024 / blocks));
  constexpr int kBytes = kThreads * sizeof(Accumulator<T>);
  if (slices < 2)
    return launch(context, {blocks, kThreads, kBytes}, SumPartials<T>{partials, width, 1, out});
  Accumulator<T>* const sliced = context.scratch<Accumulator<T>>(slices * partials.count);
  launch(context, {blocks * slices, kThreads, kBytes},
         SumPartials<Accumulator<T>>{partials, width, slices, sliced});
  run_sum(context, {sliced, slices, partials.count, 1}, out);
}

}  // namespace

void sum_partials(Context& context, const Partials& partials, DType dtype, void* out) {
  with_type(dtype,
            [&](auto type) { run_sum(context, partials, static_cast<decltype(type)*>(out)); });
}

}  // namespace aa::gpu
