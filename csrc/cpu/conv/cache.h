// Keeps the tables of small convolutions, which take longer to build than to use.
#pragma once

#include <memory>
#include <string>
#include <unordered_map>

#include "../../common/params.h"

namespace aa::cpu {

// `build()`, which may depend on the geometry in `p` and on `extra`, but on no tensor's values.
template <class Build>
auto cached_tables(const ConvParams& p, std::initializer_list<int64_t> extra, Build build) {
  using Tables = std::shared_ptr<const decltype(build())>;
  constexpr int64_t kMostTerms = 16384, kMostKept = 128;
  const auto make = [&] { return std::make_shared<const decltype(build())>(build()); };
  const auto terms = [](const Axis& blur, const Axis& conv, const Axis& outer) {
    return double(std::max(blur.size, conv.extent)) * conv.period * conv.width *
           (blur.width + outer.width);
  };
  if (terms(p.filter.rows, p.conv.rows, p.outer.rows) +
          terms(p.filter.cols, p.conv.cols, p.outer.cols) >
      kMostTerms)
    return make();
  thread_local std::string key;  // With a cache for each thread, a fork inherits no lock.
  thread_local std::unordered_map<std::string, Tables> kept;
  const auto add = [](const auto* values, size_t count) {
    key.append(reinterpret_cast<const char*>(values), count * sizeof *values);
  };
  const int64_t sizes[] = {p.x.batch, p.x.channels,     p.y.channels,
                           p.groups,  int64_t(p.dtype), p.phase != nullptr};
  key.clear();
  add(sizes, std::size(sizes)), add(extra.begin(), extra.size()), add(&p.conv, 1);
  for (const Filter& filter : {p.filter, p.outer}) {
    add(static_cast<const Window*>(&filter), 1);
    if (filter.row_taps)
      add(filter.row_taps, filter.rows.width), add(filter.col_taps, filter.cols.width);
  }
  if (const auto found = kept.find(key); found != kept.end()) return found->second;
  if (kept.size() == kMostKept) kept.clear();
  return kept.emplace(key, make()).first->second;
}

}  // namespace aa::cpu
