// Threads, memory, conversions and launches on sm_80 and newer. Include hardware.h, not this.
#pragma once

#include <cuda_runtime.h>

#define AA_DEVICE __device__ __forceinline__
#define AA_UNROLL _Pragma("unroll")
#define AA_NO_UNROLL _Pragma("unroll 1")

namespace aa::gpu {

AA_DEVICE int thread_index() {
  __builtin_assume(threadIdx.x < 1024);  // Division by a power of 2 then needs no sign.
  return threadIdx.x;
}

AA_DEVICE int thread_count() { return blockDim.x; }
AA_DEVICE int block_index() { return blockIdx.x; }
AA_DEVICE int block_count() { return gridDim.x; }
AA_DEVICE void sync_block() { __syncthreads(); }
AA_DEVICE double shuffle_xor(double value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

AA_DEVICE char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

AA_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// Keeps the compiler from working out a pointer to device memory anew for each access through it.
template <class T>
AA_DEVICE const T* opaque(const T* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

template <class T>
AA_DEVICE T* opaque_shared(T* pointer) {
  uint32_t address = shared_address(pointer);
  asm("" : "+r"(address));
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Lets the compiler keep a value that a whole warp shares in a uniform register.
AA_DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// Before sm_90, a cluster is one block.
AA_DEVICE void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive;\n barrier.cluster.wait;" ::: "memory");
#else
  __syncthreads();
#endif
}

// The same place in the shared memory of another block of the cluster.
template <class T>
AA_DEVICE T* in_block(T* pointer, int rank) {
#if __CUDA_ARCH__ >= 900
  return static_cast<T*>(__cluster_map_shared_rank(pointer, rank));
#else
  return pointer;
#endif
}

template <int Count>
using NativeWords =
    std::conditional_t<Count == 4, uint4, std::conditional_t<Count == 2, uint2, uint32_t>>;

// One access, aligned to its size.
template <int Count>
AA_DEVICE Words<Count> read(const void* from) {
  const auto native = *static_cast<const NativeWords<Count>*>(from);
  Words<Count> words;
  memcpy(&words, &native, sizeof(words));
  return words;
}

template <int Count>
AA_DEVICE void write(void* to, const Words<Count>& words) {
  NativeWords<Count> native;
  memcpy(&native, &words, sizeof(words));
  *static_cast<NativeWords<Count>*>(to) = native;
}

// Starts copying 16 bytes from device to shared memory, or zeros in their place.
AA_DEVICE void start_copy(void* to, const void* from, bool keep = true) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(keep ? 16 : 0)
               : "memory");
}

// Waits for this thread's copies. Other threads see them after a barrier.
AA_DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

AA_DEVICE float widen(BFloat16 value) { return __uint_as_float(uint32_t(value.bits) << 16); }

AA_DEVICE float widen(Half value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

// Two numbers rounded to nearest even, with `low` in the low half.
template <class T>
AA_DEVICE uint32_t narrow_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Half>)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

AA_DEVICE float max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

AA_DEVICE float quick_log2(float value) { return __log2f(value); }

// Left alone, ptxas picks the number of resident blocks well, but will spill a little to gain one.
// A kernel where it does so sets `kMinBlocks = 1`.
template <class Kernel, class = void>
constexpr int kMinBlocksOf = 0;

template <class Kernel>
constexpr int kMinBlocksOf<Kernel, std::void_t<decltype(Kernel::kMinBlocks)>> = Kernel::kMinBlocks;

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kMaxThreads, kMinBlocksOf<Kernel>)
    run(const __grid_constant__ Kernel kernel) {
  kernel();
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Otherwise PyTorch's next launch would report it again.
  throw std::runtime_error(cudaGetErrorString(status));
}

template <class Kernel>
void launch(Context& context, const Grid& grid, const Kernel& kernel) {
  static_assert(sizeof(Kernel) <= 4096, "too large for a kernel parameter");
  require(grid.blocks <= kMaxInt, "aa_kernels: the launch has too many blocks");
  if (grid.shared_bytes > 48 * 1024)
    check(cudaFuncSetAttribute(run<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               context.gpu.shared_bytes));
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {unsigned(grid.cluster), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  config.attrs = &cluster;
  config.numAttrs = grid.cluster > 1;
  check(cudaLaunchKernelEx(&config, run<Kernel>, kernel));
}

}  // namespace aa::gpu
