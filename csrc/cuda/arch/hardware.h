// The instructions that kernels use. tests/support/cuda_host emulates this interface on a CPU, so
// no other file here holds inline PTX or a call of the CUDA runtime.
#pragma once

#include <type_traits>

#include "../base/context.h"

namespace aa::gpu {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <int Count>
struct alignas(4 * Count) Words {
  uint32_t at[Count];
};

using Quad = Words<4>;

}  // namespace aa::gpu

#ifdef __CUDACC__
#include "hardware_nvidia.h"
#include "hardware_tensor_cores.h"
#else
#include <hardware_emulated.h>
#endif
