// What the launchers need from their caller, and the launchers themselves. Kernels see no PyTorch
// header, which keeps them quick to compile.
#pragma once

#include <cstddef>
#include <stdexcept>

#include "../../common/params.h"

namespace aa::gpu {

struct Gpu {
  int multiprocessors;
  int shared_bytes;    // the most that one block may have
  int cluster_blocks;  // the most in a cluster, a power of 2
  bool warpgroups;     // whether the running code has wgmma
};

Gpu describe_gpu(int device);

// Sizes that move speed, and results only by rounding. `python -m benchmarks tune-gpu` sweeps them.
struct Tuning {
  int threads = 128;         // per block of a walk in channels_last
  int strip = 8;             // steps that a thread of it walks down its column
  int planar_threads = 256;  // the same two for the contiguous layout
  int planar_strip = 16;
  int stage_kib = 100;   // the most shared memory that a walk fills with contiguous planes
  int cluster = 8;       // the most blocks in a cluster; 0 also chooses a phase in two launches
  int cluster_kib = 64;  // a cluster grows until each block has at most this much of the sample
  int power_steps = 8;   // vectors per thread
  int tile_cells = 256;  // per tile of a dense convolution
  int waves = 1;         // blocks per multiprocessor in a dense weight gradient
  int walks = 1;         // 0 sends filters and norms to the general kernels
};

class Context {
 public:
  Gpu gpu;
  Tuning tuning;
  void* stream;

  // Uninitialised, 16-byte aligned, and valid for the launches made through this context.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(allocate(count * int64_t(sizeof(T))));
  }

 private:
  virtual void* allocate(int64_t bytes) = 0;
};

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
};

constexpr int64_t kMaxInt = 0x7fffffff;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::runtime_error(message);
}

void blur(Context&, const BlurParams&);
void blur_transpose(Context&, const BlurParams&);
void polyphase(Context&, const PolyphaseParams&);
void max_blur(Context&, const MaxBlurParams&);
void max_blur_backward(Context&, const MaxBlurParams&);
void power(Context&, const PowerParams&);
void power_backward(Context&, const PowerParams&);
void depthwise(Context&, const ConvParams&);
void depthwise_input_grad(Context&, const ConvParams&);
void depthwise_weight_grad(Context&, const ConvParams&);
void dense(Context&, const ConvParams&);
void dense_input_grad(Context&, const ConvParams&);
void dense_weight_grad(Context&, const ConvParams&);

}  // namespace aa::gpu
