// Channels of one map in either layout, and copies between the layouts.
#pragma once

#include "runtime.h"

namespace aa::cpu {

// Interleaved: a pixel's channels are adjacent. Planar: a channel's pixels are adjacent.
template <class T>
struct View {
  T* data;
  int64_t channels;
  int width;
  int64_t pixel_stride;
  int64_t channel_stride;
  bool planar;
  const T* limit;        // A vector may be loaded from anywhere that keeps it below this.
  bool streams = false;  // Interleaved only: whether to write with `stream`.

  int64_t row_stride() const { return width * pixel_stride; }
  T* row(int64_t index) const { return data + index * row_stride(); }

  View from_row(int64_t first) const {
    View view = *this;
    view.data = row(first);
    return view;
  }

  View slice(int64_t first_channel, int64_t most) const {
    View view = *this;
    view.data += first_channel * channel_stride;
    view.channels = std::min(most, channels - first_channel);
    return view;
  }
};

template <class T>
View<T> sample_view(const FeatureMaps& maps, int64_t sample) {
  T* const data = static_cast<T*>(maps.data);
  const bool planar = !maps.channels_last || maps.channels == 1;
  return {data + sample * maps.sample_size(),
          maps.channels,
          maps.width,
          planar ? 1 : maps.channels,
          planar ? maps.area() : 1,
          planar,
          data + maps.batch * maps.sample_size()};
}

// A result too large for the cache is written past it, which saves reading it first.
template <class T>
bool outgrows_cache(const FeatureMaps& maps) {
  return maps.batch * maps.sample_size() * int64_t(sizeof(T)) >= (8 << 20);
}

// Whether such a result is interleaved, with pixels that are whole cache lines.
template <class T>
bool streams_pixels(const FeatureMaps& maps) {
  return outgrows_cache<T>(maps) && maps.channels_last && maps.channels * sizeof(T) % kLine == 0 &&
         reinterpret_cast<uintptr_t>(maps.data) % kLine == 0;
}

// Whether `rows` rows of each plane run straight on into the next plane.
template <class T>
bool whole_planes(const View<T>& view, int64_t rows) {
  return rows * view.width == view.channel_stride;
}

// Planar samples that are all treated alike as one sample, so that vectors span more planes.
inline FeatureMaps merge_planar_samples(FeatureMaps maps) {
  if (maps.channels_last && maps.channels > 1) return maps;
  return {maps.data, 1, maps.batch * maps.channels, maps.height, maps.width, false};
}

// Interleaved scratch whose pixels are padded to whole vectors, or to `pixel_stride`.
template <class R>
View<R> interleaved_scratch(Buffer<R>& buffer, int64_t height, int width, int64_t channels,
                            int64_t pixel_stride = 0) {
  if (!pixel_stride) pixel_stride = round_up(channels, kLanes<R>);
  const int64_t size = height * width * pixel_stride;
  R* const data = buffer.reserve(size);
  return {data, channels, width, pixel_stride, 1, false, data + size + kLanes<R>};
}

// Scratch without gaps, in the layout of `like`.
template <class R, class T>
View<R> scratch_like(const View<T>& like, Buffer<R>& buffer, int64_t height, int width) {
  View<R> view = interleaved_scratch(buffer, height, width, like.channels, like.channels);
  if (like.planar) view.pixel_stride = 1, view.channel_stride = height * width, view.planar = true;
  return view;
}

// Where each lane's plane starts. Spare lanes repeat the last plane, so that all can be loaded.
template <class T>
struct PlaneOffsets {
  int64_t of[kLanes<T>];

  AA_INLINE explicit PlaneOffsets(const View<T>& planes) {
    AA_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane)
      of[lane] = std::min<int64_t>(lane, planes.channels - 1) * planes.channel_stride;
  }
};

template <class S, class D>
void copy_run(const S* from, D* to, int64_t length) {
  for (int64_t at = 0; at < length; at += kLanes<S>)
    store_up_to(to + at, length - at, load_up_to(from + at, length - at));
}

// Copies bytes past the cache.
inline void stream_run(const void* from, void* to, int64_t bytes) {
  const auto* const source = static_cast<const char*>(from);
  auto* const target = static_cast<char*>(to);
  const int64_t head = std::min<int64_t>(-reinterpret_cast<uintptr_t>(to) % kLine, bytes);
  const int64_t tail = head + (bytes - head) / kLine * kLine;
  std::memcpy(target, source, head);
  for (int64_t at = head; at < tail; at += sizeof(Vec<float>))
    stream(reinterpret_cast<float*>(target + at),
           load(reinterpret_cast<const float*>(source + at)));
  std::memcpy(target + tail, source + tail, bytes - tail);
}

// Copies the first `pixels` pixels into interleaved scratch.
template <class T>
void read_pixels(const View<T> from, const View<Accumulator<T>> to, int64_t pixels) {
  constexpr int L = kLanes<T>;
  if (!from.planar) {
    for (int64_t pixel = 0; pixel < pixels; ++pixel) {
      for (int64_t channel = 0; channel < from.channels; channel += L) {
        const T* source = from.data + pixel * from.pixel_stride + channel;
        store(to.data + pixel * to.pixel_stride + channel, load_up_to(source, from.limit - source));
      }
    }
    return;
  }
  for (int64_t channel = 0; channel < from.channels; channel += L) {
    const View<T> planes = from.slice(channel, L);
    const PlaneOffsets<T> offsets(planes);
    const auto copy_block = [&](int64_t at, int count) AA_LAMBDA {
      Vec<T> block[L];
      AA_UNROLL
      for (int lane = 0; lane < L; ++lane)
        block[lane] = load_up_to(planes.data + offsets.of[lane] + at, count);
      transpose(block);
      AA_UNROLL
      for (int pixel = 0; pixel < L; ++pixel)
        if (pixel < count) store(to.data + (at + pixel) * to.pixel_stride + channel, block[pixel]);
    };
    if (pixels < L) copy_block(0, int(pixels));
    else
      for (int64_t at = 0; at < pixels; at += L) copy_block(std::min(at, pixels - L), L);
  }
}

// Copies the first `pixels` pixels out of interleaved scratch.
template <class T>
void write_pixels(const View<Accumulator<T>> from, const View<T> to, int64_t pixels) {
  constexpr int L = kLanes<T>;
  if (!to.planar) {
    if (from.pixel_stride == to.channels && to.pixel_stride == to.channels)
      return copy_run(from.data, to.data, pixels * to.channels);
    // Without gaps between the pixels, each overwrites the excess of the one before.
    const int64_t following = to.pixel_stride == to.channels ? to.channels : 0;
    for (int64_t pixel = 0; pixel < pixels; ++pixel) {
      const int64_t room = to.channels + (pixels - 1 - pixel) * following;
      for (int64_t at = 0; at < to.channels; at += L)
        store_up_to(to.data + pixel * to.pixel_stride + at, room - at,
                    load(from.data + pixel * from.pixel_stride + at));
    }
    return;
  }
  for (int64_t channel = 0; channel < to.channels; channel += L) {
    const View<T> planes = to.slice(channel, L);
    const auto copy_block = [&](int64_t at, int count, int64_t lanes) AA_LAMBDA {
      Vec<T> block[L];
      const Accumulator<T>* source = from.data + at * from.pixel_stride + channel;
      AA_UNROLL
      for (int pixel = 0; pixel < L; ++pixel) {
        block[pixel] = load(source);
        if (pixel + 1 < count) source = opaque(source + from.pixel_stride);
      }
      transpose(block);
      T* target = planes.data + at;
      AA_UNROLL
      for (int lane = 0; lane < L; ++lane) {
        if (lane < lanes) store_up_to(target, count, block[lane]);
        if (lane + 1 < lanes) target = opaque(target + planes.channel_stride);
      }
    };
    if (pixels < L) {
      copy_block(0, int(pixels), planes.channels);
    } else if (planes.channels < L) {
      for (int64_t at = 0; at < pixels; at += L)
        copy_block(std::min(at, pixels - L), L, planes.channels);
    } else {
      for (int64_t at = 0; at < pixels; at += L) copy_block(std::min(at, pixels - L), L, L);
    }
  }
}

}  // namespace aa::cpu
