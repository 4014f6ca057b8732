"""Calls the kernels of a compiled library, which registers them as operators of its own."""

import importlib.util
from typing import Any

import torch
from torch import Tensor

from .._core.geometry import Window
from .kernels import ConvProblem, Kernels


def load_library(name: str) -> None:
    spec = importlib.util.find_spec(f"aa_kernels.{name}")
    if spec is None or spec.origin is None:
        raise ImportError(f"the library {name} was not built with this installation")
    torch.ops.load_library(spec.origin)


def _numbers(window: Window) -> tuple[int, ...]:
    """The order that `parse_window` in csrc/common/arguments.h reads."""
    return (*window.rows, *window.cols, window.mode)


def _filter(window: Window) -> tuple[tuple[int, ...], tuple[float, ...]]:
    return _numbers(window), window.row_taps + window.col_taps


def _conv(problem: ConvProblem) -> tuple[Any, ...]:
    inner, conv = _filter(problem.blur), _numbers(problem.conv)
    outer = _filter(problem.outer) if problem.outer else ((), ())
    return problem.channels_last, *inner, conv, problem.groups, *outer


class NativeKernels(Kernels):
    """The operators' schemas are in csrc/common/schemas.h."""

    def __init__(self, namespace: str) -> None:
        self.ops = getattr(torch.ops, namespace)

    def blur(
        self, x: Tensor, phase: Tensor | None, out: Tensor, channels_last: bool, window: Window
    ) -> None:
        self.ops.blur.default(x, phase, out, channels_last, *_filter(window))

    def blur_transpose(
        self, grad: Tensor, phase: Tensor | None, out: Tensor, channels_last: bool, window: Window
    ) -> None:
        self.ops.blur_transpose.default(grad, phase, out, channels_last, *_filter(window))

    def choose_phase(
        self, x: Tensor, phase: Tensor, channels_last: bool, window: Window, p: float
    ) -> None:
        self.ops.polyphase_pool.default(x, phase, None, channels_last, *_filter(window), p)

    def polyphase_pool(
        self, x: Tensor, phase: Tensor, out: Tensor, channels_last: bool, window: Window, p: float
    ) -> None:
        self.ops.polyphase_pool.default(x, phase, out, channels_last, *_filter(window), p)

    def max_blur(
        self, x: Tensor, out: Tensor, channels_last: bool, pool: Window, window: Window
    ) -> None:
        self.ops.max_blur.default(x, out, channels_last, _numbers(pool), *_filter(window))

    def max_blur_backward(
        self,
        grad: Tensor,
        x: Tensor,
        out: Tensor,
        channels_last: bool,
        pool: Window,
        window: Window,
    ) -> None:
        self.ops.max_blur_backward.default(
            grad, x, out, channels_last, _numbers(pool), *_filter(window)
        )

    def signed_pow(
        self, x: Tensor, exponent: Tensor, out: Tensor, inner: int, residual: bool
    ) -> None:
        self.ops.signed_pow.default(x, exponent, out, inner, residual)

    def signed_pow_backward(
        self,
        grad: Tensor,
        x: Tensor,
        exponent: Tensor,
        grad_x: Tensor,
        grad_exponent: Tensor,
        inner: int,
        residual: bool,
    ) -> None:
        self.ops.signed_pow_backward.default(
            grad, x, exponent, grad_x, grad_exponent, inner, residual
        )

    def blur_conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        exponent: Tensor | None,
        phase: Tensor | None,
        out: Tensor,
        problem: ConvProblem,
    ) -> None:
        self.ops.blur_conv.default(x, weight, bias, exponent, phase, out, *_conv(problem))

    def blur_conv_input_grad(
        self, grad: Tensor, weight: Tensor, phase: Tensor | None, out: Tensor, problem: ConvProblem
    ) -> None:
        self.ops.blur_conv_input_grad.default(grad, weight, phase, out, *_conv(problem))

    def blur_conv_weight_grad(
        self, grad: Tensor, x: Tensor, phase: Tensor | None, out: Tensor, problem: ConvProblem
    ) -> None:
        self.ops.blur_conv_weight_grad.default(grad, x, phase, out, *_conv(problem))
