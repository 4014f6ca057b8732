"""A convolution between two blurs, and its two adjoints. The three are closed under
differentiation, and none keeps an intermediate map."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _plain as plain
from ..._backends.kernels import ConvProblem, Kernels
from ..._core import checks as check
from ..._core.geometry import NO_BLUR, Blur, Conv, Pair, blur_window, subsampling
from ..._core.layout import empty_maps, is_channels_last
from ..._core.memo import memoize
from ..._core.op import Gradients, Op, adjoint, strided_as
from ..blur import blur as blur_op
from ..blur import contiguous, geometry_of
from ..power import signed_pow_backward
from . import routing as routes


class BlurConv(Op):
    signature = (
        "blur_conv(Tensor x, Tensor weight, Tensor? bias, Tensor? exponent, Tensor? phase,"
        " Blur blur, Conv conv, Blur outer) -> Tensor"
    )

    def run(
        self,
        kernels: Kernels | None,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        exponent: Tensor | None,
        phase: Tensor | None,
        blur: Blur,
        conv: Conv,
        outer: Blur,
    ) -> Tensor:
        shape = check.maps("x", x)
        check.conv_parameters(x, weight, bias)
        check.phase(phase, x)
        channels_last = is_channels_last(x)
        problem = _problem(shape, weight.shape, channels_last, phase is not None, blur, conv, outer)
        if exponent is not None:
            check.exponent(exponent, x, problem.output_shape)
        if not (kernels and problem.batch):
            return empty_maps(x, problem.output_shape, channels_last)
        bias, phase = contiguous(bias), contiguous(phase)
        return routes.forward(kernels, x, weight, bias, exponent, phase, problem)

    def plain(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        exponent: Tensor | None,
        phase: Tensor | None,
        blur: Blur,
        conv: Conv,
        outer: Blur,
    ) -> Tensor:
        y = plain.convolve(plain.blur(x, blur), weight, bias, conv, phase)
        if outer != NO_BLUR:
            y = plain.blur(y, outer)
        return plain.like(y if exponent is None else plain.signed_pow(y, exponent), x)

    def backward(self, ctx: Any, grad: Tensor) -> Gradients:
        x, weight, bias, exponent, phase = ctx.saved_tensors
        _, conv, outer, backend = ctx.options
        grad_x = grad_weight = grad_bias = grad_exponent = None
        if exponent is not None:
            # The output cannot give its base back at every exponent, so compute that again.
            base = blur_conv(x, weight, bias, None, phase, *ctx.options)
            grad, grad_exponent = signed_pow_backward(grad, base, exponent, False, backend)
            grad_exponent = strided_as(grad_exponent, exponent)
        grad = plain.with_layout(grad, is_channels_last(x))  # One copy at most serves all three.
        if ctx.needs[0]:
            grad_x = blur_conv_input_grad(grad, weight, phase, *geometry_of(x), *ctx.options)
        if ctx.needs[1]:
            grad_weight = blur_conv_weight_grad(grad, x, phase, *geometry_of(weight), *ctx.options)
            grad_weight = strided_as(grad_weight, weight)
        if ctx.needs[2]:
            if outer != NO_BLUR or (phase is not None and conv.mode == "zeros"):
                grad = grad * _bias_gain(x, weight, phase, *ctx.options)
            grad_bias = grad.sum((0, 2, 3))
        return grad_x, grad_weight, grad_bias, grad_exponent

    def save(self, ctx: Any, output: Tensor, *args: Any) -> None:
        x, weight, bias, exponent, phase, *_ = args
        ctx.save_for_backward(x, weight, None if exponent is None else bias, exponent, phase)


class BlurConvInputGrad(Op):
    signature = (
        "blur_conv_input_grad(Tensor grad, Tensor weight, Tensor? phase, SymInt[] size,"
        " bool channels_last, Blur blur, Conv conv, Blur outer) -> Tensor"
    )

    def run(
        self,
        kernels: Kernels | None,
        grad: Tensor,
        weight: Tensor,
        phase: Tensor | None,
        size: Pair,
        channels_last: bool,
        blur: Blur,
        conv: Conv,
        outer: Blur,
    ) -> Tensor:
        check.maps("grad", grad)
        check.conv_parameters(grad, weight, None)
        check.phase(phase, grad)
        shape = _input_shape(grad, weight, size, conv)
        problem = _problem(shape, weight.shape, channels_last, phase is not None, blur, conv, outer)
        check.matches("grad", grad, weight, problem.output_shape)
        if not (kernels and problem.batch):
            return empty_maps(grad, shape, channels_last)
        return routes.input_grad(kernels, grad, weight, contiguous(phase), problem)

    def plain(
        self,
        grad: Tensor,
        weight: Tensor,
        phase: Tensor | None,
        size: Pair,
        channels_last: bool,
        blur: Blur,
        conv: Conv,
        outer: Blur,
    ) -> Tensor:
        zeros = grad.new_zeros(_input_shape(grad, weight, size, conv))
        gradient = adjoint(
            lambda x: blur_conv.plain(x, weight, None, None, phase, blur, conv, outer), zeros, grad
        )
        return plain.with_layout(gradient, channels_last)

    def backward(self, ctx: Any, x: Tensor) -> Gradients:
        grad, weight, phase = ctx.saved_tensors
        options = ctx.options[2:]
        return (
            blur_conv(x, weight, None, None, phase, *options) if ctx.needs[0] else None,
            blur_conv_weight_grad(grad, x, phase, *geometry_of(weight), *options)
            if ctx.needs[1]
            else None,
        )


class BlurConvWeightGrad(Op):
    signature = (
        "blur_conv_weight_grad(Tensor grad, Tensor x, Tensor? phase, SymInt[] kernel_size,"
        " bool channels_last, Blur blur, Conv conv, Blur outer) -> Tensor"
    )

    def run(
        self,
        kernels: Kernels | None,
        grad: Tensor,
        x: Tensor,
        phase: Tensor | None,
        kernel_size: Pair,
        weight_channels_last: bool,
        blur: Blur,
        conv: Conv,
        outer: Blur,
    ) -> Tensor:
        check.maps("grad", grad)
        shape = check.maps("x", x)
        check.phase(phase, x)
        channels_last = is_channels_last(x)
        weight_shape = _weight_shape(grad, x, kernel_size, conv)
        problem = _problem(shape, weight_shape, channels_last, phase is not None, blur, conv, outer)
        check.matches("grad", grad, x, problem.output_shape)
        out = empty_maps(x, weight_shape, weight_channels_last)
        if not (kernels and problem.batch):
            return out.zero_()
        return routes.weight_grad(kernels, grad, x, contiguous(phase), out, problem)

    def plain(
        self,
        grad: Tensor,
        x: Tensor,
        phase: Tensor | None,
        kernel_size: Pair,
        channels_last: bool,
        blur: Blur,
        conv: Conv,
        outer: Blur,
    ) -> Tensor:
        zeros = x.new_zeros(_weight_shape(grad, x, kernel_size, conv))
        gradient = adjoint(
            lambda weight: blur_conv.plain(x, weight, None, None, phase, blur, conv, outer),
            zeros,
            grad,
        )
        return plain.with_layout(gradient, channels_last)

    def backward(self, ctx: Any, weight: Tensor) -> Gradients:
        grad, x, phase = ctx.saved_tensors
        options = ctx.options[2:]
        return (
            blur_conv(x, weight, None, None, phase, *options) if ctx.needs[0] else None,
            blur_conv_input_grad(grad, weight, phase, *geometry_of(x), *options)
            if ctx.needs[1]
            else None,
        )


@memoize
def _problem(
    shape: Sequence[int],
    weight_shape: Sequence[int],
    channels_last: bool,
    has_phase: bool,
    blur: Blur,
    conv: Conv,
    outer: Blur,
) -> ConvProblem:
    batch, channels, height, width = shape
    first = blur_window(blur, height, width)
    second = check.conv_shapes((batch, channels, *first.output_size), weight_shape, conv)
    third = None if outer == NO_BLUR else blur_window(outer, *second.output_size)
    if has_phase and third:
        raise ValueError(f"phase cannot be combined with an outer blur, got {outer}")
    return ConvProblem(
        batch,
        channels,
        weight_shape[0],
        conv.groups,
        channels_last,
        has_phase,
        first,
        second,
        third,
    )


def _input_shape(grad: Tensor, weight: Tensor, size: Pair, conv: Conv) -> tuple[int, ...]:
    return grad.shape[0], weight.shape[1] * conv.groups, *size


def _weight_shape(grad: Tensor, x: Tensor, kernel_size: Pair, conv: Conv) -> tuple[int, ...]:
    return grad.shape[1], x.shape[1] // max(conv.groups, 1), *kernel_size


def _bias_gain(
    x: Tensor,
    weight: Tensor,
    phase: Tensor | None,
    blur: Blur,
    conv: Conv,
    outer: Blur,
    backend: str,
) -> Tensor:
    """How much of the bias reaches each output, past a phase's zero padding or the outer blur."""
    window = _problem(x.shape, weight.shape, False, False, blur, conv, outer).conv
    if phase is None:
        shape, last_step = (1, 1, *window.output_size), outer
    else:
        shape = (x.shape[0], 1, window.rows.extent, window.cols.extent)
        last_step = subsampling(conv.stride, conv.mode)
    ones = torch.ones(shape, dtype=x.dtype, device=x.device)
    gain: Tensor = blur_op(ones, phase, last_step, backend)
    return gain


blur_conv = BlurConv()
blur_conv_input_grad = BlurConvInputGrad()
blur_conv_weight_grad = BlurConvWeightGrad()
