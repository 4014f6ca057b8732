// The operators through which aa_kernels/_backends/native.py calls a compiled library.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include "arguments.h"

namespace aa {

using Library = torch::stable::detail::StableLibrary;

// `Device::launch(kernel_tag, params, tensor)` runs a kernel on the device of `tensor`.
namespace kernel {
struct Blur {};
struct BlurTranspose {};
struct Polyphase {};
struct MaxBlur {};
struct MaxBlurBackward {};
struct Power {};
struct PowerBackward {};
struct Conv {};
struct ConvInputGrad {};
struct ConvWeightGrad {};
}  // namespace kernel

template <class Device>
struct Operators {
  static void blur(Tensor x, OptionalTensor phase, Tensor out, bool channels_last, Ints window,
                   Doubles taps) {
    const Filter filter = parse_filter(window, taps);
    Device::launch(kernel::Blur{}, blur_params(x, out, phase, channels_last, filter), x);
  }

  static void blur_transpose(Tensor grad, OptionalTensor phase, Tensor out, bool channels_last,
                             Ints window, Doubles taps) {
    const Filter filter = parse_filter(window, taps);
    Device::launch(kernel::BlurTranspose{}, blur_params(out, grad, phase, channels_last, filter),
                   grad);
  }

  static void polyphase_pool(Tensor x, Tensor phase, OptionalTensor out, bool channels_last,
                             Ints window, Doubles taps, double p) {
    const Filter filter = parse_filter(window, taps);
    Device::launch(kernel::Polyphase{}, polyphase_params(x, out, phase, channels_last, filter, p),
                   x);
  }

  static void max_blur(Tensor x, Tensor out, bool channels_last, Ints pool, Ints window,
                       Doubles taps) {
    const auto params = max_blur_params(x, out, std::nullopt, channels_last, parse_window(pool),
                                        parse_filter(window, taps));
    Device::launch(kernel::MaxBlur{}, params, x);
  }

  static void max_blur_backward(Tensor grad, Tensor x, Tensor out, bool channels_last, Ints pool,
                                Ints window, Doubles taps) {
    const auto params = max_blur_params(x, grad, out, channels_last, parse_window(pool),
                                        parse_filter(window, taps));
    Device::launch(kernel::MaxBlurBackward{}, params, x);
  }

  static void signed_pow(Tensor x, Tensor exponent, Tensor out, int64_t inner, bool residual) {
    Device::launch(kernel::Power{}, power_params(x, out, exponent, inner, residual), x);
  }

  static void signed_pow_backward(Tensor grad, Tensor x, Tensor exponent, Tensor grad_x,
                                  Tensor grad_exponent, int64_t inner, bool residual) {
    PowerParams params = power_params(x, grad, exponent, inner, residual);
    params.grad_x = Operands(x).block(grad_x, x.numel());
    params.grad_exponent = Operands(x).sums(grad_exponent, params.count);
    Device::launch(kernel::PowerBackward{}, params, x);
  }

  static void blur_conv(Tensor x, Tensor weight, OptionalTensor bias, OptionalTensor exponent,
                        OptionalTensor phase, Tensor out, bool channels_last, Ints window,
                        Doubles taps, Ints conv, int64_t groups, Ints outer, Doubles outer_taps) {
    ConvParams params =
        conv_params(x, out, weight, phase, channels_last, parse_filter(window, taps),
                    parse_window(conv), groups, outer, outer_taps);
    if (bias) params.bias = Operands(x).block(*bias, params.y.channels);
    params.exponent = Operands(x).exponent(exponent, params.y);
    Device::launch(kernel::Conv{}, params, x);
  }

  static void blur_conv_input_grad(Tensor grad, Tensor weight, OptionalTensor phase, Tensor out,
                                   bool channels_last, Ints window, Doubles taps, Ints conv,
                                   int64_t groups, Ints outer, Doubles outer_taps) {
    const auto params =
        conv_params(out, grad, weight, phase, channels_last, parse_filter(window, taps),
                    parse_window(conv), groups, outer, outer_taps);
    Device::launch(kernel::ConvInputGrad{}, params, grad);
  }

  static void blur_conv_weight_grad(Tensor grad, Tensor x, OptionalTensor phase, Tensor out,
                                    bool channels_last, Ints window, Doubles taps, Ints conv,
                                    int64_t groups, Ints outer, Doubles outer_taps) {
    const auto params = conv_params(x, grad, out, phase, channels_last, parse_filter(window, taps),
                                    parse_window(conv), groups, outer, outer_taps);
    Device::launch(kernel::ConvWeightGrad{}, params, x);
  }
};

#define AA_FILTER "bool channels_last, int[] window, float[] taps"
#define AA_POOL_FILTER "bool channels_last, int[] pool, int[] window, float[] taps"
#define AA_CONV AA_FILTER ", int[] conv, int groups, int[] outer, float[] outer_taps"
#define AA_FOR_EACH_OPERATOR(DO)                                                                  \
  DO(blur, "Tensor x, Tensor? phase, Tensor(a!) out, " AA_FILTER)                                 \
  DO(blur_transpose, "Tensor grad, Tensor? phase, Tensor(a!) out, " AA_FILTER)                    \
  DO(polyphase_pool, "Tensor x, Tensor(a!) phase, Tensor(b!)? out, " AA_FILTER ", float p")       \
  DO(max_blur, "Tensor x, Tensor(a!) out, " AA_POOL_FILTER)                                       \
  DO(max_blur_backward, "Tensor grad, Tensor x, Tensor(a!) out, " AA_POOL_FILTER)                 \
  DO(signed_pow, "Tensor x, Tensor exponent, Tensor(a!) out, int inner, bool residual")           \
  DO(signed_pow_backward,                                                                         \
     "Tensor grad, Tensor x, Tensor exponent, Tensor(a!) grad_x, Tensor(b!) grad_exponent, "      \
     "int inner, bool residual")                                                                  \
  DO(blur_conv,                                                                                   \
     "Tensor x, Tensor weight, Tensor? bias, Tensor? exponent, Tensor? phase, "                   \
     "Tensor(a!) out, " AA_CONV)                                                                  \
  DO(blur_conv_input_grad, "Tensor grad, Tensor weight, Tensor? phase, Tensor(a!) out, " AA_CONV) \
  DO(blur_conv_weight_grad, "Tensor grad, Tensor x, Tensor? phase, Tensor(a!) out, " AA_CONV)

inline void define_operators(Library& library) {
#define AA_DEFINE(name, arguments) library.def(#name "(" arguments ") -> ()");
  AA_FOR_EACH_OPERATOR(AA_DEFINE)
}

template <class Device>
void implement_operators(Library& library) {
#define AA_IMPLEMENT(name, arguments) library.impl(#name, TORCH_BOX(&Operators<Device>::name));
  AA_FOR_EACH_OPERATOR(AA_IMPLEMENT)
}

}  // namespace aa
