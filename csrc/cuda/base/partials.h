// The second stage of every gradient that sums over blocks.
#pragma once

#include "context.h"

namespace aa::gpu {

// Sums [outer, count, inner] to [count] in a fixed order. The terms are in the dtype of sums.
struct Partials {
  const void* data;
  int64_t outer, count, inner;
};

void sum_partials(Context& context, const Partials& partials, DType dtype, void* out);

}  // namespace aa::gpu
