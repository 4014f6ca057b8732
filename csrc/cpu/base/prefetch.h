// Kernels alternate between reading memory and working in cache, which would leave the memory bus
// idle half the time. A prefetcher asks for what comes next, a few lines per step of the work.
#pragma once

#include "runtime.h"

namespace aa::cpu {

class Prefetcher {
 public:
  Prefetcher() = default;

  // Rows [begin, end) of every channel of a view. They may run on into the next samples.
  template <class View>
  Prefetcher(const View& view, int64_t begin, int64_t end) {
    constexpr int64_t kSize = sizeof(*view.data);
    const int64_t pixels = (end - begin) * view.width;
    run_ = kSize * (view.planar ? pixels : view.channels);
    stride_ = kSize * (view.planar ? view.channel_stride : view.pixel_stride);
    runs_left_ = pixels > 0 ? (view.planar ? view.channels : pixels) : 0;
    if (run_ + kLine >= stride_ && runs_left_) run_ += stride_ * (runs_left_ - 1), runs_left_ = 1;
    next_run_ = reinterpret_cast<uintptr_t>(view.row(begin));
  }

  // Spreads the lines over this many calls of `step`, unless a pace is set already.
  void pace(int64_t steps) {
    if (lines_per_step_ || !runs_left_) return;
    const int64_t lines = runs_left_ * ceil_div(run_, kLine);
    lines_per_step_ = int(std::min<int64_t>(ceil_div(lines, std::max<int64_t>(steps, 1)), 64));
  }

  AA_INLINE void step() {
    if (at_ >= end_) {
      if (runs_left_ == 0) return;
      at_ = next_run_, end_ = next_run_ + run_;
      next_run_ += stride_, --runs_left_;
    }
    uintptr_t at = at_;
    for (const uintptr_t stop = std::min(at + lines_per_step_ * kLine, end_); at < stop;
         at += kLine)
      __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    at_ = at;
  }

 private:
  uintptr_t at_ = 0, end_ = 0, next_run_ = 0;
  int64_t run_ = 0, stride_ = 0, runs_left_ = 0;
  int lines_per_step_ = 0;
};

// What a kernel will read and write next.
struct Lookahead {
  Prefetcher input;
  Prefetcher output;

  void pace(int64_t steps) { input.pace(steps), output.pace(steps); }
  AA_INLINE void step() { input.step(), output.step(); }
};

}  // namespace aa::cpu
