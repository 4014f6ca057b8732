#include "hardware.h"

namespace aa::gpu {

static __global__ void probe() {}

Gpu describe_gpu(int device) {
  Gpu gpu;
  check(cudaDeviceGetAttribute(&gpu.multiprocessors, cudaDevAttrMultiProcessorCount, device));
  check(cudaDeviceGetAttribute(&gpu.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  // Code for an older architecture lacks the newer instructions, whatever GPU runs it.
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, probe));
  gpu.code_version = attributes.ptxVersion;
  return gpu;
}

}  // namespace aa::gpu
