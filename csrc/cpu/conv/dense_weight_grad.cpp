// The weight gradient of a dense or grouped blur + convolution: each block's gathered inputs times
// its output gradient under the transposed scatter, folded from kinds back into taps.
#include "../kernels.h"
#include "blocks.h"

namespace aa::cpu {
namespace {

constexpr int64_t kMostMembers = 192;  // per pass of a register tile

// One input channel under one product of a class.
struct WeightRow {
  int64_t offset;  // of its inputs
  int64_t channel;
  int product;
};

// Holds one thread's scratch for the matrix products.
template <class R>
class Correlator {
 public:
  explicit Correlator(const PanelLayout<R>& layout) : layout_(layout) {}

  Lookahead ahead;

  void operator()(const Blocks& blocks, const Block& block, const Chunk& chunk,
                  const View<R>& inputs, const View<R>& grads, R* totals) {
    blocks.for_each_class(block, inputs.pixel_stride, grads.pixel_stride, input_offsets_,
                          grad_offsets_, [&](const SumClass& down, const SumClass& across) {
                            list_rows(down, across, block.rows.kinds, blocks.cols().kinds, inputs);
                            const int64_t count = input_offsets_.size(),
                                          step = even_part(count, kMostMembers);
                            for (int64_t first = 0; first < count; first += step)
                              with_tile_vectors(layout_.vectors(), [&](auto vectors) {
                                correlate<vectors>(chunk, inputs.data, grads.data, first,
                                                   std::min(step, count - first), totals);
                              });
                          });
  }

 private:
  struct Fold {
    int64_t offset;
    R coefficient;
  };

  void list_rows(const SumClass& down, const SumClass& across, const Table& row_kinds,
                 const Table& col_kinds, const View<R>& inputs) {
    offsets_.clear();
    folds_ = Rows<Fold>();
    for (const Product& row : down.products) {
      for (const Product& col : across.products) {
        offsets_.push_back(row.index * inputs.row_stride() + col.index * inputs.pixel_stride);
        for (const Term& a : row_kinds[row.kind])
          for (const Term& b : col_kinds[col.kind])
            folds_.add({layout_.tap_offset(a.index, b.index), R(a.wide * b.wide)});
        folds_.end_row();
      }
    }
  }

  template <int Vectors>
  __attribute__((noinline)) void correlate(const Chunk& chunk, const R* inputs, const R* grads,
                                           int64_t first, int64_t count, R* totals) {
    constexpr int L = kLanes<R>, kWidth = Vectors * L;
    R* const packed = packed_.reserve(chunk.panels * count * kWidth);
    for (int64_t member = 0; member < count; ++member) {
      for (int64_t index = 0; index < chunk.panels; ++index) {
        const R* const from = grads + grad_offsets_[first + member] +
                              (layout_.panel(chunk.first_panel + index).output - chunk.output);
        AA_UNROLL
        for (int v = 0; v < Vectors; ++v)
          store(packed + (index * count + member) * kWidth + v * L, load(from + v * L));
      }
    }
    const int64_t* const members = input_offsets_.data() + first;
    const int64_t depth = layout_.depth();
    WeightRow next{offsets_.empty() ? 0 : offsets_[0], 0, 0};
    while (next.product < folds_.size()) {
      WeightRow tile_rows[kTileRows];
      int used = 0;
      for (; used < kTileRows && next.product < folds_.size(); ++used) {
        tile_rows[used] = {offsets_[next.product] + next.channel, next.channel, next.product};
        if (++next.channel == depth) next.channel = 0, ++next.product;
      }
      for (int64_t index = 0; index < chunk.panels; ++index) {
        const R* const group =
            inputs + (layout_.panel(chunk.first_panel + index).input - chunk.input);
        const R* rows[kTileRows];
        AA_UNROLL
        for (int row = 0; row < kTileRows; ++row)
          rows[row] = group + tile_rows[std::min(row, used - 1)].offset;
        ahead.step();
        R* const panel = totals + index * layout_.panel_size();
        for (int row = 0; row < used; ++row)
          for (const Fold& fold : folds_[tile_rows[row].product])
            for (int at = 0; at < kWidth; at += kLine / sizeof(R))
              __builtin_prefetch(panel + fold.offset + tile_rows[row].channel * kWidth + at);
        RegisterTile<R, Vectors> tile;
        tile.multiply(rows, packed + index * count * kWidth, count,
                      [=](int64_t k) { return members[k]; });
        AA_UNROLL
        for (int row = 0; row < kTileRows; ++row) {
          if (row >= used) break;
          for (const Fold& fold : folds_[tile_rows[row].product]) {
            R* const to = panel + fold.offset + tile_rows[row].channel * kWidth;
            AA_UNROLL
            for (int v = 0; v < Vectors; ++v)
              store(to + v * L, load(to + v * L) + fold.coefficient * tile.sums[row][v]);
          }
        }
      }
    }
  }

  const PanelLayout<R>& layout_;
  Buffer<R> packed_;
  Rows<Fold> folds_;              // by product
  std::vector<int64_t> offsets_;  // likewise
  std::vector<int64_t> input_offsets_, grad_offsets_;
};

template <class T>
void weight_grad(const ConvParams& params) {
  using R = Accumulator<T>;
  const PanelLayout<R> layout(params, false);
  const int64_t chunks = layout.chunks().size(), threads = thread_count();
  // Threads split the blocks into parts, each with its own copy of the gradient, as far as the
  // input outweighs those copies. The rest split the chunks, and gather the same blocks.
  const int64_t affordable = 2 * params.x.batch * params.x.sample_size() / layout.size();
  const int64_t wanted = std::clamp(affordable, ceil_div(threads, chunks), threads);
  const Blocks usual(params, Pass::weight_grad, layout.chunks()[0].inputs, sizeof(R), wanted);
  Lazy<Blocks> direct;  // for samples with outliers
  const int64_t parts = std::min(wanted, usual.count());
  const int64_t splits = std::min(threads / parts, chunks);
  // With one block, a chunk is complete at once and goes from cache straight to the result.
  const bool at_once = usual.count() == 1;
  const Buffer<R> partial(at_once ? 0 : parts * layout.size());
  const auto sum_share = [&](int64_t part, int64_t split) {
    Resampler<R> resample;
    GatheredInputs<T> inputs;
    // Each entry sums over the whole map, so it drowns only if most of the cells do.
    OutlierFilter<T> outliers(params.groups, 0.5);
    Correlator<R> correlate(layout);
    Buffer<R> buffer, own_totals;
    const auto add = [&](const Blocks& blocks, const Block& block, const Chunk& chunk, R* totals) {
      const Table down = block.rows.scatter(0).transposed();
      const Table across = blocks.cols().scatter(0).transposed();
      const View<R>& gathered = inputs.gather(params.x, blocks, block, chunk, resample);
      const View<R> grads = interleaved_scratch(buffer, block.samples * down.size(), across.size(),
                                                chunk.outputs, layout.sum_stride());
      for (int64_t at = 0; at < block.samples; ++at) {
        const View<T> grad = sample_view<T>(params.y, block.sample + at);
        resample(grad.slice(chunk.output, chunk.outputs).from_row(block.first_row),
                 grads.from_row(at * down.size()), down, 0, down.size(), across);
      }
      correlate(blocks, block, chunk, gathered, grads, totals);
    };
    const Chunk* const first = &layout.chunks()[split * chunks / splits];
    const Chunk* const last = &layout.chunks()[(split + 1) * chunks / splits - 1];
    const int64_t begin = part * usual.count() / parts, end = (part + 1) * usual.count() / parts;
    for (int64_t index = begin; index < end; ++index) {
      const Block block = usual[index];
      const int64_t passes = std::max<int64_t>(block.samples * block.rows.products.entries() *
                                                   usual.cols().products.entries() / kMostMembers,
                                               block.rows.kinds.size() * usual.cols().kinds.size());
      correlate.ahead =
          usual.lookahead<T>(block, params.x, params.y,
                             passes * layout.depth() / kTileRows * layout.panels() / splits);
      for (const Chunk* chunk = first; chunk <= last; ++chunk) {
        const int64_t size = chunk->panels * layout.panel_size();
        R* const totals = at_once ? own_totals.reserve(size)
                                  : partial.data() + part * layout.size() +
                                        chunk->first_panel * layout.panel_size();
        if (index == begin) std::fill_n(totals, size, 0);
        outliers.for_each_run(
            usual, block, params.x, &params.y,
            [&](auto visit) { inputs.gather(params.x, usual, block, *chunk, resample, visit); },
            [&](int64_t sample, int64_t samples, bool is_safe) {
              const Blocks& blocks = is_safe ? usual : direct.get(usual, params, Pass::weight_grad);
              add(blocks, blocks.part(index, sample, samples), *chunk, totals);
            });
        if (at_once)
          layout.template unpack<T>(chunk->first_panel, chunk->first_panel + chunk->panels, totals,
                                    1);
      }
    }
  };
  const int64_t cost = params.y.batch * params.y.sample_size() * (1 + layout.depth() / 8);
  parallel_for(parts * splits, cost / (parts * splits), [&](int64_t begin, int64_t end) {
    for (int64_t share = begin; share < end; ++share) sum_share(share / splits, share % splits);
  });
  if (at_once) return;
  parallel_for(layout.panels(), parts * layout.panel_size(), [&](int64_t begin, int64_t end) {
    layout.template unpack<T>(begin, end, partial.data() + begin * layout.panel_size(), parts);
  });
}

}  // namespace

void dense_conv_weight_grad(const ConvParams& params) {
  with_dtype(params.dtype, [&](auto type) { weight_grad<decltype(type)>(params); });
}

}  // namespace aa::cpu
