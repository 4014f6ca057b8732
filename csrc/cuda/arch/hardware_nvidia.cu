#include "hardware.h"

namespace aa::gpu {

// Code for an older architecture lacks the newer instructions, whatever GPU runs it, and PTX for
// sm_90 has the version of sm_90a. So the probe's launch bounds say whether it has wgmma.
constexpr int kWithWarpgroups = 1024, kWithoutWarpgroups = 512;

static __global__ void __launch_bounds__(has_warpgroups() ? kWithWarpgroups : kWithoutWarpgroups)
    probe() {}

// For blocks that fill a multiprocessor. A slice of a GPU may hold fewer than the portable 8.
static int largest_cluster(int shared_bytes) {
  constexpr int kPortable = 8;
  check(cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(kPortable);
  config.blockDim = dim3(kWithoutWarpgroups);
  config.dynamicSmemBytes = shared_bytes;
  int most = 0, blocks = kPortable;
  if (cudaOccupancyMaxPotentialClusterSize(&most, probe, &config) != cudaSuccess)
    cudaGetLastError();  // The GPU has no clusters.
  while (blocks > 1 && blocks > most) blocks /= 2;
  return blocks;
}

Gpu describe_gpu(int device) {
  Gpu gpu;
  check(cudaDeviceGetAttribute(&gpu.multiprocessors, cudaDevAttrMultiProcessorCount, device));
  check(cudaDeviceGetAttribute(&gpu.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, probe));
  gpu.cluster_blocks = attributes.ptxVersion >= 90 ? largest_cluster(gpu.shared_bytes) : 1;
  gpu.warpgroups = attributes.maxThreadsPerBlock == kWithWarpgroups;
  return gpu;
}

}  // namespace aa::gpu
