#include "conv_blocks.h"

#include <cstdlib>

namespace aa::cpu {
int64_t knob(const char* name, int64_t fallback) {
  const char* value = std::getenv(name);
  return value ? std::atoll(value) : fallback;
}
namespace {

// Winograd's transforms cost the same at any depth, and must be repaid by the products saved.
bool winograd_pays(const ConvParams& p) {
  const int64_t inputs = p.x.channels / p.groups, outputs = p.y.channels / p.groups;
  return std::min(inputs, outputs) >= knob("WMIN", 16) && inputs * outputs >= knob("WPROD", 2048);
}

AxisPlan plan(const ConvParams& params, const Patches& patches, bool transpose) {
  const bool winograd = winograd_pays(params) && has_winograd_plan(patches.axis);
  const AxisPlan forward = winograd ? winograd_plan(patches) : direct_plan(patches);
  return transpose ? forward.transposed() : forward;
}

AxisPlan whole(const AxisPlan& plan) { return plan.excerpt(0, plan.outputs()); }

}  // namespace

ClassifiedPlan::ClassifiedPlan(AxisPlan plan)
    : AxisPlan(std::move(plan)), in_place(scatters_in_place()) {
  for (int sum = 0; sum < sums(); ++sum) {
    const Span<Product> terms = products[sum];
    const int source = terms.size() ? terms[0].index : 0;
    auto match = std::find_if(classes.begin(), classes.end(), [&](const SumClass& other) {
      return is_shifted(other.products, terms, source);
    });
    if (match == classes.end()) {
      match = classes.emplace(classes.end());
      for (const Product& term : terms) match->products.push_back({term.index - source, term.kind});
    }
    match->members.push_back({sum, source});
  }
}

Blocks::Blocks(const ConvParams& params, bool transpose, int64_t depth, int value_bytes,
               int64_t workers)
    : phases_(params.phase, params.conv),
      cols_(whole(plan(params, col_patches(params), transpose))),
      batch_(params.x.batch) {
  const AxisPlan rows = plan(params, row_patches(params), transpose);
  const int height = rows.outputs();
  // Many classes need a large block to give each enough rows; few are better off in the L2 cache.
  const bool many_classes = winograd_pays(params) && cols_.classes.size() > 3;
  const int64_t most_bytes = many_classes ? knob("WBYTES", 8 << 20) : knob("DBYTES", 256 << 10);
  const int64_t least_sums = many_classes ? 0 : knob("DSUMS", 96) * cols_.classes.size() * cols_.classes.size();
  const int64_t most_sums = knob("WSUMS", 4096);
  const double sums = std::max(double(rows.products.size()) * cols_.sums(), 1.0);
  const double bytes = std::max(double(rows.inputs()) * cols_.inputs() * depth * value_bytes, 1.0);
  const double samples = std::max(std::min(most_bytes / bytes, most_sums / sums), least_sums / sums);
  samples_ = even_part(ceil_div(batch_, workers), int64_t(samples + 0.25));
  int64_t bands = samples < 0.75 ? int64_t(1 / samples + 0.75) : 1;
  if (batch_ < workers) bands = round_up(bands, ceil_div(workers, batch_));
  const int unit = many_classes || transpose ? kWinogradTile * (transpose ? params.conv.rows.stride : 1) : 1;
  band_height_ = int(round_up(ceil_div(height, bands), unit));
  for (int row = 0; row < height; row += band_height_)
    bands_.emplace_back(rows.excerpt(row, std::min(row + band_height_, height)));
}

}  // namespace aa::cpu
