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

  AA_DEVICE Cell at(int index) const {
    const int col = pitch.split(index), row = height.split(index);
    return {index, row, col};
  }

  AA_DEVICE int index_of(const Cell& cell) const {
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

  // The fewest tiles over `batch` maps whose shared memory, `bytes(shape)`, fits a block.
  template <class Bytes>
  TileGrid(const Context& context, int64_t batch, int height, int width, int halo, Bytes bytes)
      : batch_(batch), height_(height), width_(width) {
    for (int cells = context.tuning.tile_cells;; cells -= 8) {
      require(cells >= 16, "aa_kernels: the GPU has too little shared memory");
      choose(cells, halo);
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

  void choose(int cells, int halo) {
    TileShape& best = *this;
    best = {1, 1, 1};
    for (int wide = 1; wide <= lesser(width_, kMaxPitch - halo); ++wide) {
      const int lines = cells / (wide + halo);
      if (lines <= halo) break;
      const int tall = ceil_div(height_, ceil_div(height_, lines - halo));
      const TileShape shape{int(lesser(batch_, lines / (tall + halo))), tall, wide};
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

  // `pixel` may be kOutside or past the batch, which also reads as 0.
  AA_DEVICE void start_loading(Quad* to, const Cell& pixel, int channel) const {
    const bool inside = pixel.sample < batch && pixel.row != kOutside && pixel.col != kOutside;
    const bool keep = inside && channel < channels;
    const T* from = keep ? at(pixel, channel) : static_cast<T*>(data);
    if (whole) return start_copy(to, from, keep);
    const int count = keep ? int(channels) - channel : 0;
    Quad octet{};
    AA_EACH(v, 8) {
      octet.at[v / 2] |= uint32_t(v < count ? from->bits : 0) << v % 2 * 16;
      from += channel_stride();
    }
    write(to, octet);
  }

  AA_DEVICE void put(const Cell& pixel, int channel, const Octet& values) const {
    T* const to = at(pixel, channel);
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

 private:
  AA_DEVICE int channel_stride() const { return channels_last ? 1 : height * width; }

  AA_DEVICE T* at(const Cell& pixel, int channel) const {
    const int place = (pixel.row * width + pixel.col) * (channels_last ? int(channels) : 1);
    return static_cast<T*>(data) + pixel.sample * sample_size() +
           (place + channel * channel_stride());
  }
};

template <class T>
AA_DEVICE Octet load_octet(const Quad* from, bool keep = true) {
  return load<8>(reinterpret_cast<const T*>(from), keep);
}

AA_DEVICE void clear(Quad* octets, int count) {
  for (int i = thread_index(); i < count; i += kTileThreads) write(octets + i, Quad{});
}

// Blurs the 4x4 samples `read(i, j)`, and calls `emit(p, q, octet)` with the 2x2 results.
template <class Read, class Emit>
AA_DEVICE void blur_cell(const SmallBlur<float, 3>& blur, Read read, Emit emit) {
  Octet results[2][2] = {};
  AA_EACH(i, 4) {
    Octet samples[4];
    AA_EACH(j, 4) samples[j] = read(i, j);
    AA_EACH(q, 2) {
      const Octet line = filtered(blur.col_taps, &samples[q]);
      AA_EACH(p, 2) if (i >= p && i < p + 3) results[p][q].add(blur.row_taps[i - p], line);
    }
  }
  AA_EACH(p, 2) AA_EACH(q, 2) emit(p, q, results[p][q]);
}

// Sixteen blurred channels of a tile, as [octet][plane][cell]. The cell of an output holds the 2x2
// blurred pixels that end at its centre, one in each plane; a 1x1 convolution keeps only the last.
// The input comes through cells of the same kind that start one pixel earlier.
template <class T, int Width>
class BlurredTile {
 public:
  static constexpr int kPlanes = Width == 3 ? 4 : 1;
  static constexpr int kOctetStride = kPlanes * kCellStride, kSize = 2 * kOctetStride;

  // An odd stride spreads the two octets over the banks.
  static int input_size(const TileShape& shape) { return 8 * (shape.cell_count(2) | 1); }

  CellGrid cells;

  BlurredTile(const FeatureMaps& x, const TileShape& shape)
      : cells(shape.cells(1)), x_(x), inputs_(shape.cells(2)), stride_(input_size(shape) / 8) {}

  // From an output's cell to the blurred pixel that `tap` reads.
  AA_DEVICE int distance(int tap) const {
    const int i = tap / Width, j = tap % Width;
    return (i % 2 * 2 + j % 2) * kCellStride + i / 2 * cells.pitch.value + j / 2;
  }

  AA_DEVICE void start_loading(const Stride2Conv& conv, const Cell& origin, int channel,
                               Quad* input) const {
    x_.template for_each_octet<2>(inputs_.count, [&](int index, int octet) {
      const Cell cell = origin + inputs_.at(index);
      const Phase phase = phase_at(conv, cell);
      int rows[2], cols[2];
      AA_EACH(i, 2) {
        rows[i] = border(2 * cell.row + phase.row - 2 + i, x_.height, conv.blur.mode);
        cols[i] = border(2 * cell.col + phase.col - 2 + i, x_.width, conv.blur.mode);
      }
      AA_EACH(plane, 4)
      x_.start_loading(input + (octet * 4 + plane) * stride_ + index,
                       {cell.sample, rows[plane / 2], cols[plane % 2]}, channel + 8 * octet);
    });
  }

  AA_DEVICE void blur(const Stride2Conv& conv, const Cell& origin, const Quad* input,
                      Quad* blurred) const {
    if (thread_index() >= cells.count) return;
    const Cell local = cells.at(thread_index()), cell = origin + local;
    const Phase phase = phase_at(conv, cell);
    const int top = 2 * cell.row + phase.row - 1, left = 2 * cell.col + phase.col - 1;
    input += inputs_.index_of(local), blurred += thread_index();
    AA_NO_UNROLL for (int octet = 0; octet < 2; ++octet) {
      const auto read = [&](int i, int j) {
        const int plane = octet * 4 + i % 2 * 2 + j % 2;
        return load_octet<T>(input + plane * stride_ + i / 2 * inputs_.pitch.value + j / 2);
      };
      blur_cell(conv.blur, read, [&](int p, int q, Octet values) {
        const int plane = p * 2 + q - (4 - kPlanes);
        if (plane < 0) return;
        values.keep_if(conv.has_row(top + p) && conv.has_col(left + q));
        store(reinterpret_cast<T*>(blurred + octet * kOctetStride + plane * kCellStride), values);
      });
    }
  }

 private:
  Octets<T> x_;
  CellGrid inputs_;
  int stride_;
};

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
