"""A convolution with zero padding and no blur: PyTorch's, unless the backend's own is faster."""

import contextlib

import torch
from torch import Tensor

from ..._backends.kernels import ConvProblem, Kernels
from ..._core.geometry import Pair
from ..._core.layout import dense, dense_in_own_layout, empty_maps


def forward(
    kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None, problem: ConvProblem
) -> Tensor:
    if kernels.convolves("forward", problem, x):
        out = empty_maps(x, problem.output_shape, problem.channels_last)
        kernels.blur_conv(x, dense_in_own_layout(weight), bias, None, None, out, problem)
        return out
    dtype = kernels.convolution_dtype("forward", problem, x.dtype)
    maps, weight = _cast(x, dtype), _cast(weight, dtype)
    bias = None if bias is None else _cast(bias, dtype)
    widened = maps.dtype != x.dtype
    with torch.autocast(x.device.type, enabled=False) if widened else contextlib.nullcontext():
        y = torch.convolution(maps, weight, bias, *_options(problem))
    return _canonical(y, x, problem)


def input_grad(kernels: Kernels, grad: Tensor, weight: Tensor, problem: ConvProblem) -> Tensor:
    if kernels.convolves("input_grad", problem, grad):
        out = empty_maps(grad, problem.input_shape, problem.channels_last)
        kernels.blur_conv_input_grad(grad, dense_in_own_layout(weight), None, out, problem)
        return out
    dtype = kernels.convolution_dtype("input_grad", problem, grad.dtype)
    weight = _cast(weight, dtype)
    # Only the shape and layout of the input matter to its gradient.
    unread = empty_maps(weight, problem.input_shape, problem.channels_last)
    return _canonical(_backward(_cast(grad, dtype), unread, weight, problem, 0), grad, problem)


def weight_grad(
    kernels: Kernels, grad: Tensor, x: Tensor, out: Tensor, problem: ConvProblem
) -> Tensor:
    """Returns the gradient with the strides of `out`, which it may use."""
    if kernels.convolves("weight_grad", problem, x):
        kernels.blur_conv_weight_grad(grad, x, None, out, problem)
        return out
    dtype = kernels.convolution_dtype("weight_grad", problem, x.dtype)
    grad, x = _cast(grad, dtype), _cast(x, dtype)
    unread = out if x.dtype == out.dtype else torch.empty_like(out, dtype=x.dtype)
    gradient = _backward(grad, x, unread, problem, 1)
    is_ready = gradient.stride() == out.stride() and gradient.dtype == out.dtype
    return gradient if is_ready else out.copy_(gradient)


def _options(problem: ConvProblem) -> tuple[Pair, Pair, Pair, bool, Pair, int]:
    rows, cols = problem.conv.rows, problem.conv.cols
    stride, dilation = (rows.stride, cols.stride), (rows.dilation, cols.dilation)
    return stride, (rows.pad, cols.pad), dilation, False, (0, 0), problem.groups


def _backward(grad: Tensor, x: Tensor, weight: Tensor, problem: ConvProblem, which: int) -> Tensor:
    mask = [index == which for index in range(3)]
    gradients: list[Tensor] = torch.ops.aten.convolution_backward.default(
        grad, x, weight, None, *_options(problem), mask
    )
    return gradients[which]


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if dtype == tensor.dtype else tensor.to(dtype)


def _canonical(y: Tensor, like: Tensor, problem: ConvProblem) -> Tensor:
    """PyTorch also follows the weight's layout and autocast; our ops follow the input alone."""
    return dense(y.to(like.dtype), problem.channels_last)
