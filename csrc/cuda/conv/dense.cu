// Blur and dense convolution in one pass. For every 16 input channels, a block blurs its tile in
// shared memory and adds one product per tap.
#include "mma.h"

namespace aa::gpu {
namespace {

template <int Width>
struct ForwardOrder {
  static AA_DEVICE WeightIndex find(int tile, int step, int row, int k) {
    const int tap = step % (Width * Width);
    return {tile * kProductRows + row, step / (Width * Width) * 16 + k, tap / Width, tap % Width};
  }
};

template <class T, int Width>
struct Dense {
  static constexpr int kMaxThreads = kTileThreads, kTaps = Width * Width;
  using Tile = BlurredTile<T, Width>;
  static constexpr int kStageSize = Tile::kSize + kTaps * kWeightSize;

  Stride2Conv conv;
  TileGrid tiling;
  Tile tile;
  Octets<T> y;
  Divisor row_tiles;
  int chunks;
  const Quad* packed;

  AA_DEVICE void operator()() const {
    // With two stages, the blur of a chunk overlaps the product of the one before.
    const int stages = has_warpgroups() ? 2 : 1;
    int index = block_index();
    const int row_tile = row_tiles.split(index);
    const Cell origin = tiling.origin(index);
    Quad* const memory = reinterpret_cast<Quad*>(shared_memory());
    Quad* const input = memory + stages * kStageSize;
    const Quad* weights = packed + int64_t(row_tile) * chunks * kTaps * kWeightSize;
    tile.start_loading(conv, origin, 0, input);
    for (int stage = 0; stage < stages; ++stage) clear(memory + stage * kStageSize, Tile::kSize);
    BlockMma<T> product;
    AA_NO_UNROLL for (int chunk = 0;; ++chunk, weights += kTaps * kWeightSize) {
      Quad* const blurred = memory + chunk % stages * kStageSize;
      if (chunk < chunks) {
        finish_copies();
        sync_block();
        start_loading_weights(blurred + Tile::kSize, weights, kTaps * kWeightSize);
        tile.blur(conv, origin, input, blurred);
        finish_copies();
        publish_to_warpgroups();
      }
      product.wait();
      sync_block();
      if (chunk == chunks) break;
      // Whichever of the product and the loads can run in the background goes first.
      if (has_warpgroups()) multiply(product, blurred);
      if (chunk + 1 < chunks) tile.start_loading(conv, origin, 16 * (chunk + 1), input);
      if (!has_warpgroups()) multiply(product, blurred);
    }
    write_results(product.finish(), origin, row_tile * kProductRows);
  }

  AA_DEVICE void multiply(BlockMma<T>& product, const Quad* blurred) const {
    product.begin();
    repeat<kTaps>([&](int tap) {
      product.add(blurred + Tile::kSize + tap * kWeightSize, blurred + tile.distance(tap),
                  Tile::kOctetStride);
    });
    product.commit();
  }

  AA_DEVICE void write_results(const Quad* results, const Cell& origin, int first_channel) const {
    y.template for_each_octet<kProductRows / 8>(tile.cells.count, [&](int index, int octet) {
      const Cell local = tile.cells.at(index), cell = origin + local;
      const int channel = first_channel + 8 * octet, last = int(y.channels) - 1;
      if (!tiling.holds(origin, local) || channel > last) return;
      Octet values = load_octet<T>(results + index * kResultStride + octet);
      if (conv.bias || conv.exponent.data)
        AA_EACH(v, 8)
        values.at[v] = conv.finish<T>(values.at[v], cell.sample, lesser(channel + v, last),
                                      cell.row, cell.col);
      values.keep_if(is_inside(conv, cell));
      y.put(cell, channel, values);
    });
  }
};

}  // namespace

void dense(Context& context, const ConvParams& params) {
  with_type_and_width(params, [&](auto type, auto width) {
    constexpr int kWidth = decltype(width)::value;
    using Kernel = Dense<decltype(type), kWidth>;
    const Stride2Conv conv(params, kWidth);
    const int stages = context.gpu.code_version == 90 ? 2 : 1;  // sm_90a reports 90 too.
    const auto bytes = [&](const TileShape& shape) {
      const int operands = stages * Kernel::kStageSize + Kernel::Tile::input_size(shape);
      return 16 * greater(operands, kResultSize);
    };
    const TileGrid tiling(context, params.y.batch, params.y.height, params.y.width, 1, bytes);
    const int row_tiles = int(ceil_div(params.y.channels, kProductRows));
    const int chunks = int(ceil_div(params.x.channels, 16));
    const Quad* packed =
        pack_weights<ForwardOrder<kWidth>>(context, params, row_tiles, chunks * Kernel::kTaps);
    launch(context, {int64_t(tiling.count) * row_tiles, kTileThreads, bytes(tiling)},
           Kernel{conv, tiling, {params.x, tiling}, params.y, row_tiles, chunks, packed});
  });
}

}  // namespace aa::gpu
