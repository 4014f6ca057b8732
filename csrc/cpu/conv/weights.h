// The weights of a dense convolution under each pair of kinds, arranged for the register tile.
#pragma once

#include "blocks.h"

namespace aa::cpu {

template <class R>
struct PanelWeights {
  const R* first;  // of the chunk
  int64_t stride;
};

// Work is done ahead, and shared by the threads, only if several blocks will use it and the result
// stays in cache. Transformed weights cannot outlive a call: nothing tells when the weight changes.
template <class T>
class TransformedWeights {
  using R = Accumulator<T>;
  static constexpr int64_t kMostKeptBytes = 6 << 20;

 public:
  TransformedWeights(const PanelLayout<R>& layout, const Blocks& blocks)
      : layout_(layout), rows_(blocks[0].rows.kinds), cols_(blocks.cols().kinds) {
    if (blocks.count() <= thread_count()) return;
    R* const packed = packed_.reserve(layout.size());
    parallel_for(layout.panels(), layout.panel_size(), [&](int64_t begin, int64_t end) {
      layout.template pack<T>(begin, end, packed + begin * layout.panel_size());
    });
    const int64_t kinds = int64_t(rows_.size()) * cols_.size();
    const int64_t size = kinds * layout.panels() * layout.tap_size();
    if (size == layout.size() || size * sizeof(R) > kMostKeptBytes) return;
    kept_.reserve(size);
    parallel_for(kinds, size / kinds, [&](int64_t begin, int64_t end) {
      for (int64_t kind = begin; kind < end; ++kind) {
        const int row = int(kind / cols_.size()), col = int(kind % cols_.size());
        if (!is_tap(row, col)) combine(row, col, packed, layout.panels(), kept(row, col, 0));
      }
    });
  }

  // A chunk's packed taps, in `scratch` unless they are shared.
  const R* taps(const Chunk& chunk, Buffer<R>& scratch) const {
    if (packed_.data()) return packed_.data() + chunk.first_panel * layout_.panel_size();
    R* const packed = scratch.reserve(chunk.panels * layout_.panel_size());
    layout_.template pack<T>(chunk.first_panel, chunk.first_panel + chunk.panels, packed);
    return packed;
  }

  // `spare` has room for one tap of the chunk.
  PanelWeights<R> get(int row, int col, const Chunk& chunk, const R* taps, R* spare) const {
    if (is_tap(row, col))
      return {taps + layout_.tap_offset(rows_[row][0].index, cols_[col][0].index),
              layout_.panel_size()};
    if (kept_.data()) return {kept(row, col, chunk.first_panel), layout_.tap_size()};
    combine(row, col, taps, chunk.panels, spare);
    return {spare, layout_.tap_size()};
  }

 private:
  bool is_tap(int row, int col) const {
    return rows_[row].size() * cols_[col].size() == 1 &&
           rows_[row][0].wide * cols_[col][0].wide == 1;
  }

  R* kept(int row, int col, int64_t panel) const {
    return kept_.data() +
           ((row * cols_.size() + col) * layout_.panels() + panel) * layout_.tap_size();
  }

  void combine(int row, int col, const R* taps, int64_t panels, R* to) const {
    const int64_t size = layout_.tap_size();
    for (int64_t panel = 0; panel < panels; ++panel, taps += layout_.panel_size(), to += size) {
      weighted_sum(to, size, false, [&](auto&& visit) AA_LAMBDA {
        for (const Term& down : rows_[row])
          for (const Term& across : cols_[col])
            visit(taps + layout_.tap_offset(down.index, across.index),
                  down.weight<R>() * across.weight<R>());
      });
    }
  }

  const PanelLayout<R>& layout_;
  const Table& rows_;
  const Table& cols_;
  Buffer<R> packed_, kept_;
};

}  // namespace aa::cpu
