// Blur and dense convolution in one pass. For every chunk of 16 input channels, a block blurs its
// tile in shared memory and adds one product per tap. With wgmma, three chunks are under way:
//
//   copies         input 1, weights 0 | input 2, weights 1 | input 3, weights 2 |
//   threads        blur 0             | blur 1             | blur 2             |
//   tensor cores                      | products 0         | products 1         |  one barrier each
//
// The blocks that compute other output channels of the same tile form a cluster, and share the
// blur.
#include "blurred_tile.h"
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

// `Bare` is the usual case: whole octets in and out, and nothing to do to the sums. `Shared` is
// for a cluster of several blocks.
template <class T, int Width, bool Bare, bool Shared>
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

  // Shared memory holds the stages, then their inputs, or at the end the results; then a table.
  static AA_INLINE int table_start(const Tile& tile, int stages) {
    return greater(stages * (kStageSize + tile.input_size()), kResultSize);
  }

  AA_DEVICE void operator()() const {
    const bool overlaps = has_warpgroups();
    const int stages = overlaps ? 2 : 1;
    int index = block_index();
    const int row_tile = row_tiles.split(index);
    const Cell origin = tiling.origin(index);
    Quad* const memory = reinterpret_cast<Quad*>(shared_memory());
    Quad* const table = memory + table_start(tile, stages);
    const Quad* weights = packed + int64_t(row_tile) * chunks * kTaps * kWeightSize;
    const auto job = tile.plan(conv, origin, Shared ? row_tile & (tile.sharers - 1) : 0, table);
    const auto input = [&](int chunk) {
      return memory + stages * kStageSize + (chunk & (stages - 1)) * tile.input_size();
    };
    const auto start_loading = [&](int chunk) {
      if (chunk < chunks) tile.template start_loading<Bare>(job, table, 16 * chunk, input(chunk));
    };
    const auto sync = [&] { Shared ? sync_cluster() : sync_block(); };
    sync_block();
    start_loading(0);
    AA_EACH(stage, stages) clear<Tile::kSize>(memory + stage * kStageSize);
    finish_copies();
    sync();  // Every block of the cluster is ready for the others' writes.
    BlockMma<T> product;
    AA_NO_UNROLL for (int chunk = 0;; ++chunk, weights += kTaps * kWeightSize) {
      Quad* const blurred = memory + (chunk & (stages - 1)) * kStageSize;
      if (chunk < chunks) {
        start_loading_weights<kTaps>(blurred + Tile::kSize, weights);
        if (overlaps) start_loading(chunk + 1);
        tile.template blur<Shared, true>(conv, job, input(chunk), blurred);
        finish_copies();
        publish_to_warpgroups(Shared);
      }
      product.wait();
      sync();
      if (chunk == chunks) break;
      if (!overlaps) start_loading(chunk + 1);
      multiply(product, blurred);
      if (!overlaps) finish_copies(), sync();
    }
    if constexpr (Bare) copy_results(product, origin, row_tile * kProductRows, table);
    else write_results(product.finish(), origin, row_tile * kProductRows);
  }

  AA_DEVICE void multiply(BlockMma<T>& product, const Quad* blurred) const {
    product.begin(blurred + Tile::kSize, blurred, Tile::kOctetStride);
    repeat<kTaps>([&](int tap) { product.add(tap, tile.distance(tap)); });
    product.commit();
  }

  AA_DEVICE void copy_results(BlockMma<T>& product, const Cell& origin, int first_channel,
                              Quad* table) const {
    constexpr int kOctets = kProductRows / 8, kCellsAtOnce = kTileThreads / kOctets;
    int* const offsets = reinterpret_cast<int*>(table);
    const Cell local = tile.cells.at(thread_index());
    offsets[thread_index()] =
        tiling.holds(origin, local) ? y.offset_of(origin + local, origin.sample) : -1;
    const int octet = thread_index() % kOctets, channel = first_channel + 8 * octet;
    const Quad* const results = product.finish() + octet;
    if (channel >= y.channels) return;
    T* const start = y.start_of(origin.sample, channel);
    AA_EACH(turn, kTileCells / kCellsAtOnce) {
      const int cell = turn * kCellsAtOnce + thread_index() / kOctets, offset = offsets[cell];
      if (offset >= 0) write(start + offset, read<4>(results + cell * kResultStride));
    }
  }

  AA_DEVICE void write_results(const Quad* results, const Cell& origin, int first_channel) const {
    y.template for_each_octet<kProductRows / 8>(tile.cells.count, [&](int index, int octet) {
      const Cell local = tile.cells.at(index), cell = origin + local;
      const int channel = first_channel + 8 * octet, last = int(y.channels) - 1;
      if (!tiling.holds(origin, local) || channel > last) return;
      Octet values = load_octet<T>(results + index * kResultStride + octet);
      if (conv.bias || conv.exponent.data) AA_EACH(v, 8)
      values.at[v] =
          conv.finish<T>(values.at[v], cell.sample, lesser(channel + v, last), cell.row, cell.col);
      values.keep_if(is_inside(conv, cell));
      y.put(cell, channel, values);
    });
  }
};

template <class Kernel, int Width>
void run_dense(Context& context, const ConvParams& params, int row_tiles, int sharers) {
  using Tile = typename Kernel::Tile;
  const Stride2Conv conv(params, Width);
  const auto bytes = [&](const TileShape& shape) {
    if (Tile::pair_count(shape) > kMaxPairs) return int(kMaxInt);
    const Tile tile(params.x, shape, sharers);
    const int table = greater(tile.table_size(), kTileCells / 4);
    return 16 * (Kernel::table_start(tile, context.gpu.warpgroups ? 2 : 1) + table);
  };
  const TileGrid tiling(context, params, params.y.height, params.y.width, 1, bytes);
  const int chunks = int(ceil_div(params.x.channels, 16));
  const Quad* packed =
      pack_weights<ForwardOrder<Width>>(context, params, row_tiles, chunks * Kernel::kTaps);
  launch(context, {int64_t(tiling.count) * row_tiles, kTileThreads, bytes(tiling), sharers},
         Kernel{conv, tiling, {params.x, tiling, sharers}, params.y, row_tiles, chunks, packed});
}

}  // namespace

void dense(Context& context, const ConvParams& params) {
  const int row_tiles = int(ceil_div(params.y.channels, kProductRows));
  const int most = lesser(lesser(context.gpu.cluster_blocks, context.tuning.cluster), kMaxSharers);
  int sharers = 1;
  while (2 * sharers <= most && row_tiles % (2 * sharers) == 0) sharers *= 2;
  with_type_and_width(params, [&](auto type, auto width) {
    using T = decltype(type);
    constexpr int kWidth = decltype(width)::value;
    const auto run = [&](auto bare, auto shared) {
      using Kernel = Dense<T, kWidth, decltype(bare)::value, decltype(shared)::value>;
      run_dense<Kernel, kWidth>(context, params, row_tiles, sharers);
    };
    const auto run_as = [&](auto bare) {
      sharers > 1 ? run(bare, std::true_type{}) : run(bare, std::false_type{});
    };
    const bool masks = params.phase && params.conv.mode == Mode::zeros;
    const bool whole = Octets<T>(params.x).whole && Octets<T>(params.y).whole;
    if (whole && !masks && !params.bias && !params.exponent.data) run_as(std::true_type{});
    else run_as(std::false_type{});
  });
}

}  // namespace aa::gpu
