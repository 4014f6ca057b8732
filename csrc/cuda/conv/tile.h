// Tiles of a dense convolution. A tile covers a rectangle of outputs in one or more samples, and
// keeps a cell for each output and for a halo below and to the right. Cells are numbered row by
// row, so a tap of the convolution is a constant distance in cells, as tensor cores need. Products
// at halo cells mean nothing and are dropped.
//
// The unit of memory is an octet: 8 channels of half precision, in 16 bytes.
#pragma once

#include "../base/general.h"
#include "stride2.h"

namespace aa::gpu {

constexpr int kTileThreads = 256, kTileCells = 256, kMaxPitch = 32;
constexpr int kCellStride = 296;  // A tap reads up to a row and a cell past the last.

using Octet = Lanes<float, 8>;

struct Cell {
  int sample, row, col;
};

struct CellGrid {
  Divisor pitch, height;
  int count;

  AA_INLINE Cell at(int index) const {
    const int col = pitch.split(index), row = height.split(index);
    return {index, row, col};
  }

  AA_INLINE int index_of(const Cell& cell) const {
    return (cell.sample * height.value + cell.row) * pitch.value + cell.col;
  }
};

struct TileShape {
  int samples, rows, cols;

  int cell_count(int halo) const { return samples * (rows + halo) * (cols + halo); }
  CellGrid cells(int halo) const { return {cols + halo, rows + halo, cell_count(halo)}; }
};

class TileGrid : public TileShape {
 public:
  int count;

  // The fewest tiles over maps of this size whose shared memory, `bytes(shape)`, fits a block.
  template <class Bytes>
  TileGrid(const Context& context, const ConvParams& params, int height, int width, int halo,
           Bytes bytes)
      : batch_(params.x.batch), height_(height), width_(width) {
    // Offsets within a tile are ints.
    const int64_t samples = kMaxInt / greater(params.x.sample_size(), params.y.sample_size());
    for (int cells = context.tuning.tile_cells;; cells -= 8) {
      require(cells >= 16, "aa_kernels: the GPU has too little shared memory");
      choose(cells, halo, lesser(batch_, samples));
      if (bytes(*this) <= context.gpu.shared_bytes) break;
    }
    require(tiles(*this) <= kMaxInt, "aa_kernels: the convolution has too many tiles");
    count = int(tiles(*this));
    down_ = ceil_div(height, rows), across_ = ceil_div(width, cols);
  }

  AA_DEVICE Cell origin(int tile) const {
    const int col = across_.split(tile), row = down_.split(tile);
    return {tile * samples, row * rows, col * cols};
  }

  // Whether `cell` is an output of the tile at `origin`.
  AA_DEVICE bool holds(const Cell& origin, const Cell& cell) const {
    return cell.sample < samples && cell.row < rows && cell.col < cols &&
           origin.sample + cell.sample < batch_ && origin.row + cell.row < height_ &&
           origin.col + cell.col < width_;
  }

 private:
  int64_t tiles(const TileShape& shape) const {
    return ceil_div(batch_, shape.samples) * ceil_div(height_, shape.rows) *
           ceil_div(width_, shape.cols);
  }

  void choose(int cells, int halo, int64_t most_samples) {
    TileShape& best = *this;
    best = {1, 1, 1};
    for (int wide = 1; wide <= lesser(width_, kMaxPitch - halo); ++wide) {
      const int lines = cells / (wide + halo);
      if (lines <= halo) break;
      const int tall = ceil_div(height_, ceil_div(height_, lines - halo));
      const TileShape shape{int(lesser(most_samples, lines / (tall + halo))), tall, wide};
      const int64_t saved = tiles(best) - tiles(shape);
      if (saved > 0 || (saved == 0 && shape.cell_count(halo) < best.cell_count(halo))) best = shape;
    }
  }

  int64_t batch_;
  int height_, width_;
  Divisor down_, across_;
};

AA_DEVICE Cell operator+(const Cell& a, const Cell& b) {
  return {a.sample + b.sample, a.row + b.row, a.col + b.col};
}

// The phase of a cell's sample. Tiles may reach past the batch.
AA_DEVICE Phase phase_at(const Stride2Conv& conv, const Cell& cell) {
  return parity(conv.phase, lesser<int64_t>(cell.sample, conv.x.batch - 1));
}

// False where a phase takes an output into the zero padding.
AA_DEVICE bool is_inside(const Stride2Conv& conv, const Cell& output) {
  const Phase phase = phase_at(conv, output);
  return conv.has_row(2 * output.row + phase.row) && conv.has_col(2 * output.col + phase.col);
}

// A tensor read and written by octets, in any layout. Channels past the last read as 0.
template <class T>
struct Octets : FeatureMaps {
  bool whole;  // whether an octet is one aligned access

  Octets(const FeatureMaps& maps) : FeatureMaps(maps), whole(has_runs<T, 8>(maps, {maps.data})) {}

  // From the start of sample `first`. Negative if `pixel` is kOutside or past the batch.
  AA_DEVICE int offset_of(const Cell& pixel, int first) const {
    if (pixel.sample >= batch || pixel.row == kOutside || pixel.col == kOutside) return -1;
    return (pixel.sample - first) * int(sample_size()) + place_of(pixel);
  }

  AA_DEVICE T* start_of(int sample, int channel) const {
    return static_cast<T*>(data) + sample * sample_size() + channel * channel_stride();
  }

  // The octet of `channel` at an offset from its `start_of`. A negative one reads as 0.
  template <bool Whole = false>
  AA_DEVICE void start_loading(Quad* to, const T* start, int offset, int channel) const {
    const bool keep = offset >= 0 && channel < int(channels);
    const T* from = start + uint32_t(greater(offset, 0));
    if (Whole || whole) return start_copy(to, from, keep);
    const int count = keep ? int(channels) - channel : 0;
    Quad octet{};
    AA_EACH(v, 8) {
      octet.at[v / 2] |= uint32_t(v < count ? from->bits : 0) << v % 2 * 16;
      from += channel_stride();
    }
    write(to, octet);
  }

  AA_DEVICE void start_loading(Quad* to, const Cell& pixel, int channel) const {
    const int sample = lesser(pixel.sample, int(batch) - 1);
    start_loading(to, start_of(sample, channel < channels ? channel : 0), offset_of(pixel, sample),
                  channel);
  }

  AA_DEVICE void put(const Cell& pixel, int channel, const Octet& values) const {
    T* const to = start_of(pixel.sample, channel) + place_of(pixel);
    if (whole) return store(to, values);
    AA_EACH(v, 8) if (channel + v < channels) to[v * channel_stride()] = narrow<T>(values.at[v]);
  }

  // Visits (cell, octet) pairs, with adjacent threads at adjacent addresses.
  template <int Count, class Visit>
  AA_DEVICE void for_each_octet(int cells, Visit visit) const {
    const int step = channels_last ? Count : 1, thread = thread_index();
    AA_NO_UNROLL for (int cell = thread / step; cell < cells; cell += kTileThreads / step)
        AA_NO_UNROLL for (int octet = thread % step; octet < Count; octet += step)
            visit(cell, octet);
  }

  AA_DEVICE int channel_stride() const { return channels_last ? 1 : height * width; }

 private:
  AA_DEVICE int place_of(const Cell& pixel) const {
    return (pixel.row * width + pixel.col) * (channels_last ? int(channels) : 1);
  }
};

template <class T>
AA_DEVICE Octet load_octet(const Quad* from, bool keep = true) {
  return load<8>(reinterpret_cast<const T*>(from), keep);
}

template <int Count>
AA_DEVICE void clear(Quad* octets) {
  AA_EACH(turn, ceil_div(Count, kTileThreads)) {
    const int index = turn * kTileThreads + thread_index();
    if (index < Count) write(octets + index, Quad{});
  }
}

// Blurs a column of `Cells` cells from the samples `read(i, j)`, 4 to a row, and calls
// `emit(p, q, octet)` with the results, 2 to a row.
template <int Cells, class Read, class Emit>
AA_DEVICE void blur_cells(const SmallBlur<float, 3>& blur, Read read, Emit emit) {
  Octet results[2 * Cells][2] = {};
  AA_EACH(i, 2 * Cells + 2) {
    Octet samples[4];
    AA_EACH(j, 4) samples[j] = read(i, j);
    AA_EACH(q, 2) {
      const Octet line = filtered(blur.col_taps, &samples[q]);
      AA_EACH(p, 2 * Cells) {
        if (i >= p && i < p + 3) results[p][q].add(blur.row_taps[i - p], line);
        if (i == p + 2) emit(p, q, results[p][q]);
      }
    }
  }
}

// Calls `body(type, width)` for a convolution that the dense kernels take.
template <class Body>
void with_type_and_width(const ConvParams& params, Body body) {
  require(params.groups == 1 && (params.dtype == DType::float16 || params.dtype == DType::bfloat16),
          Stride2Conv::kUnsupported);
  with_half_type(params.dtype, [&](auto type) {
    params.conv.rows.width == 1 ? body(type, Constant<1>{}) : body(type, Constant<3>{});
  });
}

}  // namespace aa::gpu
