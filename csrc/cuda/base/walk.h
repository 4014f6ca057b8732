// Walks: a thread takes one column of a run of channels, and steps down a strip of rows with a
// sliding window in registers.
//
// In channels_last, the run is read straight from device memory. In the contiguous layout the run
// is one channel and rows have any alignment, so a block moves whole planes through shared memory,
// 16 bytes at a time. A block stays within one sample, where offsets fit 32 bits.
#pragma once

#include "general.h"

namespace aa::gpu {

constexpr int kWalkThreads = 256;

// Whether offsets within a sample, and the number of blocks, fit 32 bits.
inline bool counts_fit(const FeatureMaps& x, const FeatureMaps& y) {
  return greater(greater(x.sample_size(), y.sample_size()), x.batch) <= kMaxInt / 2;
}

inline bool can_walk(const Context& context, DType dtype, const FeatureMaps& x,
                     const FeatureMaps& y) {
  return context.tuning.walks && dtype != DType::float64 && counts_fit(x, y);
}

// A plane is a channel, or in channels_last a range of channels. Its items are ordered by strip,
// column and run. A block takes several whole planes, or one of the `parts` of one plane.
struct Walk {
  static constexpr int kStagePadding = 32;  // per tensor, for alignment at both ends

  int lanes, steps, strip, planes;
  Divisor runs, columns, strips, parts, plane_groups;
  int planes_per_block = 1, items_per_part = 0;
  int stage_bytes = 0;

  Walk(const Context& context, const FeatureMaps& maps, int lanes, int steps, int columns,
       int max_runs = kMaxInt)
      : lanes(lanes), steps(steps), columns(columns) {
    const int all_runs = int(maps.channels / lanes);
    int per_plane = maps.channels_last ? lesser(all_runs, max_runs) : 1;
    while (all_runs % per_plane) --per_plane;
    runs = per_plane;
    planes = all_runs / per_plane;
    const Tuning& tuning = context.tuning;
    strips = ceil_div(steps, maps.channels_last ? tuning.strip : tuning.planar_strip);
    strip = ceil_div(steps, strips.value);
  }

  AA_INLINE int items_per_plane() const { return strips.value * columns.value * runs.value; }
  AA_INLINE int blocks_per_sample() const { return plane_groups.value * parts.value; }

  void share_out(int group_count, int part_count) {
    plane_groups = group_count;
    parts = part_count;
    planes_per_block = ceil_div(planes, group_count);
    items_per_part = ceil_div(items_per_plane(), part_count);
  }

  // Stages the planes of `tensors` if those of one block fit `limit` bytes.
  template <class T>
  bool stage(std::initializer_list<FeatureMaps> tensors, int limit) {
    int64_t bytes = 0;
    for (const FeatureMaps& maps : tensors)
      bytes += round_up<int64_t>(planes_per_block * maps.area() * sizeof(T), 16) + kStagePadding;
    if (tensors.begin()->channels_last || bytes > limit) return false;
    stage_bytes = int(bytes);
    return true;
  }

  // About one item per thread; more only in a block that stages a single plane.
  template <class T>
  Grid spread(const Context& context, std::initializer_list<FeatureMaps> tensors,
              int other_bytes = 0) {
    const Tuning& tuning = context.tuning;
    const int threads = tensors.begin()->channels_last ? tuning.threads : tuning.planar_threads;
    const int limit = lesser(tuning.stage_kib * 1024, context.gpu.shared_bytes - other_bytes);
    share_out(ceil_div(planes, greater(threads / items_per_plane(), 1)), 1);
    if (!stage<T>(tensors, limit))
      share_out(plane_groups.value, ceil_div(items_per_plane(), threads));
    return grid(tensors.begin()->batch, threads, other_bytes);
  }

  // Any `other_bytes` follow the staged planes.
  Grid grid(int64_t batch, int max_threads, int other_bytes) const {
    const int items = planes_per_block * items_per_part;
    const int threads = round_up(ceil_div(items, ceil_div(items, max_threads)), 32);
    return {batch * blocks_per_sample(), threads, stage_bytes + other_bytes};
  }
};

struct Item {
  int plane;    // within the block
  int offset;   // of the run within its plane
  int channel;  // the first of the run
  int column, first_step, end_step;
};

template <class T>
struct View {
  T* data;
  int plane_stride, row_stride, col_stride;

  AA_DEVICE View of(const Item& item) const {
    return {data + item.plane * plane_stride + item.offset, 0, row_stride, col_stride};
  }

  // An unsigned offset in bytes takes the fewest instructions.
  AA_DEVICE T* at(int row, int col) const {
    constexpr uint32_t kSize = sizeof(T);
    const uint32_t offset = row * (row_stride * kSize) + col * (col_stride * kSize);
    return reinterpret_cast<T*>(reinterpret_cast<char*>(data) + offset);
  }
};

// One block's part of a walk. The order of calls is `input` and `output`, `finish_loading`,
// `for_each_item`, `flush`.
template <class T, int V>
class Share {
 public:
  int sample, part, first_plane, planes, first_item, end_item;

  AA_DEVICE explicit Share(const Walk& walk) : sample(block_index()), walk_(walk) {
    part = walk.parts.split(sample);
    first_plane = lesser(walk.plane_groups.split(sample) * walk.planes_per_block, walk.planes);
    planes = lesser(walk.planes_per_block, walk.planes - first_plane);
    first_item = part * walk.items_per_part;
    end_item = lesser(first_item + planes * walk.items_per_part, planes * walk.items_per_plane());
  }

  AA_DEVICE View<T> in_place(const FeatureMaps& maps) const {
    const int step = maps.channels_last ? int(maps.channels) : 1;
    const int plane_stride = maps.channels_last ? walk_.runs.value * V : int(maps.area());
    return {static_cast<T*>(maps.data) + sample * maps.sample_size() + first_plane * plane_stride,
            plane_stride, step * maps.width, step};
  }

  AA_DEVICE View<T> output(const FeatureMaps& maps) {
    View<T> view = in_place(maps);
    if (!staged()) return view;
    // Both copies sit at the same distance from a 16-byte boundary.
    const int skew = int(reinterpret_cast<uintptr_t>(view.data) % 16);
    view.data = reinterpret_cast<T*>(shared_memory() + used_ + skew);
    used_ += round_up(planes * view.plane_stride * int(sizeof(T)) + skew, 16);
    return view;
  }

  AA_DEVICE View<T> input(const FeatureMaps& maps) {
    const View<T> view = output(maps);
    if (staged()) copy(view, in_place(maps), [](T* to, const T* from) { start_copy(to, from); });
    return view;
  }

  AA_DEVICE void finish_loading() const {
    if (!staged()) return;
    finish_copies();
    sync_block();
  }

  template <class Visit>
  AA_DEVICE void for_each_item(Visit visit) const {
    AA_NO_UNROLL for (int i = first_item + thread_index(); i < end_item; i += thread_count()) {
      Item item;
      item.plane = i;
      item.offset = walk_.runs.split(item.plane) * V;
      item.column = walk_.columns.split(item.plane);
      item.first_step = walk_.strips.split(item.plane) * walk_.strip;
      item.end_step = lesser(item.first_step + walk_.strip, walk_.steps);
      item.channel = (first_plane + item.plane) * walk_.runs.value * V + item.offset;
      visit(item);
    }
  }

  AA_DEVICE void flush(const View<T>& view, const FeatureMaps& maps) const {
    if (!staged()) return;
    sync_block();
    copy(in_place(maps), view, [](T* to, const T* from) { write(to, read<4>(from)); });
  }

 private:
  AA_DEVICE bool staged() const { return V == 1 && walk_.stage_bytes; }

  template <class Move>
  AA_DEVICE void copy(const View<T>& to, const View<T>& from, Move move_16_bytes) const {
    constexpr int kRun = kFullLanes<T>;
    const int count = planes * to.plane_stride, thread = thread_index();
    const int head = lesser(int(-reinterpret_cast<uintptr_t>(to.data) % 16 / sizeof(T)), count);
    const int tail = head + (count - head) / kRun * kRun;
    AA_NO_UNROLL for (int i = head + thread * kRun; i < tail; i += thread_count() * kRun)
        move_16_bytes(to.data + i, from.data + i);
    if (thread < head) to.data[thread] = from.data[thread];
    if (tail + thread < count) to.data[tail + thread] = from.data[tail + thread];
  }

  const Walk& walk_;
  int used_ = 0;
};

// A sample's phase at a period of 2.
AA_DEVICE Phase parity(const int64_t* phases, int64_t sample) {
  return phases ? Phase{int(phases[2 * sample] & 1), int(phases[2 * sample + 1] & 1)} : Phase{};
}

}  // namespace aa::gpu
