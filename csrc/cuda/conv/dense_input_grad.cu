// The input gradient of blur and dense convolution in one pass. The product gives the gradient of
// the blurred tile, which goes back through the blur in shared memory.
#include "mma.h"

namespace aa::gpu {
namespace {

// Rows of the product are the planes of `BlurredTile` times the input channels. A cell's gradient
// comes from its own output and, in a 3x3 convolution, from those just above and to the left: step
// (i, j) reads the output `i` rows and `j` columns from the first of these four.
template <int Width>
struct TransposedOrder {
  static constexpr int kShifts = Width == 3 ? 4 : 1, kChannels = kProductRows / kShifts;

  static AA_DEVICE WeightIndex find(int tile, int step, int row, int k) {
    const int plane = row / kChannels, shift = step % kShifts;
    return {step / kShifts * 16 + k, tile * kChannels + row % kChannels, tap(plane / 2, shift / 2),
            tap(plane % 2, shift % 2)};
  }

  static AA_DEVICE int tap(int centre, int own) {
    if (Width == 1) return 0;
    return centre ? (own ? 1 : -1) : (own ? 0 : 2);
  }
};

template <class T, int Width>
struct DenseInputGrad {
  static constexpr int kMaxThreads = kTileThreads;
  using Order = TransposedOrder<Width>;
  // A 1x1 convolution takes more channels at once, to have enough work between barriers.
  static constexpr int kOctets = Width == 3 ? 2 : 4, kSteps = kOctets / 2 * Order::kShifts;
  static constexpr int kGradSize = kOctets * kCellStride;
  static constexpr int kStageSize = kGradSize + kSteps * kWeightSize;
  static constexpr int kBytes = 16 * greater(2 * kStageSize, kResultSize);

  Stride2Conv conv;
  TileGrid tiling;
  CellGrid cells;
  Octets<T> x, y;
  Divisor row_tiles;
  int chunks;
  const Quad* packed;

  AA_DEVICE void operator()() const {
    int index = block_index();
    const int row_tile = row_tiles.split(index);
    const Cell origin = tiling.origin(index);
    const Quad* const weights = packed + int64_t(row_tile) * chunks * kSteps * kWeightSize;
    AA_EACH(i, 2) clear<kGradSize>(stage(i));
    sync_block();
    start_loading(origin, weights, 0);
    BlockMma<T> product;
    AA_NO_UNROLL for (int chunk = 0;; ++chunk) {
      finish_copies();
      publish_to_warpgroups();
      product.wait();
      sync_block();
      if (chunk == chunks) break;
      if (has_warpgroups()) multiply(product, stage(chunk));
      if (chunk + 1 < chunks) start_loading(origin, weights, chunk + 1);
      if (!has_warpgroups()) multiply(product, stage(chunk));
    }
    write_results(product.finish(), origin, row_tile * Order::kChannels);
  }

  static AA_DEVICE Quad* stage(int chunk) {
    return reinterpret_cast<Quad*>(shared_memory()) + chunk % 2 * kStageSize;
  }

  AA_DEVICE void start_loading(const Cell& origin, const Quad* weights, int chunk) const {
    constexpr int kCount = kSteps * kWeightSize;
    start_loading_weights<kSteps>(stage(chunk) + kGradSize, weights + int64_t(chunk) * kCount);
    y.template for_each_octet<kOctets>(cells.count, [&](int index, int octet) {
      const Cell cell = origin + cells.at(index);
      const Phase phase = phase_at(conv, cell);
      const Cell output{cell.sample, conv.output_row(cell.row - phase.row - 1, phase.row),
                        conv.output_col(cell.col - phase.col - 1, phase.col)};
      y.start_loading(stage(chunk) + octet * kCellStride + index, output,
                      (chunk * kOctets + octet) * 8);
    });
  }

  AA_DEVICE void multiply(BlockMma<T>& product, const Quad* grad) const {
    product.begin(grad + kGradSize, grad, kCellStride);
    AA_EACH(step, kSteps) {
      const int shift = Width == 3 ? step : 3, octet = Width == 3 ? 0 : 2 * step;
      product.add(step, octet * kCellStride + shift / 2 * cells.pitch.value + shift % 2);
    }
    product.commit();
  }

  AA_DEVICE void write_results(const Quad* results, const Cell& origin, int first_channel) const {
    constexpr int kPlaneOctets = Order::kChannels / 8;
    x.template for_each_octet<kPlaneOctets>(cells.count, [&](int index, int octet) {
      const Cell local = cells.at(index), cell = origin + local;
      const int channel = first_channel + 8 * octet;
      if (!tiling.holds(origin, local) || channel >= x.channels) return;
      const Phase phase = phase_at(conv, cell);
      const int top = 2 * cell.row - phase.row, left = 2 * cell.col - phase.col;
      const auto read = [&](int i, int j) {
        const int plane = i % 2 * 2 + j % 2 - (4 - Order::kShifts);
        if (plane < 0) return Octet{};
        const int from = index + i / 2 * cells.pitch.value + j / 2;
        return load_octet<T>(results + from * kResultStride + plane * kPlaneOctets + octet,
                             conv.has_row(top - 1 + i) && conv.has_col(left - 1 + j));
      };
      blur_cells<1>(conv.blur, read, [&](int p, int q, const Octet& values) {
        const int row = border(top + p, x.height, conv.conv.mode);
        const int col = border(left + q, x.width, conv.conv.mode);
        if (row != kOutside && col != kOutside) x.put({cell.sample, row, col}, channel, values);
      });
    });
  }
};

}  // namespace

void dense_input_grad(Context& context, const ConvParams& params) {
  with_type_and_width(params, [&](auto type, auto width) {
    using Kernel = DenseInputGrad<decltype(type), decltype(width)::value>;
    using Order = typename Kernel::Order;
    const Stride2Conv conv = Stride2Conv::transposed(params, width);
    const TileGrid tiling(context, params, conv.transposed_steps(params.x.height),
                          conv.transposed_steps(params.x.width), 2,
                          [](const TileShape&) { return Kernel::kBytes; });
    const int row_tiles = int(ceil_div(params.x.channels, Order::kChannels));
    const int chunks = int(ceil_div(params.y.channels, 8 * Kernel::kOctets));
    const Quad* packed = pack_weights<Order>(context, params, row_tiles, chunks * Kernel::kSteps);
    launch(context, {int64_t(tiling.count) * row_tiles, kTileThreads, Kernel::kBytes},
           Kernel{conv, tiling, tiling.cells(2), params.x, params.y, row_tiles, chunks, packed});
  });
}

}  // namespace aa::gpu
