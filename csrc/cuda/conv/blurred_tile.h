// Sixteen blurred channels of a tile, as [octet][plane][cell]. The cell of an output holds the 2x2
// blurred pixels that end at its centre, one in each plane; a 1x1 convolution keeps only the last.
// The input comes through cells of the same kind that start one pixel earlier. Along one axis:
//
//   pixel          -2  -1   0   1   2   3
//   input cell      0   0   1   1   2   2
//   blurred cell        0   0   1   1       so output 0 reads cell 0, and the first plane of cell 1
//
// A thread blurs one octet of a pair of cells, one above the other. The blocks of a cluster can
// share a tile: each loads and blurs its part of the pairs, and writes them to all.
#pragma once

#include "tile.h"

namespace aa::gpu {

constexpr int kMaxPairs = kTileThreads / 2, kMaxSharers = 4;

template <class T, int Width>
class BlurredTile {
 public:
  static constexpr int kPlanes = Width == 3 ? 4 : 1;
  static constexpr int kOctetStride = kPlanes * kCellStride, kSize = 2 * kOctetStride;

  // What a thread does with every 16 channels of one tile.
  struct Job {
    const T* sample;  // the tile's first
    int inputs;       // cells that its block loads
    int from, to;     // its octets in the input and the result; negative if it has none
    uint32_t kept;    // bit 2p + q is 0 where a result is the convolution's zero padding
  };

  CellGrid cells;
  int sharers;

  BlurredTile(const FeatureMaps& x, const TileShape& shape, int sharers = 1)
      : cells(shape.cells(1)),
        sharers(sharers),
        x_(x),
        inputs_(shape.cells(2)),
        pairs_{shape.cols + 1, shape.rows / 2 + 1, pair_count(shape)},
        share_(kMaxPairs / sharers) {
    for (int rank = 0; rank < sharers; ++rank) stride_ = greater(stride_, input_count(rank));
    stride_ |= 1;  // An odd stride spreads the two octets over the banks.
  }

  static int pair_count(const TileShape& shape) {
    return shape.samples * (shape.rows / 2 + 1) * (shape.cols + 1);
  }

  // Of the input, and of its table of offsets.
  AA_INLINE int input_size() const { return 8 * stride_; }
  AA_INLINE int table_size() const { return stride_; }

  // From an output's cell to the blurred pixel that `tap` reads.
  AA_DEVICE int distance(int tap) const {
    const int i = tap / Width, j = tap % Width;
    return (i % 2 * 2 + j % 2) * kCellStride + i / 2 * cells.pitch.value + j / 2;
  }

  // Also fills `table`, for use after a barrier, with the offsets of each input cell's pixels.
  AA_DEVICE Job plan(const Stride2Conv& conv, const Cell& origin, int rank, Quad* table) const {
    Job job{x_.start_of(origin.sample, 0), input_count(rank), -1, -1, 0};
    const int first = first_input(rank);
    AA_NO_UNROLL for (int index = thread_index(); index < job.inputs; index += kTileThreads) {
      const Cell cell = origin + inputs_.at(first + index);
      const Phase phase = phase_at(conv, cell);
      int rows[2], cols[2];
      AA_EACH(i, 2) {
        rows[i] = border(2 * cell.row + phase.row - 2 + i, x_.height, conv.blur.mode);
        cols[i] = border(2 * cell.col + phase.col - 2 + i, x_.width, conv.blur.mode);
      }
      Quad offsets;
      AA_EACH(plane, 4)
      offsets.at[plane] =
          x_.offset_of({cell.sample, rows[plane / 2], cols[plane % 2]}, origin.sample);
      write(table + index, offsets);
    }
    int octet = thread_index();
    const int pair = rank * share_.value + share_.split(octet);
    if (octet >= 2 || pair >= pairs_.count) return job;
    const Cell local = top_of(pair), cell = origin + local;
    const Phase phase = phase_at(conv, cell);
    const int top = 2 * cell.row + phase.row - 1, left = 2 * cell.col + phase.col - 1;
    job.from = octet * 4 * stride_ + inputs_.index_of(local) - first;
    job.to = octet * kOctetStride + cells.index_of(local);
    AA_EACH(p, 4)
    AA_EACH(q, 2)
    job.kept |= uint32_t(conv.has_row(top + p) && conv.has_col(left + q)) << (2 * p + q);
    return job;
  }

  template <bool Whole = false>
  AA_DEVICE void start_loading(const Job& job, const Quad* table, int first_channel,
                               Quad* input) const {
    const int octet = thread_index() % 2, channel = first_channel + 8 * octet;
    const T* const start = opaque(job.sample + (channel < int(x_.channels) ? channel : 0) *
                                                   (Whole ? 1 : x_.channel_stride()));
    input = opaque_shared(input + octet * 4 * stride_);
    AA_NO_UNROLL for (int index = thread_index() / 2; index < job.inputs;
                      index += kTileThreads / 2) {
      const Quad offsets = read<4>(table + index);
      AA_EACH(plane, 4)
      x_.template start_loading<Whole>(input + plane * stride_ + index, start,
                                       int(offsets.at[plane]), channel);
    }
  }

  // If `blurred` has been `Cleared` for this job, its padding is left alone.
  template <bool Shared = false, bool Cleared = false>
  AA_DEVICE void blur(const Stride2Conv& conv, const Job& job, const Quad* input,
                      Quad* blurred) const {
    if (job.from < 0) return;
    constexpr int kTargets = Shared ? kMaxSharers : 1;
    Quad* targets[kTargets] = {opaque_shared(blurred + job.to)};
    if constexpr (Shared)
      AA_EACH(rank, kTargets) targets[rank] = in_block(blurred + job.to, rank & (sharers - 1));
    input = opaque_shared(input + job.from);
    const auto read = [&](int i, int j) {
      const int plane = i % 2 * 2 + j % 2;
      return load_octet<T>(input + plane * stride_ + i / 2 * inputs_.pitch.value + j / 2);
    };
    blur_cells<2>(conv.blur, read, [&](int p, int q, const Octet& values) {
      const int plane = p % 2 * 2 + q - (4 - kPlanes);
      const bool is_kept = job.kept >> (2 * p + q) & 1;
      if (plane < 0) return;
      Quad octet;
      AA_EACH(w, 4) {
        const uint32_t pair = narrow_pair<T>(values.at[2 * w], values.at[2 * w + 1]);
        octet.at[w] = Cleared || is_kept ? pair : 0;
      }
      const int offset = plane * kCellStride + p / 2 * cells.pitch.value;
      AA_EACH(rank, kTargets)
      if ((rank < 2 || rank < sharers) && (is_kept || !Cleared))
        write(targets[rank] + offset, octet);
    });
  }

 private:
  // With an odd number of rows of cells, the last pair overlaps the one above.
  AA_INLINE Cell top_of(int pair) const {
    const Cell at = pairs_.at(pair);
    return {at.sample, lesser(2 * at.row, cells.height.value - 2), at.col};
  }

  AA_INLINE int first_input(int rank) const {
    return inputs_.index_of(top_of(rank * share_.value));
  }

  AA_INLINE int input_count(int rank) const {
    const int last = lesser((rank + 1) * share_.value, pairs_.count) - 1;
    if (last < rank * share_.value) return 0;
    return inputs_.index_of(top_of(last)) + 2 * inputs_.pitch.value + 2 - first_input(rank);
  }

  Octets<T> x_;
  CellGrid inputs_, pairs_;
  Divisor share_;  // pairs for each block
  int stride_ = 0;
};

}  // namespace aa::gpu
