// Depthwise blur + convolution as one stencil, with the blur folded into the weights.
#pragma once

#include "../base/prefetch.h"
#include "../base/tiling.h"
#include "cache.h"
#include "plan.h"

namespace aa::cpu {

constexpr int64_t kStencilBandBytes = 96 * 1024;

// Evenly spaced outputs of a row that use the same kinds on evenly spaced inputs.
struct Run {
  int first, count, step, source_step;
  Span<Product> products;  // of the first output
};

// Runs are short, so that a pass over their channels stays within a few cache pages.
inline std::vector<Run> find_runs(const Products& cols, int step, int source_step, int longest) {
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

// Both axes' plans for one pass.
struct StencilPlans {
  FoldedPlan rows, cols;
  std::vector<std::vector<Run>> runs;  // by phase; they point into `cols`

  StencilPlans(const ConvParams& p, bool transpose, int longest_run)
      : rows(folded_plan(row_patches(p))), cols(folded_plan(col_patches(p))) {
    const int stride = total_col_stride(p);
    for (Products& products : rows.products)
      if (transpose) products = products.transposed();
    for (Products& products : cols.products) {
      if (transpose) products = products.transposed();
      runs.push_back(
          find_runs(products, transpose ? stride : 1, transpose ? 1 : stride, longest_run));
    }
  }
  StencilPlans(StencilPlans&&) = default;
};

// Those plans, cut into tasks. `from` and `to` are swapped for a transpose.
template <class T>
struct Stencil {
  using R = Accumulator<T>;
  static constexpr int L = kLanes<T>;

  FeatureMaps from, to;
  Phases phases;
  std::shared_ptr<const StencilPlans> plans;
  const FoldedPlan &rows = plans->rows, &cols = plans->cols;
  const std::vector<std::vector<Run>>& runs = plans->runs;
  Tiling tiling;
  bool in_place;  // whether vectors can run over the tensors as they are
  int64_t kind_stride;

  Stencil(const ConvParams& p, bool transpose, int longest_run)
      : from(transpose ? p.y : p.x),
        to(transpose ? p.x : p.y),
        phases(p.phase, p.conv),
        plans(cached_tables(p, {transpose, longest_run},
                            [&] { return StencilPlans(p, transpose, longest_run); })),
        tiling(to, 2 * L),
        in_place(to.channels_last && to.channels >= L),
        kind_stride(round_up(to.channels, L) | L) {
    const int64_t row_bytes = from.area() * round_up(tiling.group, L) * sizeof(R) / to.height + 1;
    tiling.limit_rows(std::max<int64_t>(kStencilBandBytes / row_bytes, in_place ? 1 : 12));
    tiling.share_among_threads();
  }

  int64_t kinds() const { return int64_t(rows.kinds.size()) * cols.kinds.size(); }
  int64_t row_kind_stride() const { return cols.kinds.size() * kind_stride; }
  const FeatureMaps& larger() const { return from.area() > to.area() ? from : to; }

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

  View<Accumulator<T>> read(const View<T>& from, const Products& products, const Tile& tile) {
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
  Buffer<Accumulator<T>> buffer_;
};

}  // namespace aa::cpu
