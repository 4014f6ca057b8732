"""The strided separable filter and its transpose, which are each other's gradient."""

from typing import Any

from torch import Tensor

from .. import _plain as plain
from .._backends.kernels import Kernels
from .._core import checks as check
from .._core.geometry import Blur, Pair, blur_window
from .._core.layout import dense, empty_maps, is_channels_last
from .._core.op import Gradients, Op, adjoint


class BlurPool(Op):
    signature = "blur(Tensor x, Tensor? phase, Blur blur) -> Tensor"

    def run(self, kernels: Kernels | None, x: Tensor, phase: Tensor | None, blur: Blur) -> Tensor:
        window = check.blur(x, phase, blur)
        batch, channels, _, _ = x.shape
        channels_last = is_channels_last(x)
        out = empty_maps(x, (batch, channels, window.rows.out, window.cols.out), channels_last)
        if kernels and batch and channels:
            kernels.blur(dense(x, channels_last), contiguous(phase), out, channels_last, window)
        return out

    def plain(self, x: Tensor, phase: Tensor | None, blur: Blur) -> Tensor:
        return plain.blur(x, blur, phase)

    def save(self, ctx: Any, output: Tensor, x: Tensor, phase: Tensor | None, blur: Blur) -> None:
        ctx.save_for_backward(phase)
        ctx.geometry = geometry_of(x)

    def backward(self, ctx: Any, grad: Tensor) -> Gradients:
        return (blur_transpose(grad, *ctx.saved_tensors, *ctx.geometry, *ctx.options),)


class BlurTranspose(Op):
    signature = (
        "blur_transpose(Tensor grad, Tensor? phase, SymInt[] size, bool channels_last, Blur blur)"
        " -> Tensor"
    )

    def run(
        self,
        kernels: Kernels | None,
        grad: Tensor,
        phase: Tensor | None,
        size: Pair,
        channels_last: bool,
        blur: Blur,
    ) -> Tensor:
        batch, channels, _, _ = check.maps("grad", grad)
        check.phase(phase, grad)
        height, width = size
        window = blur_window(blur, height, width)
        check.matches("grad", grad, grad, (batch, channels, *window.output_size))
        out = empty_maps(grad, (batch, channels, height, width), channels_last)
        if kernels and batch and channels:
            grad = dense(grad, channels_last)
            kernels.blur_transpose(grad, contiguous(phase), out, channels_last, window)
        return out

    def plain(
        self, grad: Tensor, phase: Tensor | None, size: Pair, channels_last: bool, blur: Blur
    ) -> Tensor:
        if blur.row_taps == blur.col_taps == (1.0,) and blur.mode == "zeros" and phase is not None:
            if not any(blur.padding):  # Unpooling is a forward op too, so it must export.
                return plain.with_layout(
                    plain.unpool(grad, phase, blur.stride, size), channels_last
                )
        zeros = grad.new_zeros((*grad.shape[:2], *size))
        gradient = adjoint(lambda x: plain.blur(x, blur, phase), zeros, grad)
        return plain.with_layout(gradient, channels_last)

    def save(self, ctx: Any, output: Tensor, grad: Tensor, phase: Tensor | None, *_: Any) -> None:
        ctx.save_for_backward(phase)

    def backward(self, ctx: Any, grad: Tensor) -> Gradients:
        _, channels_last, options, backend = ctx.options
        return (blur(plain.with_layout(grad, channels_last), *ctx.saved_tensors, options, backend),)


def geometry_of(x: Tensor) -> tuple[Pair, bool]:
    """What a transpose must know of the input whose gradient it computes: size and layout."""
    _, _, height, width = x.shape
    return (height, width), is_channels_last(x)


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


blur = BlurPool()
blur_transpose = BlurTranspose()
