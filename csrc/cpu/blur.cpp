#include "blur.h"

#include "kernels.h"

namespace aa::cpu {

void blur(const BlurParams& params) {
  with_dtype(params.dtype, [&](auto type) { BlurTasks<decltype(type)>(params, false).run_all(); });
}

void blur_transpose(const BlurParams& params) {
  with_dtype(params.dtype, [&](auto type) { BlurTasks<decltype(type)>(params, true).run_all(); });
}

}  // namespace aa::cpu
