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

// Each takes its packed options, its inputs, and then the outputs that it fills.
template <class Device>
struct Operators {
  static void blur(Tensor options, Tensor x, OptionalTensor phase, Tensor out) {
    Device::launch(kernel::Blur{}, blur_params(options, x, out, phase), x);
  }

  static void blur_transpose(Tensor options, Tensor grad, OptionalTensor phase, Tensor out) {
    Device::launch(kernel::BlurTranspose{}, blur_params(options, out, grad, phase), grad);
  }

  static void choose_phase(Tensor options, Tensor x, Tensor phase) {
    Device::launch(kernel::Polyphase{}, polyphase_params(options, x, std::nullopt, phase), x);
  }

  static void polyphase_pool(Tensor options, Tensor x, Tensor out, Tensor phase) {
    Device::launch(kernel::Polyphase{}, polyphase_params(options, x, out, phase), x);
  }

  static void max_blur(Tensor options, Tensor x, Tensor out) {
    Device::launch(kernel::MaxBlur{}, max_blur_params(options, x, out, std::nullopt), x);
  }

  static void max_blur_backward(Tensor options, Tensor grad, Tensor x, Tensor out) {
    Device::launch(kernel::MaxBlurBackward{}, max_blur_params(options, x, grad, out), x);
  }

  static void signed_pow(Tensor options, Tensor x, Tensor exponent, Tensor out) {
    Device::launch(kernel::Power{}, power_params(options, x, out, exponent), x);
  }

  static void signed_pow_backward(Tensor options, Tensor grad, Tensor x, Tensor exponent,
                                  Tensor grad_x, Tensor grad_exponent) {
    PowerParams params = power_params(options, x, grad, exponent);
    params.grad_x = Operands(x).block(grad_x, x.numel());
    params.grad_exponent = Operands(x).sums(grad_exponent, params.count);
    Device::launch(kernel::PowerBackward{}, params, x);
  }

  static void blur_conv(Tensor options, Tensor x, Tensor weight, OptionalTensor bias,
                        OptionalTensor exponent, OptionalTensor phase, Tensor out) {
    ConvParams params = conv_params(options, x, out, weight, phase);
    const Operands read(x);
    if (bias) params.bias = read.block(*bias, params.y.channels);
    params.exponent = read.exponent(exponent, params.y);
    Device::launch(kernel::Conv{}, params, x);
  }

  static void blur_conv_input_grad(Tensor options, Tensor grad, Tensor weight, OptionalTensor phase,
                                   Tensor out) {
    Device::launch(kernel::ConvInputGrad{}, conv_params(options, out, grad, weight, phase), grad);
  }

  static void blur_conv_weight_grad(Tensor options, Tensor grad, Tensor x, OptionalTensor phase,
                                    Tensor out) {
    Device::launch(kernel::ConvWeightGrad{}, conv_params(options, x, grad, out, phase), x);
  }
};

#define AA_FOR_EACH_OPERATOR(DO)                                                               \
  DO(blur, "Tensor x, Tensor? phase, Tensor(a!) out")                                          \
  DO(blur_transpose, "Tensor grad, Tensor? phase, Tensor(a!) out")                             \
  DO(choose_phase, "Tensor x, Tensor(a!) phase")                                               \
  DO(polyphase_pool, "Tensor x, Tensor(a!) out, Tensor(b!) phase")                             \
  DO(max_blur, "Tensor x, Tensor(a!) out")                                                     \
  DO(max_blur_backward, "Tensor grad, Tensor x, Tensor(a!) out")                               \
  DO(signed_pow, "Tensor x, Tensor exponent, Tensor(a!) out")                                  \
  DO(signed_pow_backward,                                                                      \
     "Tensor grad, Tensor x, Tensor exponent, Tensor(a!) grad_x, Tensor(b!) grad_exponent")    \
  DO(blur_conv,                                                                                \
     "Tensor x, Tensor weight, Tensor? bias, Tensor? exponent, Tensor? phase, Tensor(a!) out") \
  DO(blur_conv_input_grad, "Tensor grad, Tensor weight, Tensor? phase, Tensor(a!) out")        \
  DO(blur_conv_weight_grad, "Tensor grad, Tensor x, Tensor? phase, Tensor(a!) out")

inline void define_operators(Library& library) {
#define AA_DEFINE(name, arguments) library.def(#name "(Tensor options, " arguments ") -> ()");
  AA_FOR_EACH_OPERATOR(AA_DEFINE)
}

template <class Device>
void implement_operators(Library& library) {
#define AA_IMPLEMENT(name, arguments) library.impl(#name, TORCH_BOX(&Operators<Device>::name));
  AA_FOR_EACH_OPERATOR(AA_IMPLEMENT)
}

}  // namespace aa
