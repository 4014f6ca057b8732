// The register tile of the dense convolutions, and weights arranged for it.
#pragma once

#include <vector>

#include "runtime.h"

namespace aa::cpu {

constexpr int kTileRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kMostTileVectors = 4;  // 32 registers
#else
constexpr int kMostTileVectors = 2;
#endif

template <class R, int Vectors>
struct RegisterTile {
  static constexpr int L = kLanes<R>;
  static constexpr int kWidth = Vectors * L;

  Vec<R> sums[kTileRows][Vectors] = {};

  // Adds rows[r][offset(k)] * panel[k][:] to row r, for each k below `depth`.
  template <class Offset>
  AA_INLINE void multiply(const R* const (&rows)[kTileRows], const R* panel, int64_t depth,
                          Offset offset) {
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; ++k, panel += kWidth) {
      const int64_t at = offset(k);
      Vec<R> weights[Vectors];
      AA_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = load(panel + v * L);
      AA_UNROLL for (int row = 0; row < kTileRows; ++row) {
        const Vec<R> value = splat(rows[row][at]);
        AA_UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] += value * weights[v];
      }
    }
  }
};

// Calls `body(Constant<vectors>)`.
template <class Body>
void with_tile_vectors(int vectors, Body&& body) {
  if constexpr (kMostTileVectors == 4)
    if (vectors == 4) return body(Constant<4>{});
  vectors == 2 ? body(Constant<2>{}) : body(Constant<1>{});
}

// Output channels of one group that share a register tile.
struct Panel {
  int64_t output;
  int64_t count;
  int64_t input;  // the group's first channel
};

// Consecutive panels, whose sums are transformed and written together.
struct Chunk {
  int64_t first_panel, panels;
  int64_t output, outputs;
  int64_t input, inputs;
};

// A weight as [panel][tap][depth][width]. Transposed, its input channels are the outputs.
template <class R>
class PanelLayout {
  static constexpr int L = kLanes<R>;
  static constexpr int kChunkWidth = 64;

 public:
  PanelLayout(const ConvParams& params, bool transpose)
      : weight_(params.weight),
        transpose_(transpose),
        tap_cols_(params.conv.cols.width),
        taps_(params.conv.rows.width * tap_cols_),
        depth_((transpose ? params.y : params.x).channels / params.groups),
        per_group_((transpose ? params.x : params.y).channels / params.groups),
        vectors_(per_group_ <= L ? 1 : per_group_ <= 2 * L ? 2 : kMostTileVectors) {
    for (int64_t group = 0; group < params.groups; ++group)
      for (int64_t at = 0; at < per_group_; at += width())
        panels_.push_back({group * per_group_ + at, std::min(width(), per_group_ - at), group * depth_});
    const int64_t count = panels_.size();
    const int64_t step = even_part(count, kChunkWidth / std::min(width(), per_group_));
    for (int64_t at = 0; at < count; at += step) {
      const int64_t panels = std::min(step, count - at);
      const Panel &first = panels_[at], &last = panels_[at + panels - 1];
      chunks_.push_back({at, panels, first.output, last.output + last.count - first.output,
                         first.input, last.input + depth_ - first.input});
    }
  }

  int vectors() const { return vectors_; }
  int64_t width() const { return vectors_ * L; }
  int64_t depth() const { return depth_; }
  int64_t tap_size() const { return depth_ * width(); }
  int64_t panel_size() const { return taps_ * tap_size(); }
  int64_t size() const { return panels_.size() * panel_size(); }
  int64_t tap_offset(int row, int col) const { return (row * tap_cols_ + col) * tap_size(); }
  const Panel& panel(int64_t index) const { return panels_[index]; }
  const std::vector<Chunk>& chunks() const { return chunks_; }

  // Leaves room for a whole tile at the last panel, and is not a multiple of a cache way.
  int64_t sum_stride() const { return round_up(chunks_[0].outputs, L) + std::max<int64_t>(width(), 16); }

  // Calls `body(offset in the layout, first element of the weight, step, count)` for each vector.
  template <class T, class Body>
  void for_each_vector(Body body) const {
    const int64_t* const strides = weight_.strides;
    const int64_t by_output = strides[transpose_], by_depth = strides[!transpose_];
    parallel_for(panels_.size(), panel_size(), [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const Panel& panel = panels_[index];
        T* const origin = static_cast<T*>(weight_.data) +
                          (transpose_ ? panel.input * by_depth + panel.output % per_group_ * by_output
                                      : panel.output * by_output);
        for (int64_t k = 0; k < depth_; ++k)
          for (int row = 0; row < taps_ / tap_cols_; ++row)
            for (int col = 0; col < tap_cols_; ++col)
              for (int64_t at = 0; at < width(); at += L)
                body(index * panel_size() + tap_offset(row, col) + k * width() + at,
                     origin + k * by_depth + row * strides[2] + col * strides[3] + at * by_output,
                     by_output, panel.count - at);
      }
    });
  }

 private:
  Strided weight_;
  bool transpose_;
  int64_t tap_cols_, taps_, depth_, per_group_;
  int vectors_;
  std::vector<Panel> panels_;
  std::vector<Chunk> chunks_;
};

}  // namespace aa::cpu
