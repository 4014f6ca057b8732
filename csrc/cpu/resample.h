// Applies a table along the rows of a map and another along its columns. Vectors always run across
// channels; planar maps are transposed on the way in and out, in registers.
#pragma once

#include "prefetch.h"
#include "table.h"
#include "view.h"

namespace aa::cpu {

// `terms(visit)` calls `visit(pointer, weight)` for each term of a sum of `length` values.
template <class D, class Terms>
AA_INLINE void weighted_sum(D* to, int64_t length, bool streams, Terms&& terms) {
  constexpr int L = kLanes<D>;
  for_each_block<D>(length, [&](int64_t at, auto vectors) AA_LAMBDA {
    Vec<D> sums[vectors] = {};
    terms([&](const auto* from, Sum<D> weight) AA_LAMBDA {
      from = opaque(from + at);
      AA_UNROLL
      for (int v = 0; v < vectors.value; ++v) sums[v] += weight * load(from + v * L);
    });
    store_block(to + at, sums, streams);
  });
}

// Holds one thread's scratch.
template <class R>
class Resampler {
 public:
  // Rows [begin, end) of the result go to the first rows of `to`. Planar to interleaved needs
  // pixels padded to whole vectors.
  template <class S, class D>
  void operator()(const View<S>& from, const View<D>& to, const Table& rows, int begin, int end,
                  const Table& cols);

  // Calls work through this; the first does it all, unless a pace is set.
  Lookahead ahead;

 private:
  template <class S>
  void planar_rows(const View<S>& from, const View<R>& to, const Table& rows, int begin, int count,
                   const Table& cols);
  template <class S, class D>
  void single_plane(const View<S>& from, const View<D>& to, const Table& rows, int begin, int end,
                    const Table& cols);
  template <class S, class D>
  void interleaved_row(const View<S>& from, const View<D>& to, Span<Term> terms, const Table& cols);

  Buffer<R> filtered_;  // after the pass along rows
  Buffer<R> lines_;     // of a single plane, likewise
  Buffer<R> result_;    // on its way to another layout
};

}  // namespace aa::cpu
