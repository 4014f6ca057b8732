// Cuts a batch of maps into tasks.
#pragma once

#include "view.h"

namespace aa::cpu {

struct Tile {
  int64_t sample;
  int64_t channel;
  int64_t channels;
  int band;
  int begin;  // rows
  int end;

  template <class T>
  View<T> of(const FeatureMaps& maps) const {
    return sample_view<T>(maps, sample).slice(channel, channels);
  }
};

// Tasks in memory order: by sample, then by group of channels, then by band of rows.
struct Tiling {
  int64_t batch;
  int64_t channels;
  int height;
  int64_t group;
  int band_height;

  // Planar maps go in groups of `planes`, and interleaved ones with all their channels.
  Tiling(const FeatureMaps& maps, int64_t planes)
      : batch(maps.batch),
        channels(maps.channels),
        height(maps.height),
        group(maps.channels_last ? channels : std::min(planes, channels)),
        band_height(maps.height) {}

  // Equal bands of at most `rows` rows, or a multiple of `unit` just above that.
  Tiling& limit_rows(int64_t rows, int unit = 1) {
    if (rows < band_height) band_height = int(round_up(even_part(height, rows), unit));
    return *this;
  }

  // Cuts the bands further if there are too few tasks to keep the threads evenly busy.
  Tiling& share_among_threads(int unit = 1) {
    const int64_t threads = thread_count(), slabs = batch * groups();
    if (count() % threads == 0 || count() >= 8 * threads) return *this;
    const int64_t wanted = slabs == 1 ? round_up(bands(), threads) : threads * bands();
    return limit_rows(ceil_div(height, wanted), unit);
  }

  int64_t groups() const { return ceil_div(channels, group); }
  int bands() const { return int(ceil_div(height, band_height)); }
  int64_t per_sample() const { return groups() * bands(); }
  int64_t count() const { return batch * per_sample(); }
  int band_begin(int band) const { return band * band_height; }
  int band_end(int band) const { return std::min(band_begin(band) + band_height, height); }

  Tile operator[](int64_t task) const {
    const int band = int(task % bands());
    const int64_t slab = task / bands(), channel = slab % groups() * group;
    return {slab / groups(),  channel,       std::min(group, channels - channel), band,
            band_begin(band), band_end(band)};
  }

  // Calls `body(begin, end)` on ranges of tasks, in parallel. `large` sizes the work.
  template <class Body>
  void run(const FeatureMaps& large, Body body) const {
    parallel_for(count(), large.sample_size() / per_sample(), body);
  }
};

}  // namespace aa::cpu
