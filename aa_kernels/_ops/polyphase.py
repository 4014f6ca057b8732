"""The choice of the polyphase component with the largest norm."""

from typing import Any

import torch
from torch import Tensor

from .. import _plain as plain
from .._backends.kernels import Kernels
from .._core import checks as check
from .._core.arguments import norm_order
from .._core.geometry import Blur, Window
from .._core.layout import dense, empty_maps, is_channels_last
from .._core.op import Gradients, Op
from .blur import blur_transpose, geometry_of


class ChoosePhase(Op):
    signature = "choose_phase(Tensor x, float p, Blur blur) -> Tensor"

    def run(self, kernels: Kernels | None, x: Tensor, p: float, blur: Blur) -> Tensor:
        window, phase = _prepare(x, p, blur)
        if kernels and x.numel():
            channels_last = is_channels_last(x)
            kernels.choose_phase(dense(x, channels_last), phase, channels_last, window, p)
        return phase

    def plain(self, x: Tensor, p: float, blur: Blur) -> Tensor:
        return plain.choose_phase(x, p, blur)


class PolyphasePool(Op):
    """The choice and the gather together, so that a backend can reuse what it has just read."""

    signature = "polyphase_pool(Tensor x, float p, Blur blur) -> (Tensor, Tensor)"

    def run(
        self, kernels: Kernels | None, x: Tensor, p: float, blur: Blur
    ) -> tuple[Tensor, Tensor]:
        window, phase = _prepare(x, p, blur)
        channels_last = is_channels_last(x)
        out = empty_maps(x, (*x.shape[:2], *window.output_size), channels_last)
        if kernels and x.numel():
            kernels.polyphase_pool(dense(x, channels_last), phase, out, channels_last, window, p)
        return out, phase

    def plain(self, x: Tensor, p: float, blur: Blur) -> tuple[Tensor, Tensor]:
        phase = plain.choose_phase(x, p, blur)
        return plain.blur(x, blur, phase), phase

    def save(self, ctx: Any, output: tuple[Tensor, Tensor], x: Tensor, *_: Any) -> None:
        ctx.save_for_backward(output[1])
        ctx.geometry = geometry_of(x)

    def backward(self, ctx: Any, grad: Tensor, _: Tensor) -> Gradients:
        return (blur_transpose(grad, *ctx.saved_tensors, *ctx.geometry, *ctx.options[1:]),)


def _prepare(x: Tensor, p: float, blur: Blur) -> tuple[Window, Tensor]:
    norm_order(p)
    window = check.blur(x, None, blur)
    left, right, top, bottom = blur.padding
    if (top + bottom + 1, left + right + 1) != (window.rows.width, window.cols.width):
        raise ValueError(f"padding must keep the size of the map, got {blur.padding}")
    batch, channels, _, _ = x.shape
    # Without channels no kernel runs, and all components tie.
    allocate = x.new_zeros if channels == 0 else x.new_empty
    return window, allocate((batch, 2), dtype=torch.int64)


choose_phase = ChoosePhase()
polyphase_pool = PolyphasePool()
