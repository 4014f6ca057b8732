#include "resample.h"

namespace aa::cpu {
namespace {

constexpr int kRowsTogether = 4;  // planar rows that share one walk through the column table

}  // namespace

template <class R>
template <class S>
void Resampler<R>::planar_rows(const View<S>& from, const View<R>& to, const Table& rows, int begin,
                               int count, const Table& cols) {
  constexpr int L = kLanes<R>, kColumn = kRowsTogether * L;
  const int width = from.width;
  R* const filtered = filtered_.reserve(round_up(width, L) * kColumn);
  const PlaneOffsets<S> offsets(from);
  for (int row = 0; row < count; ++row) {
    const Span<Term> terms = rows[begin + row];
    for (int col = 0; col < width; col += L) {
      ahead.step();
      Vec<R> sums[L] = {};
      for (const Term& term : terms) {
        // Lanes past the end of a row become columns that the table never names.
        const S* source = from.data + int64_t(term.index) * width + col;
        const int64_t readable = from.limit - source - offsets.of[L - 1];
        const R weight = term.weight<R>();
        if (__builtin_expect(readable >= L, 1)) {
          AA_UNROLL
          for (int lane = 0; lane < L; ++lane)
            sums[lane] += weight * load(source + offsets.of[lane]);
        } else {
          Vec<R> values[L];
          for (int lane = 0; lane < L; ++lane)
            values[lane] = load_strided(source + offsets.of[lane], 1, readable);
          AA_UNROLL
          for (int lane = 0; lane < L; ++lane) sums[lane] += weight * values[lane];
        }
      }
      transpose(sums);
      R* const target = opaque(filtered + int64_t(col) * kColumn + row * L);
      AA_UNROLL
      for (int lane = 0; lane < L; ++lane) store(target + lane * kColumn, sums[lane]);
    }
  }
  const int64_t row_stride = to.row_stride(), pixel_stride = to.pixel_stride;
  const auto filter_columns = [&](auto together) AA_LAMBDA {
    for (int col = 0, last = cols.size(); col < last; ++col) {
      if (col % 8 == 0) ahead.step();
      Vec<R> sums[together] = {};
      for (const Term& term : cols[col]) {
        const R* source = opaque(filtered + int64_t(term.index) * kColumn);
        AA_UNROLL
        for (int row = 0; row < together.value; ++row)
          sums[row] += term.weight<R>() * load(source + row * L);
      }
      AA_UNROLL
      for (int row = 0; row < together.value; ++row)
        store(to.data + row * row_stride + col * pixel_stride, sums[row]);
    }
  };
  if (count == 4) filter_columns(Constant<4>{});
  else if (count == 3) filter_columns(Constant<3>{});
  else if (count == 2) filter_columns(Constant<2>{});
  else filter_columns(Constant<1>{});
}

// Too few planes to fill a vector: the filtered rows of one stand in for planes.
template <class R>
template <class S, class D>
void Resampler<R>::single_plane(const View<S>& from, const View<D>& to, const Table& rows,
                                int begin, int end, const Table& cols) {
  constexpr int L = kLanes<R>;
  const int64_t stride = round_up(from.width, L) | L;
  R* const lines = lines_.reserve(kRowsTogether * L * stride);
  const Table unchanged = identity_table(kRowsTogether);
  for (int row = begin; row < end;) {
    // Lane l holds `height` consecutive rows, so that the lanes lie evenly in the result.
    const int height = std::clamp((end - row) / L, 1, kRowsTogether);
    const int lanes = std::min(L, end - row);
    for (int line = 0; line < lanes * height; ++line)
      sum_terms_to_scratch(lines + line * stride, from.width, from.data, from.width,
                           rows[row + line], from.limit);
    const View<R> source{lines,
                         lanes,
                         int(stride),
                         1,
                         height * stride,
                         true,
                         lines + kRowsTogether * L * stride + L};
    const View<R> result = interleaved_scratch(result_, height, to.width, lanes);
    planar_rows(source, result, unchanged, 0, height, cols);
    const int64_t pixels = int64_t(height) * to.width;
    write_pixels(result, View<D>{to.row(row - begin), lanes, to.width, 1, pixels, true, to.limit},
                 pixels);
    row += lanes * height;
  }
}

template <class R>
template <class S, class D>
void Resampler<R>::interleaved_row(const View<S>& from, const View<D>& row, Span<Term> terms,
                                   const Table& cols) {
  D* const to = row.data;
  const int64_t to_stride = row.pixel_stride;
  const bool streams = row.streams;
  const int64_t channels = from.channels, row_stride = from.row_stride();
  const int64_t pixel_stride = from.pixel_stride;
  const int width = cols.size();
  // One pass streams better than two, so take it unless it makes clearly more loads.
  const int64_t one_pass = terms.size() * cols.entries();
  const int64_t two_passes = int64_t(terms.size() + 2) * from.width + cols.entries();
  if (channels >= kLanes<R> && one_pass <= two_passes) {
    for (int col = 0; col < width; ++col) {
      ahead.step();
      const Span<Term> across = cols[col];
      weighted_sum(to + col * to_stride, channels, streams, [&](auto&& visit) AA_LAMBDA {
        for (const Term& down : terms) {
          const S* line = from.data + down.index * row_stride;
          for (const Term& term : across)
            visit(line + term.index * pixel_stride, down.weight<R>() * term.weight<R>());
        }
      });
    }
    return;
  }
  const bool whole_row = pixel_stride == channels;
  const int64_t stride = whole_row ? channels : round_up(channels, kLanes<R>);
  R* const filtered = filtered_.reserve(from.width * stride);
  for (int col = 0; col < (whole_row ? 1 : from.width); ++col)
    sum_terms_to_scratch(filtered + col * stride, whole_row ? row_stride : channels,
                         from.data + col * pixel_stride, row_stride, terms, from.limit);
  if (channels >= kLanes<R>) {
    for (int col = 0; col < width; ++col) {
      ahead.step();
      sum_terms(to + col * to_stride, channels, streams, filtered, stride, cols[col]);
    }
    return;
  }
  // A pixel is less than a vector. In a row without gaps, its successors overwrite the excess.
  for (int col = 0; col < width; ++col) {
    Vec<R> sum{};
    for (const Term& term : cols[col])
      sum += term.weight<R>() * load(filtered + term.index * stride);
    store_up_to(to + col * to_stride, to_stride == channels ? (width - col) * channels : channels,
                sum);
  }
}

template <class R>
template <class S, class D>
void Resampler<R>::operator()(const View<S>& from, const View<D>& to, const Table& rows, int begin,
                              int end, const Table& cols) {
  constexpr int L = kLanes<R>;
  if (!from.planar && !to.planar) {
    ahead.pace(int64_t(end - begin) * to.width);
    for (int row = begin; row < end; ++row)
      interleaved_row(from, to.from_row(row - begin), rows[row], cols);
    return;
  }
  if (from.planar && to.planar && 2 * from.channels <= L && end - begin >= L) {
    for (int64_t plane = 0; plane < from.channels; ++plane)
      single_plane(from.slice(plane, 1), to.slice(plane, 1), rows, begin, end, cols);
    return;
  }
  const int64_t steps_per_row = ceil_div(from.width, L) + to.width / (8 * kRowsTogether);
  ahead.pace(ceil_div(from.channels, L) * (end - begin) * steps_per_row);
  const int64_t group = from.planar ? L : from.channels;
  for (int64_t channel = 0; channel < from.channels; channel += group) {
    const View<S> source = from.slice(channel, group);
    for (int row = begin; row < end; row += kRowsTogether) {
      const int count = std::min(kRowsTogether, end - row);
      const View<D> target = to.slice(channel, group).from_row(row - begin);
      if constexpr (std::is_same_v<D, R>) {
        if (!to.planar) {
          planar_rows(source, target, rows, row, count, cols);
          continue;
        }
      }
      const View<R> result = interleaved_scratch(result_, count, to.width, source.channels);
      if (from.planar) {
        planar_rows(source, result, rows, row, count, cols);
      } else {
        for (int at = 0; at < count; ++at)
          interleaved_row(source, result.from_row(at), rows[row + at], cols);
      }
      write_pixels(result, target, int64_t(count) * to.width);
    }
  }
}

#define AA_INSTANTIATE(S, D)                                                          \
  template void Resampler<Accumulator<S>>::operator()(const View<S>&, const View<D>&, \
                                                      const Table&, int, int, const Table&);
AA_INSTANTIATE(double, double)
AA_INSTANTIATE(float, float)
AA_INSTANTIATE(Half, Half)
AA_INSTANTIATE(Half, float)
AA_INSTANTIATE(float, Half)
AA_INSTANTIATE(BFloat16, BFloat16)
AA_INSTANTIATE(BFloat16, float)
AA_INSTANTIATE(float, BFloat16)

}  // namespace aa::cpu
