#include "blur.h"

#include "../kernels.h"

namespace aa::cpu {

namespace {

// A single column is the same memory as a row, along which vectors can run.
BlurParams reshaped(BlurParams p) {
  if (p.x.width > 1 || p.y.width > 1 || p.phase) return p;
  std::swap(p.x.height, p.x.width), std::swap(p.y.height, p.y.width);
  std::swap(p.filter.rows, p.filter.cols), std::swap(p.filter.row_taps, p.filter.col_taps);
  return p;
}

void run(const BlurParams& params, bool transpose) {
  with_dtype(params.dtype, [&](auto type) {
    using Tasks = BlurTasks<decltype(type)>;
    if (Tasks::method(params, transpose) == Method::tables && suits_lines(params, transpose))
      blur_lines(params, transpose);
    else Tasks(params, transpose).run_all();
  });
}

}  // namespace

void blur(const BlurParams& params) { run(reshaped(params), false); }
void blur_transpose(const BlurParams& params) { run(reshaped(params), true); }

}  // namespace aa::cpu
