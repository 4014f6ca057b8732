// The CPU kernels.
#pragma once

#include "../common/params.h"

namespace aa::cpu {

void blur(const BlurParams& params);
void blur_transpose(const BlurParams& params);
void polyphase(const PolyphaseParams& params);
void max_blur(const MaxBlurParams& params);
void max_blur_backward(const MaxBlurParams& params);
void power(const PowerParams& params);
void power_backward(const PowerParams& params);

void depthwise_conv(const ConvParams& params);
void depthwise_conv_input_grad(const ConvParams& params);
void depthwise_conv_weight_grad(const ConvParams& params);
void dense_conv(const ConvParams& params);
void dense_conv_input_grad(const ConvParams& params);
void dense_conv_weight_grad(const ConvParams& params);

}  // namespace aa::cpu
