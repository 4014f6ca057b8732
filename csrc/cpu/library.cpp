// Connects the CPU kernels to PyTorch: its dispatcher and its thread pool.
#include <torch/csrc/stable/ops.h>

#include "../common/schemas.h"
#include "kernels.h"
#include "runtime.h"

namespace aa::cpu {

int thread_count() { return int(torch::stable::get_num_threads()); }

void run_parallel(int64_t count, int64_t grain, void (*body)(int64_t, int64_t, void*),
                  void* state) {
  if (count <= grain) return body(0, count, state);
  torch::stable::parallel_for(0, count, grain,
                              [=](int64_t begin, int64_t end) { body(begin, end, state); });
}

namespace {

// The depthwise kernels fold the blur into the weights, which pays only while both are short.
bool suits_depthwise(const ConvParams& p) {
  constexpr int kMostFoldedTaps = 13;
  return p.groups == p.x.channels && p.groups == p.y.channels &&
         p.filter.rows.width + p.conv.rows.width + p.outer.rows.width <= kMostFoldedTaps &&
         p.filter.cols.width + p.conv.cols.width + p.outer.cols.width <= kMostFoldedTaps;
}

struct Cpu {
  static void launch(kernel::Blur, const BlurParams& p, const Tensor&) { blur(p); }
  static void launch(kernel::BlurTranspose, const BlurParams& p, const Tensor&) {
    blur_transpose(p);
  }
  static void launch(kernel::Polyphase, const PolyphaseParams& p, const Tensor&) { polyphase(p); }
  static void launch(kernel::MaxBlur, const MaxBlurParams& p, const Tensor&) { max_blur(p); }
  static void launch(kernel::MaxBlurBackward, const MaxBlurParams& p, const Tensor&) {
    max_blur_backward(p);
  }
  static void launch(kernel::Power, const PowerParams& p, const Tensor&) { power(p); }
  static void launch(kernel::PowerBackward, const PowerParams& p, const Tensor&) {
    power_backward(p);
  }
  static void launch(kernel::Conv, const ConvParams& p, const Tensor&) {
    suits_depthwise(p) ? depthwise_conv(p) : dense_conv(p);
  }
  static void launch(kernel::ConvInputGrad, const ConvParams& p, const Tensor&) {
    suits_depthwise(p) ? depthwise_conv_input_grad(p) : dense_conv_input_grad(p);
  }
  static void launch(kernel::ConvWeightGrad, const ConvParams& p, const Tensor&) {
    suits_depthwise(p) ? depthwise_conv_weight_grad(p) : dense_conv_weight_grad(p);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY(aa_kernels_cpu, library) { define_operators(library); }

STABLE_TORCH_LIBRARY_IMPL(aa_kernels_cpu, CPU, library) { implement_operators<Cpu>(library); }

}  // namespace aa::cpu
