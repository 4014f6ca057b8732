"""A max filter followed by a blur. The backward pass finds the maxima again in the input."""

from typing import Any

from torch import Tensor

from .. import _plain as plain
from .._backends.kernels import Kernels
from .._core import checks as check
from .._core.geometry import Blur, Pool
from .._core.layout import dense, empty_maps, is_channels_last
from .._core.op import Gradients, Op, adjoint


class MaxBlur(Op):
    signature = "max_blur(Tensor x, Pool pool, Blur blur) -> Tensor"

    def run(self, kernels: Kernels | None, x: Tensor, pool: Pool, blur: Blur) -> Tensor:
        pooling, window = check.max_blur(x, pool, blur)
        channels_last = is_channels_last(x)
        out = empty_maps(x, (*x.shape[:2], *window.output_size), channels_last)
        if kernels and x.numel():
            kernels.max_blur(dense(x, channels_last), out, channels_last, pooling, window)
        return out

    def plain(self, x: Tensor, pool: Pool, blur: Blur) -> Tensor:
        return plain.max_blur(x, pool, blur)

    def backward(self, ctx: Any, grad: Tensor) -> Gradients:
        return (max_blur_backward(grad, *ctx.saved_tensors, *ctx.options),)


class MaxBlurBackward(Op):
    signature = "max_blur_backward(Tensor grad, Tensor x, Pool pool, Blur blur) -> Tensor"

    def run(
        self, kernels: Kernels | None, grad: Tensor, x: Tensor, pool: Pool, blur: Blur
    ) -> Tensor:
        pooling, window = check.max_blur(x, pool, blur)
        check.matches("grad", grad, x, (*x.shape[:2], *window.output_size))
        channels_last = is_channels_last(x)
        out = empty_maps(x, x.shape, channels_last)
        if kernels and x.numel():
            grad, x = dense(grad, channels_last), dense(x, channels_last)
            kernels.max_blur_backward(grad, x, out, channels_last, pooling, window)
        return out

    def plain(self, grad: Tensor, x: Tensor, pool: Pool, blur: Blur) -> Tensor:
        return adjoint(lambda maps: plain.max_blur(maps, pool, blur), x, grad)


max_blur = MaxBlur()
max_blur_backward = MaxBlurBackward()
