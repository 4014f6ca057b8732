// A block's matrix product on the tensor cores: 128 rows of weights by the 256 cells of a tile,
// 16 channels at a time. Both operands lie in shared memory as [2 octets][row or cell].
#pragma once

#include "tile.h"

namespace aa::gpu {

constexpr int kProductRows = 128;
constexpr int kWeightSize = 2 * kProductRows;  // octets of weights in one step of the product

// Results are rounded and kept as [cell][row]; the odd stride avoids bank conflicts.
constexpr int kResultStride = kProductRows / 8 + 1, kResultSize = kTileCells * kResultStride;

// Unrolls for certain. A loop left among the steps of a product would make each wait for the last.
template <int Count, class Body>
AA_DEVICE void repeat(Body body) {
  if constexpr (Count > 1) repeat<Count - 1>(body);
  body(Count - 1);
}

// With wgmma, the steps between `begin` and `commit` run in the background until `wait`. Keep to
// one call of `wait`, inside the loop: with a second after it, ptxas may serialise the steps.
template <class T>
class BlockMma {
 public:
  AA_DEVICE void begin(const Quad* weights, const Quad* cells, int cell_octet_stride) {
    weights_ = weights, cells_ = cells, cell_octet_stride_ = cell_octet_stride;
    if (has_warpgroups()) warpgroup_begin(sums_);
  }

  // The product of the weights' `step` and the cells from `first_cell` on.
  AA_DEVICE void add(int step, int first_cell) {
    if (has_warpgroups())
      return warpgroup_multiply<T>(
          sums_, describe(weights_ + group_ * 64, step * kWeightSize, kProductRows),
          describe(cells_, first_cell, cell_octet_stride_));
    // Without wgmma, a warp takes 64 rows by 64 cells.
    const Quad *weights = weights_ + step * kWeightSize, *cells = cells_ + first_cell;
    const int lane = thread_index() % 32;
    weights += lane / 16 * kProductRows + warp() % 2 * 64 + lane % 16;
    cells += lane / 8 % 2 * cell_octet_stride_ + warp() / 2 * 64 + lane / 16 * 8 + lane % 8;
    Quad a[4];
    AA_EACH(m, 4) a[m] = load_matrices<false>(weights + 16 * m);
    AA_EACH(n, 4) {
      const Quad b = load_matrices<false>(cells + 16 * n);
      AA_EACH(m, 4)
      AA_EACH(i, 2)
      warp_multiply<T>(&sums_[(m * 8 + n * 2 + i) * 4], a[m], b.at[2 * i], b.at[2 * i + 1]);
    }
  }

  AA_DEVICE void commit() {
    if (has_warpgroups()) warpgroup_commit();
  }

  AA_DEVICE void wait() {
    if (has_warpgroups()) warpgroup_wait(sums_);
  }

  // Leaves the results at the start of shared memory, over the operands: all threads have waited.
  AA_DEVICE const Quad* finish() {
    T* const results = reinterpret_cast<T*>(shared_memory());
    const int lane = thread_index() % 32;
    AA_EACH(piece, 32) {  // of 16 rows by 8 cells
      const int top = has_warpgroups() ? warp() * 16 : warp() % 2 * 64 + piece / 8 * 16;
      const int left = has_warpgroups() ? piece * 8 : warp() / 2 * 64 + piece % 8 * 8;
      AA_EACH(i, 4) {
        const int row = top + lane / 4 + i / 2 * 8, cell = left + lane % 4 * 2 + i % 2;
        results[cell * kResultStride * 8 + row] = narrow<T>(sums_[piece * 4 + i]);
      }
    }
    sync_block();
    return reinterpret_cast<const Quad*>(results);
  }

 private:
  static AA_DEVICE int warp() { return thread_index() / 32; }

  // A K-major matrix without swizzling. In units of 16 bytes: its address, the leading offset
  // (from one octet of channels to the next) and the stride offset (from 8 rows to the next 8).
  static AA_DEVICE uint64_t describe(const Quad* base, int offset, int octet_stride) {
    const uint32_t low = ((shared_address(base) & 0x3ffff) >> 4 | octet_stride << 16) + offset;
    return low | 8ull << 32;
  }

  const Quad *weights_, *cells_;
  int cell_octet_stride_, group_ = uniform(warp() / 4);
  float sums_[128] = {};
};

template <int Steps>
AA_DEVICE void start_loading_weights(Quad* to, const Quad* from) {
  static_assert(kWeightSize == kTileThreads);
  // A warp takes a run, whose offsets from its middle fit an instruction.
  const int middle = (thread_index() / 32 * Steps + Steps / 2) * 32 + thread_index() % 32;
  to = opaque_shared(to + middle), from = opaque(from + middle);
  AA_EACH(step, Steps) start_copy(to + (step - Steps / 2) * 32, from + (step - Steps / 2) * 32);
}

struct WeightIndex {
  int out_channel, in_channel, row, col;  // A negative row or column stands for 0.
};

// Copies the weights to [row tile][step][octet][row], as products read them, padded with zeros.
// `Order::find(tile, step, row, k)` names the weight that multiplies channel `k` of a step.
template <class Order>
struct PackWeights {
  static constexpr int kMaxThreads = kGeneralThreads;
  Strided weight;
  int64_t out_channels, in_channels, count;
  int steps;
  Quad* packed;

  AA_DEVICE void operator()() const {
    for_each_index(count, [&](int64_t index) {
      const int64_t stage = index / kWeightSize;
      const int tile = int(stage / steps), step = int(stage % steps), at = int(index % kWeightSize);
      const int64_t* strides = weight.strides;
      Quad octet{};
      AA_EACH(v, 8) {
        const WeightIndex w = Order::find(tile, step, at % kProductRows, at / kProductRows * 8 + v);
        if (w.out_channel >= out_channels || w.in_channel >= in_channels || w.row < 0 || w.col < 0)
          continue;
        const int64_t offset = w.out_channel * strides[0] + w.in_channel * strides[1] +
                               w.row * strides[2] + w.col * strides[3];
        const uint32_t bits = static_cast<const uint16_t*>(weight.data)[offset];
        octet.at[v / 2] |= bits << v % 2 * 16;
      }
      write(packed + index, octet);
    });
  }
};

template <class Order>
const Quad* pack_weights(Context& context, const ConvParams& params, int tiles, int steps) {
  const int64_t count = int64_t(tiles) * steps * kWeightSize;
  Quad* const packed = context.scratch<Quad>(count);
  const int64_t outputs = params.y.channels, inputs = params.x.channels;
  launch(context, flat_grid(count),
         PackWeights<Order>{params.weight, outputs, inputs, count, steps, packed});
  return packed;
}

}  // namespace aa::gpu
