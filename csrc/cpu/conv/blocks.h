// Cuts a dense convolution into blocks whose gathered inputs fit in cache, and sorts each block's
// sums into classes that share their weights, so that each class is one matrix product.
#pragma once

#include "../base/resample.h"
#include "outliers.h"
#include "panels.h"
#include "plan.h"

namespace aa::cpu {

// The sums along one axis that have the same kinds at the same distances.
struct SumClass {
  struct Member {
    int sum;
    int source;
  };
  std::vector<Product> products;  // relative to a member's source
  std::vector<Member> members;
};

struct ClassifiedPlan : AxisPlan {
  std::vector<SumClass> classes;
  bool in_place;

  explicit ClassifiedPlan(AxisPlan plan);
  int sums() const { return products.size(); }
};

struct Block {
  int64_t index;
  int64_t sample, samples;
  int first_row;
  const ClassifiedPlan& rows;
};

enum class Pass { forward, input_grad, weight_grad };

// Both axes' plans, with the rows cut into bands and the batch into runs of `samples`.
struct Partition {
  struct Band {
    ClassifiedPlan rows;
    int first_row;
  };
  bool is_winograd;
  ClassifiedPlan cols;
  std::vector<Band> bands;
  int64_t samples;
};

class Blocks {
 public:
  // `depth` gathered channels of `value_bytes` each must fit; the count divides among `workers`.
  Blocks(const ConvParams& params, Pass pass, int64_t depth, int value_bytes, int64_t workers);

  // The same blocks under the direct plan.
  Blocks(const Blocks& winograd, const ConvParams& params, Pass pass);

  bool is_winograd() const { return cut_->is_winograd; }
  const ClassifiedPlan& cols() const { return cut_->cols; }
  const Phases& phases() const { return phases_; }
  int64_t count() const { return ceil_div(batch_, cut_->samples) * cut_->bands.size(); }

  Block operator[](int64_t index) const {
    const auto& [rows, first_row] = cut_->bands[index % cut_->bands.size()];
    const int64_t sample = index / cut_->bands.size() * cut_->samples;
    return {index, sample, std::min(cut_->samples, batch_ - sample), first_row, rows};
  }

  // Some samples of block `index`.
  Block part(int64_t index, int64_t sample, int64_t samples) const {
    const Block whole = (*this)[index];
    return {index, sample, samples, whole.first_row, whole.rows};
  }

  // The input of the block after `block` and the output of `block`, paced over its products.
  template <class T>
  Lookahead lookahead(const Block& block, const FeatureMaps& from, const FeatureMaps& to,
                      int64_t steps) const {
    Lookahead ahead;
    ahead.output = rows_of<T>(to, block, block.first_row, block.first_row + block.rows.outputs());
    if (block.index + 1 < count()) {
      const Block next = (*this)[block.index + 1];
      const Table& gather = next.rows.gather(phases_.row(next.sample));
      if (gather.size() > 0) {
        std::vector<int> used;
        gather.collect_columns(used);
        if (!used.empty()) ahead.input = rows_of<T>(from, next, used.front(), used.back() + 1);
      }
    }
    ahead.pace(steps);
    return ahead;
  }

  // Calls `body(row class, column class)`, after listing where that class's sums and their first
  // inputs lie in the block, in pixels times the given strides.
  template <class Body>
  void for_each_class(const Block& block, int64_t input_stride, int64_t sum_stride,
                      std::vector<int64_t>& inputs, std::vector<int64_t>& sums, Body&& body) const {
    for (const SumClass& down : block.rows.classes) {
      for (const SumClass& across : cols().classes) {
        const size_t count = block.samples * down.members.size() * across.members.size();
        inputs.resize(count), sums.resize(count);
        int64_t *input = inputs.data(), *sum = sums.data();
        for (int64_t sample = 0; sample < block.samples; ++sample) {
          for (const auto row : down.members) {
            const int64_t input_row = (sample * block.rows.inputs() + row.source) * cols().inputs();
            const int64_t sum_row = (sample * block.rows.sums() + row.sum) * cols().sums();
            for (const auto col : across.members) {
              *input++ = (input_row + col.source) * input_stride;
              *sum++ = (sum_row + col.sum) * sum_stride;
            }
          }
        }
        body(down, across);
      }
    }
  }

 private:
  template <class T>
  static Prefetcher rows_of(const FeatureMaps& maps, const Block& block, int begin, int end) {
    View<T> view = sample_view<T>(maps, block.sample);
    if (view.planar) view.channels *= block.samples;
    else end += int(block.samples - 1) * maps.height;
    return {view, begin, end};
  }

  Phases phases_;
  int64_t batch_;
  std::shared_ptr<const Partition> cut_;
};

// One thread's gathered inputs. Chunks that read the same channels of a block share them.
template <class T>
class GatheredInputs {
  using R = Accumulator<T>;

 public:
  const View<R>& gather(const FeatureMaps& from, const Blocks& blocks, const Block& block,
                        const Chunk& chunk, Resampler<R>& resample) {
    return gather(from, blocks, block, chunk, resample, [](int64_t) {});
  }

  // Calls `visit(sample)` on each sample that it reads, while that is in cache.
  template <class Visit>
  const View<R>& gather(const FeatureMaps& from, const Blocks& blocks, const Block& block,
                        const Chunk& chunk, Resampler<R>& resample, Visit&& visit) {
    if (&block.rows == rows_ && block.sample == sample_ && block.samples == samples_ &&
        chunk.input == input_ && chunk.inputs == view_.channels)
      return view_;
    rows_ = &block.rows, sample_ = block.sample, samples_ = block.samples, input_ = chunk.input;
    const int height = block.rows.inputs();
    // An odd number of cache lines per pixel spreads the rows of a tile over the cache's sets.
    const int64_t line = kLine / sizeof(R), stride = round_up(chunk.inputs, line) | line;
    view_ = interleaved_scratch(buffer_, block.samples * height, blocks.cols().inputs(),
                                chunk.inputs, stride);
    for (int64_t at = 0; at < block.samples; ++at) {
      const int64_t sample = block.sample + at;
      resample(sample_view<T>(from, sample).slice(chunk.input, chunk.inputs),
               view_.from_row(at * height), block.rows.gather(blocks.phases().row(sample)), 0,
               height, blocks.cols().gather(blocks.phases().col(sample)));
      visit(sample);
    }
    return view_;
  }

 private:
  Buffer<R> buffer_;
  View<R> view_{};
  const ClassifiedPlan* rows_ = nullptr;
  int64_t sample_ = 0, samples_ = 0, input_ = 0;
};

// One thread's verdicts on which samples of a block may go through Winograd's transforms.
template <class T>
class OutlierFilter {
 public:
  // A sample may have this share of drowned cells in each group of channels.
  OutlierFilter(int64_t groups, double most_drowned) : groups_(groups), most_(most_drowned) {}

  // Judges the rows that `block` reads of `from`, and those of its output in `grad`, if given, as
  // `gather(visit)` visits its samples. Then calls `body(first sample, samples, is_safe)` on each
  // run of samples with one verdict.
  template <class Gather, class Body>
  void for_each_run(const Blocks& blocks, const Block& block, const FeatureMaps& from,
                    const FeatureMaps* grad, Gather&& gather, Body&& body) {
    if (!blocks.is_winograd()) return body(block.sample, block.samples, true);
    if (block.index != judged_) {
      judged_ = block.index;
      safe_.clear();
      gather([&](int64_t sample) {
        rows_.clear();
        block.rows.gather(blocks.phases().row(sample)).collect_columns(rows_);
        const int end = block.first_row + block.rows.outputs();
        safe_.push_back(is_safe(from, sample, rows_) &&
                        (!grad || is_safe(*grad, sample, range(block.first_row, end))));
      });
    }
    for (int64_t first = 0, end; first < block.samples; first = end) {
      for (end = first + 1; end < block.samples && safe_[end] == safe_[first];) ++end;
      body(block.sample + first, end - first, bool(safe_[first]));
    }
  }

 private:
  bool is_safe(const FeatureMaps& maps, int64_t sample, const std::vector<int>& rows) {
    const int64_t depth = maps.channels / groups_;
    for (int64_t channel = 0; channel < maps.channels; channel += depth)
      if (scan_.drowned_share(sample_view<T>(maps, sample).slice(channel, depth), rows) > most_)
        return false;
    return true;
  }

  int64_t groups_;
  double most_;
  OutlierScan<T> scan_;
  int64_t judged_ = -1;
  std::vector<int> rows_;
  std::vector<char> safe_;
};

}  // namespace aa::cpu
