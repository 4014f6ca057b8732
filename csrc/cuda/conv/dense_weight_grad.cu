// The weight gradient of blur and dense convolution in one pass. A block takes 128 output and 16
// input channels, and sums over the cells of every `splits`-th tile, which it blurs again.
#include "../base/partials.h"
#include "blurred_tile.h"

namespace aa::gpu {
namespace {

constexpr int kOutOctets = 16;  // two for each warp

// A product takes 16 cells at a time. The odd stride avoids bank conflicts.
AA_INLINE int grad_stride(int cells) { return round_up(cells, 16) + 1; }

template <class T, int Width>
struct DenseWeightGrad {
  static constexpr int kMaxThreads = kTileThreads, kTaps = Width * Width;
  using Tile = BlurredTile<T, Width>;
  using Sums = float[kTaps][2][4];

  Stride2Conv conv;
  TileGrid tiling;
  Tile tile;
  Octets<T> y;
  Divisor in_chunks, out_chunks;
  int splits;
  float* partials;  // [split], each laid out as the weight

  AA_DEVICE void operator()() const {
    int split = block_index();
    const int in_channel = 16 * in_chunks.split(split);
    const int out_channel = 8 * kOutOctets * out_chunks.split(split);
    Quad* const blurred = reinterpret_cast<Quad*>(shared_memory());
    Quad* const grad = blurred + Tile::kSize;
    Quad* const input = grad + kOutOctets * grad_stride(tile.cells.count);
    const auto start_loading = [&](int index) {
      Quad* const table = input + tile.input_size();
      const Cell origin = tiling.origin(index);
      const auto job = tile.plan(conv, origin, 0, table);
      sync_block();
      tile.start_loading(job, table, in_channel, input);
      return job;
    };
    auto job = start_loading(split);
    clear<Tile::kSize>(blurred);
    Sums sums = {};
    AA_NO_UNROLL for (int64_t index = split; index < tiling.count; index += splits) {
      const Cell origin = tiling.origin(int(index));
      finish_copies();
      sync_block();
      start_loading_grad(origin, out_channel, grad);
      tile.blur(conv, job, input, blurred);
      finish_copies();
      sync_block();
      if (index + splits < tiling.count) job = start_loading(int(index + splits));
      multiply(grad, blurred, sums);
    }
    write_sums(sums, split, out_channel, in_channel);
  }

  // Halo cells get 0, which keeps them out of the sum.
  AA_DEVICE void start_loading_grad(const Cell& origin, int channel, Quad* grad) const {
    const int stride = grad_stride(tile.cells.count);
    y.template for_each_octet<kOutOctets>(stride - 1, [&](int index, int octet) {
      const Cell local = tile.cells.at(index);
      Cell cell = origin + local;
      if (!tiling.holds(origin, local) || !is_inside(conv, cell)) cell.row = kOutside;
      y.start_loading(grad + octet * stride + index, cell, channel + 8 * octet);
    });
  }

  AA_DEVICE void multiply(const Quad* grad, const Quad* blurred, Sums& sums) const {
    const int warp = thread_index() / 32, lane = thread_index() % 32;
    const int stride = grad_stride(tile.cells.count);
    grad += (2 * warp + lane / 8 % 2) * stride + lane / 16 * 8 + lane % 8;
    blurred += lane / 16 * Tile::kOctetStride + lane % 16;
    AA_NO_UNROLL for (int cell = 0; cell < tile.cells.count; cell += 16) {
      const Quad a = load_matrices<true>(grad + cell);
      AA_EACH(tap, kTaps) {
        const Quad b = load_matrices<true>(blurred + cell + tile.distance(tap));
        AA_EACH(n, 2) warp_multiply<T>(sums[tap][n], a, b.at[2 * n], b.at[2 * n + 1]);
      }
    }
  }

  AA_DEVICE void write_sums(const Sums& sums, int split, int first_out, int first_in) const {
    const int warp = thread_index() / 32, lane = thread_index() % 32;
    const int64_t* strides = conv.weight.strides;
    float* const weight = partials + split * y.channels * conv.x.channels * kTaps;
    AA_EACH(n, 2) AA_EACH(i, 4) {
      const int out = first_out + 16 * warp + lane / 4 + i / 2 * 8;
      const int in = first_in + 8 * n + lane % 4 * 2 + i % 2;
      if (out >= y.channels || in >= conv.x.channels) continue;
      float* const taps = weight + out * strides[0] + in * strides[1];
      AA_EACH(tap, kTaps)
      taps[tap / Width * strides[2] + tap % Width * strides[3]] = sums[tap][n][i];
    }
  }
};

}  // namespace

void dense_weight_grad(Context& context, const ConvParams& params) {
  with_type_and_width(params, [&](auto type, auto width) {
    using Kernel = DenseWeightGrad<decltype(type), decltype(width)::value>;
    using Tile = typename Kernel::Tile;
    const Stride2Conv conv(params, width);
    const auto bytes = [&](const TileShape& shape) {
      if (Tile::pair_count(shape) > kMaxPairs) return int(kMaxInt);
      const Tile tile(params.x, shape);
      return 16 * (Tile::kSize + kOutOctets * grad_stride(shape.cell_count(1)) + tile.input_size() +
                   tile.table_size());
    };
    const TileGrid tiling(context, params, params.y.height, params.y.width, 1, bytes);
    const int in_chunks = int(ceil_div(params.x.channels, 16));
    const int out_chunks = int(ceil_div(params.y.channels, 8 * kOutOctets));
    const int64_t chunks = int64_t(in_chunks) * out_chunks;
    const int64_t wanted = context.gpu.multiprocessors * context.tuning.waves / chunks;
    const int splits = lesser(greater(int(wanted), 1), tiling.count);
    const int64_t count = params.y.channels * params.x.channels * Kernel::kTaps;
    float* const partials = context.scratch<float>(splits * count);
    const Tile tile(params.x, tiling);
    launch(context, {chunks * splits, kTileThreads, bytes(tiling)},
           Kernel{conv, tiling, tile, params.y, in_chunks, out_chunks, splits, partials});
    sum_partials(context, {partials, splits, count, 1}, params.dtype, params.weight.data);
  });
}

}  // namespace aa::gpu
