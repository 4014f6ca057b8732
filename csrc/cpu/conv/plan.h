// Ways to evaluate a blur and a convolution along one axis, as
//
//     output = scatter * (products of (kinds * weight) with (gather * input))
//
// Two such plans, one per axis, describe the whole op. Borders and phases are in the tables, and
// the input gradient is the transposed plan.
//
// For samples x0..x3, taps a, b, c and two outputs at stride 1, the direct plan has 6 products:
//
//     gather   x0, x1, x2, x3          kinds  a, b, c
//     sums     x0 a + x1 b + x2 c, x1 a + x2 b + x3 c, which are the outputs
//
// Winograd's plan has 4, for the price of additions on both sides:
//
//     gather   x0 - x2, (x1 + x2) / 2, (x2 - x1) / 2, x3 - x1
//     kinds    a, a + b + c, a - b + c, c          (the weight transform)
//     sums     m0..m3, each one gathered value times its kind
//     scatter  m0 + m1 + m2, m1 - m2 + m3
//
// A blur before the convolution only lengthens the rows of `gather`. With channels, each product
// is a matrix product, [pixels, inputs] by [inputs, outputs], so the additions cost little.
#pragma once

#include "../base/table.h"

namespace aa::cpu {

// A gathered input times a combination of the weight's taps.
struct Product {
  int index;
  int kind;
};
using Products = Rows<Product>;

// Whether `b` makes the products of `a`, `shift` inputs further on.
template <class A, class B>
bool is_shifted(const A& a, const B& b, int shift) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [&](Product x, Product y) {
    return x.kind == y.kind && x.index + shift == y.index;
  });
}

// What each tap of the weight multiplies at each output, as a sum of input samples.
struct Patches {
  Axis axis;                    // with the outputs and the stride that an outer blur leaves
  std::vector<Table> by_phase;  // row `output * axis.width + tap`

  Span<Term> at(int phase, int output, int tap) const {
    return by_phase[phase][output * axis.width + tap];
  }
};

Patches row_patches(const ConvParams& params);
Patches col_patches(const ConvParams& params);

// The stride of all steps together.
int total_col_stride(const ConvParams& params);

// How much of the bias reaches each output of an axis, by phase.
using Gains = std::vector<std::vector<double>>;
Gains row_gains(const ConvParams& params);
Gains col_gains(const ConvParams& params);

struct AxisPlan {
  std::vector<Table> gathers;  // one, or one per phase
  Products products;
  std::vector<Table> scatters;  // likewise
  Table kinds;

  const Table& gather(int phase) const { return gathers[gathers.size() > 1 ? phase : 0]; }
  const Table& scatter(int phase) const { return scatters[scatters.size() > 1 ? phase : 0]; }
  int inputs() const { return gathers[0].size(); }
  int outputs() const { return scatters[0].size(); }
  bool scatters_in_place() const;

  AxisPlan transposed() const;
  // Only what outputs [begin, end) need.
  AxisPlan excerpt(int begin, int end) const;
};

// Gathers the blurred samples, and makes one product per output and tap.
AxisPlan direct_plan(const Patches& patches);

// Splits the taps by their remainder modulo the stride, which leaves stride-1 filters, and applies
// Winograd's minimal filtering to each. Three taps at stride 2 take 9 products per 4 outputs.
constexpr int kWinogradTile = 4;
bool has_winograd_plan(const Axis& axis);
// Merging the products that reach the same outputs shrinks the scatter, but each sum then needs
// several kinds of weights in cache at once.
AxisPlan winograd_plan(const Patches& patches, bool merge_sums);

// Gathers nothing: the blur is folded into the kinds, with separate ones near the borders.
struct FoldedPlan {
  std::vector<Products> products;  // by phase, over the input samples
  Table kinds;
};
FoldedPlan folded_plan(const Patches& patches);

}  // namespace aa::cpu
