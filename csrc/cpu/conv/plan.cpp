#include "plan.h"

namespace aa::cpu {
namespace {

using Terms = std::vector<Term>;

template <class A, class B>
bool same_terms(const A& a, const B& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](const Term& x, const Term& y) {
    return x.index == y.index && x.wide == y.wide;
  });
}

void accumulate(Terms& terms, int index, double weight) {
  for (Term& term : terms)
    if (term.index == index) return void(term = {index, term.wide + weight});
  terms.push_back({index, weight});
}

template <class Range>
void add_row(Table& table, const Range& terms) {
  for (const Term& term : terms) table.add(term);
  table.end_row();
}

int find_or_add_row(Table& table, const Terms& terms) {
  for (int row = table.size() - 1; row >= 0; --row)
    if (same_terms(table[row], terms)) return row;
  add_row(table, terms);
  return table.size() - 1;
}

Patches make_patches(const Table& blur, const Axis& axis, Mode mode, int phases) {
  Patches patches{axis, std::vector<Table>(phases, Table(blur.columns()))};
  for (int phase = 0; phase < phases; ++phase) {
    Table& table = patches.by_phase[phase];
    const int64_t rows = int64_t(axis.out) * axis.width;
    table.reserve(rows, rows * (blur.entries() / blur.size() + 1));
    for (int output = 0; output < axis.out; ++output) {
      const int position = axis.position(output, phase, mode);
      for (int tap = 0; tap < axis.width; ++tap) {
        const int source = axis.source(position, tap, mode);
        source == kOutside ? table.end_row() : add_row(table, blur[source]);
      }
    }
  }
  return patches;
}

// A blur of the outputs is the same blur of each tap's patches.
Patches blur_outputs(const Patches& patches, const Table& outer, int stride) {
  Patches result{patches.axis, {Table(patches.by_phase[0].columns())}};
  result.axis.out = outer.size(), result.axis.stride *= stride;
  Terms terms;
  for (int output = 0; output < outer.size(); ++output) {
    for (int tap = 0; tap < patches.axis.width; ++tap) {
      terms.clear();
      for (const Term& blur : outer[output])
        for (const Term& term : patches.at(0, blur.index, tap))
          accumulate(terms, term.index, blur.wide * term.wide);
      add_row(result.by_phase[0], terms);
    }
  }
  return result;
}

Gains gains(const Axis& axis, Mode mode, int phases) {
  Gains result(phases, std::vector<double>(axis.out));
  for (int phase = 0; phase < phases; ++phase)
    for (int output = 0; output < axis.out; ++output)
      result[phase][output] = axis.position(output, phase, mode) != kOutside;
  return result;
}

Gains gains(const Table& outer) {
  Gains result(1, std::vector<double>(outer.size()));
  for (int output = 0; output < outer.size(); ++output)
    for (const Term& term : outer[output]) result[0][output] += term.wide;
  return result;
}

// Whether two rows of the patches agree at every phase.
bool same_patch(const Patches& patches, int first, int second) {
  return std::all_of(patches.by_phase.begin(), patches.by_phase.end(),
                     [&](const Table& table) { return same_terms(table[first], table[second]); });
}

// Whether `output` sees what the output before it saw, moved by one stride.
bool follows_on(const Patches& patches, int output) {
  const Axis& axis = patches.axis;
  for (int tap = 0; tap + axis.stride < axis.width; ++tap)
    if (!same_patch(patches, output * axis.width + tap,
                    (output - 1) * axis.width + tap + axis.stride))
      return false;
  return true;
}

// On a small map, the outer taps only ever see zero padding. At least one tap stays.
std::vector<int> used_taps(const Patches& patches) {
  std::vector<int> taps;
  for (int tap = 0; tap < patches.axis.width; ++tap) {
    bool is_used = false;
    for (int phase = 0; phase < int(patches.by_phase.size()); ++phase)
      for (int output = 0; output < patches.axis.out && !is_used; ++output)
        is_used = patches.at(phase, output, tap).size() > 0;
    if (is_used) taps.push_back(tap);
  }
  return taps.empty() ? std::vector<int>{0} : taps;
}

// Toom-Cook evaluation at the first `count - 1` of these points and at infinity. The halves keep
// the transforms' entries, and so the rounding error, small.
constexpr double kPoints[] = {0, 1, -1, 2, -0.5, 0.5, -2, 0.25, -4};

// The coefficients by which product `point` of `count` combines `count` consecutive samples.
std::vector<double> sample_coefficients(int point, int count) {
  std::vector<double> polynomial{1};
  for (int other = 0; other < count - 1; ++other) {
    if (other == point) continue;
    const double scale = point < count - 1 ? 1 / (kPoints[point] - kPoints[other]) : 1;
    polynomial.push_back(0);
    for (int power = int(polynomial.size()) - 1; power >= 0; --power)
      polynomial[power] =
          scale * ((power ? polynomial[power - 1] : 0) - kPoints[other] * polynomial[power]);
  }
  return polynomial;
}

// The value at that point of each power below `length`.
std::vector<double> powers(int point, int count, int length) {
  std::vector<double> values(length, 0);
  if (point == count - 1) return values.back() = 1, values;
  values[0] = 1;
  for (int power = 1; power < length; ++power) values[power] = values[power - 1] * kPoints[point];
  return values;
}

class WinogradBuilder {
 public:
  WinogradBuilder(const Patches& patches, bool merges)
      : patches_(patches),
        merges_(merges),
        axis_(patches.axis),
        gathers_(patches.by_phase.size(), Table(patches.by_phase[0].columns())),
        contributions_(axis_.out),
        kinds_(axis_.width) {}

  void add_tile(int first, int outputs) {
    for (int rest = 0; rest < std::min(axis_.stride, axis_.width); ++rest) {
      const int taps = (axis_.width - rest + axis_.stride - 1) / axis_.stride;
      const int count = outputs + taps - 1;
      for (int point = 0; point < count; ++point) {
        if (taps == 1) {
          add_product(first + point, 1, rest, {1}, {1}, {1});
        } else {
          add_product(first, outputs, rest, sample_coefficients(point, count),
                      powers(point, count, taps), powers(point, count, outputs));
        }
      }
    }
    for (const Sum& sum : sums_) {
      add_row(contributions_, sum.outputs);
      for (const Product& product : sum.products) products_.add(product);
      products_.end_row();
    }
    sums_.clear();
  }

  AxisPlan finish() {
    products_.set_columns(gathers_[0].size());
    return {std::move(gathers_), std::move(products_), {contributions_.transposed()}, kinds_};
  }

 private:
  using Coefficients = std::vector<double>;

  // Products that reach the same outputs alike, and so are added up before the scatter.
  struct Sum {
    Terms outputs;
    std::vector<Product> products;
  };

  void add_product(int first, int outputs, int rest, const Coefficients& of_samples,
                   const Coefficients& of_taps, const Coefficients& of_outputs) {
    for (size_t phase = 0; phase < gathers_.size(); ++phase) {
      terms_.clear();
      for (int sample = 0; sample < int(of_samples.size()); ++sample) {
        if (of_samples[sample] == 0) continue;
        const int output = std::min(sample, outputs - 1);
        const int tap = rest + (sample - output) * axis_.stride;
        for (const Term& term : patches_.at(int(phase), first + output, tap))
          accumulate(terms_, term.index, of_samples[sample] * term.wide);
      }
      add_row(gathers_[phase], terms_);
    }
    const int kind = find_or_add_row(kinds_, nonzero(of_taps, rest, axis_.stride));
    const Terms& reached = nonzero(of_outputs, first, 1);
    auto sum = std::find_if(sums_.begin(), sums_.end(),
                            [&](const Sum& other) { return same_terms(other.outputs, reached); });
    if (sum == sums_.end() || !merges_) sum = sums_.insert(sums_.end(), {reached, {}});
    sum->products.push_back({gathers_[0].size() - 1, kind});
  }

  const Terms& nonzero(const Coefficients& values, int first, int step) {
    terms_.clear();
    for (int at = 0; at < int(values.size()); ++at)
      if (values[at] != 0) terms_.push_back({first + at * step, values[at]});
    return terms_;
  }

  const Patches& patches_;
  bool merges_;
  const Axis& axis_;
  std::vector<Table> gathers_;
  Table contributions_;  // of each sum to the outputs
  Table kinds_;
  Products products_;
  std::vector<Sum> sums_;  // of the current tile
  Terms terms_;
};

}  // namespace

Patches row_patches(const ConvParams& p) {
  const int phases = Phases(p.phase, p.conv).row_count();
  Patches inner = make_patches(row_table(p.filter), p.conv.rows, p.conv.mode, phases);
  return p.outer.row_taps ? blur_outputs(inner, row_table(p.outer), p.outer.rows.stride) : inner;
}

Patches col_patches(const ConvParams& p) {
  const int phases = Phases(p.phase, p.conv).col_count();
  Patches inner = make_patches(col_table(p.filter), p.conv.cols, p.conv.mode, phases);
  return p.outer.col_taps ? blur_outputs(inner, col_table(p.outer), p.outer.cols.stride) : inner;
}

int total_col_stride(const ConvParams& p) {
  return p.filter.cols.stride * p.conv.cols.stride * (p.outer.col_taps ? p.outer.cols.stride : 1);
}

Gains row_gains(const ConvParams& p) {
  if (p.outer.row_taps) return gains(row_table(p.outer));
  return gains(p.conv.rows, p.conv.mode, Phases(p.phase, p.conv).row_count());
}

Gains col_gains(const ConvParams& p) {
  if (p.outer.col_taps) return gains(col_table(p.outer));
  return gains(p.conv.cols, p.conv.mode, Phases(p.phase, p.conv).col_count());
}

bool AxisPlan::scatters_in_place() const {
  return std::all_of(scatters.begin(), scatters.end(), [](const Table& table) {
    for (int row = 0; row < table.size(); ++row)
      if (table[row].size() != 1 || table[row][0].index != row || table[row][0].wide != 1)
        return false;
    return table.size() == table.columns();
  });
}

AxisPlan AxisPlan::transposed() const {
  AxisPlan plan{{}, products.transposed(), {}, kinds};
  for (const Table& table : scatters) plan.gathers.push_back(table.transposed());
  for (const Table& table : gathers) plan.scatters.push_back(table.transposed());
  return plan;
}

AxisPlan AxisPlan::excerpt(int begin, int end) const {
  AxisPlan plan{{}, Products(), {}, kinds};
  std::vector<int> sums, sources;
  for (const Table& table : scatters) {
    plan.scatters.push_back(table.pick_rows(range(begin, end)));
    plan.scatters.back().collect_columns(sums);
  }
  for (Table& table : plan.scatters) table.keep_columns(sums);
  plan.products = products.pick_rows(sums);
  plan.products.collect_columns(sources);
  plan.products.keep_columns(sources);
  for (const Table& table : gathers) plan.gathers.push_back(table.pick_rows(sources));
  return plan;
}

AxisPlan direct_plan(const Patches& patches) {
  const Axis& axis = patches.axis;
  std::vector<int> distinct;  // rows of the patches
  std::vector<int> latest((axis.out - 1) * axis.stride + (axis.width - 1) * axis.dilation + 1, -1);
  const std::vector<int> taps = used_taps(patches);
  std::vector<int> sources;
  for (int output = 0; output < axis.out; ++output) {
    for (int tap : taps) {
      int& source = latest[output * axis.stride + tap * axis.dilation];
      const int patch = output * axis.width + tap;
      if (source < 0 || !same_patch(patches, distinct[source], patch)) {
        source = int(distinct.size());
        distinct.push_back(patch);
      }
      sources.push_back(source);
    }
  }
  AxisPlan plan{
      {}, Products(int(distinct.size())), {identity_table(axis.out)}, identity_table(axis.width)};
  for (const Table& table : patches.by_phase) plan.gathers.push_back(table.pick_rows(distinct));
  for (int output = 0, next = 0; output < axis.out; ++output) {
    for (int tap : taps) plan.products.add({sources[next++], tap});
    plan.products.end_row();
  }
  return plan;
}

bool has_winograd_plan(const Axis& axis) {
  return axis.dilation == 1 && axis.width > axis.stride && axis.width <= 3 * axis.stride;
}

AxisPlan winograd_plan(const Patches& patches, bool merge_sums) {
  WinogradBuilder builder(patches, merge_sums);
  for (int first = 0, outputs; first < patches.axis.out; first += outputs) {
    const int most = std::min(kWinogradTile, patches.axis.out - first);
    for (outputs = 1; outputs < most && follows_on(patches, first + outputs);) ++outputs;
    builder.add_tile(first, outputs);
  }
  return builder.finish();
}

FoldedPlan folded_plan(const Patches& patches) {
  const Axis& axis = patches.axis;
  FoldedPlan plan{{}, Table(axis.width)};
  std::vector<int> sources;
  Terms taps;
  for (int phase = 0; phase < int(patches.by_phase.size()); ++phase) {
    Products products(patches.by_phase[phase].columns());
    for (int output = 0; output < axis.out; ++output) {
      sources.clear();
      for (int tap = 0; tap < axis.width; ++tap)
        for (const Term& term : patches.at(phase, output, tap)) sources.push_back(term.index);
      std::sort(sources.begin(), sources.end());
      sources.erase(std::unique(sources.begin(), sources.end()), sources.end());
      for (int source : sources) {
        taps.clear();
        for (int tap = 0; tap < axis.width; ++tap)
          for (const Term& term : patches.at(phase, output, tap))
            if (term.index == source) accumulate(taps, tap, term.wide);
        products.add({source, find_or_add_row(plan.kinds, taps)});
      }
      products.end_row();
    }
    plan.products.push_back(std::move(products));
  }
  return plan;
}

}  // namespace aa::cpu
