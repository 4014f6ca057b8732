"""What `FlopCounterMode` counts for our convolutions: the products of the plain convolution with
the same weight and output. Blurs count as nothing, like PyTorch's own pooling."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _products(output: Tensor, weight: Tensor) -> int:
    return 2 * output.numel() * math.prod(weight.shape[1:])


@functools.cache
def formulas() -> dict[Any, Callable[..., int]]:
    ops = torch.ops.aa_kernels
    return {
        ops.blur_conv: lambda x, weight, *_, out_val: _products(out_val, weight),
        ops.blur_conv_input_grad: lambda grad, weight, *_, out_val: _products(grad, weight),
        ops.blur_conv_weight_grad: lambda grad, *_, out_val: _products(grad, out_val),
    }
