"""The signed power. Kernels see any broadcast as [outer, exponents, inner] in memory order."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _plain as plain
from .._backends.kernels import Kernels
from .._core import checks as check
from .._core.layout import accumulation_dtype, same_order
from .._core.memo import memoize
from .._core.op import Gradients, Op, strided_as


class SignedPow(Op):
    signature = "signed_pow(Tensor x, Tensor exponent, bool residual) -> Tensor"

    def run(self, kernels: Kernels | None, x: Tensor, exponent: Tensor, residual: bool) -> Tensor:
        out = _checked_output(x, exponent)
        if kernels and x.numel():
            apply_power(kernels, _laid_out_as(x, out), exponent, out, residual)
        return out

    def plain(self, x: Tensor, exponent: Tensor, residual: bool) -> Tensor:
        return plain.signed_pow(x, exponent, residual)

    def backward(self, ctx: Any, grad: Tensor) -> Gradients:
        x, exponent = ctx.saved_tensors
        grad_x, grad_exponent = signed_pow_backward(grad, x, exponent, *ctx.options)
        return grad_x, strided_as(grad_exponent, exponent)


class SignedPowBackward(Op):
    signature = (
        "signed_pow_backward(Tensor grad, Tensor x, Tensor exponent, bool residual)"
        " -> (Tensor, Tensor)"
    )

    def run(
        self, kernels: Kernels | None, grad: Tensor, x: Tensor, exponent: Tensor, residual: bool
    ) -> tuple[Tensor, Tensor]:
        grad_x = _checked_output(x, exponent)
        check.matches("grad", grad, x, x.shape)
        if not (kernels and x.numel()):
            return grad_x, exponent.new_zeros(exponent.shape)
        span = _span(grad_x.shape, grad_x.stride(), exponent.shape)
        table = _table(exponent, span, x)
        is_direct = table is exponent and exponent.is_contiguous()
        if is_direct:
            sums = table.new_empty(table.shape)
        else:
            sums = table.new_empty_strided(span.shape, span.strides)
        grad, x = _laid_out_as(grad, grad_x), _laid_out_as(x, grad_x)
        kernels.signed_pow_backward(grad, x, table, grad_x, sums, span.inner, residual)
        if is_direct:
            return grad_x, sums
        if sums.numel() != exponent.numel():
            sums = sums.sum_to_size(exponent.shape)
        return grad_x, exponent.new_empty(exponent.shape).copy_(sums.reshape(exponent.shape))

    def plain(
        self, grad: Tensor, x: Tensor, exponent: Tensor, residual: bool
    ) -> tuple[Tensor, Tensor]:
        pullback = torch.func.vjp(lambda v, m: plain.signed_pow(v, m, residual), x, exponent)[1]
        grad_x, grad_exponent = pullback(grad)
        return grad_x, grad_exponent


class _Span(NamedTuple):
    """The run of dimensions, in memory order, from the first to the last that has exponents."""

    shape: tuple[int, ...]  # the input's, with 1 outside the run
    strides: tuple[int, ...]  # dense, in the input's memory order
    inner: int  # consecutive elements that share an exponent


def apply_power(kernels: Kernels, x: Tensor, exponent: Tensor, out: Tensor, residual: bool) -> None:
    """Runs the kernel on `x` and `out`, which are dense and laid out alike."""
    span = _span(out.shape, out.stride(), exponent.shape)
    kernels.signed_pow(x, _table(exponent, span, x), out, span.inner, residual)


@memoize
def _span(shape: torch.Size, strides: tuple[int, ...], exponent_shape: torch.Size) -> _Span:
    sizes = (1,) * (len(shape) - len(exponent_shape)) + exponent_shape
    varying = [stride for stride, size in zip(strides, sizes, strict=True) if size != 1]
    if not varying:
        return _Span((1,) * len(shape), (1,) * len(shape), math.prod(shape))
    inner, outermost = min(varying), max(varying)
    inside = [inner <= stride <= outermost for stride in strides]
    return _Span(
        tuple(size if keep else 1 for size, keep in zip(shape, inside, strict=True)),
        tuple(step // inner if keep else 1 for step, keep in zip(strides, inside, strict=True)),
        inner,
    )


def _table(exponent: Tensor, span: _Span, x: Tensor) -> Tensor:
    """One exponent per position of the span, dense in its memory order."""
    dtype = accumulation_dtype(x.dtype)
    if exponent.dtype == dtype and exponent.device == x.device:
        if _fills(exponent.shape, exponent.stride(), span):
            return exponent
    return x.new_empty_strided(span.shape, span.strides, dtype=dtype).copy_(exponent)


@memoize
def _fills(shape: torch.Size, strides: tuple[int, ...], span: _Span) -> bool:
    wanted = span.strides[len(span.strides) - len(shape) :]
    return math.prod(shape) == math.prod(span.shape) and same_order(shape, strides, wanted)


def _laid_out_as(tensor: Tensor, model: Tensor) -> Tensor:
    if same_order(model.shape, tensor.stride(), model.stride()):
        return tensor
    return torch.empty_like(model).copy_(tensor)


def _checked_output(x: Tensor, exponent: Tensor) -> Tensor:
    check.floating("x", x)
    check.exponent(exponent, x, x.shape)
    return torch.empty_like(x)


signed_pow = SignedPow()
signed_pow_backward = SignedPowBackward()
