"""The blur of signals and volumes, and its transpose. Both run the 2-D kernels on views, inside
one op each, so that autograd records no views."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import _plain as plain
from .._backends.kernels import Kernels
from .._core import checks as check
from .._core.geometry import NO_BLUR, Axes, Blur, Window, blur_window
from .._core.layout import dense_strides, is_channels_last, same_order
from .._core.memo import memoize
from .._core.op import Gradients, Op, adjoint

NARROW = 32  # Shorter rows cost more per value.

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # shape and strides


class _Pass(NamedTuple):
    source: Layout
    target: Layout
    channels_last: bool
    window: Window


class _Plan(NamedTuple):
    source: Layout
    target: Layout
    passes: tuple[_Pass, ...]


class BlurAxes(Op):
    signature = "blur_axes(Tensor x, Axes axes) -> Tensor"

    def run(self, kernels: Kernels | None, x: Tensor, axes: Axes) -> Tensor:
        check.floating("x", x)
        return _carry_out(kernels, x, _plan(x.shape, is_channels_last(x), axes, False), False)

    def plain(self, x: Tensor, axes: Axes) -> Tensor:
        return plain.like(plain.blur_axes(x, axes), x)

    def save(self, ctx: Any, output: Tensor, x: Tensor, axes: Axes) -> None:
        ctx.geometry = tuple(x.shape[2:]), is_channels_last(x)

    def backward(self, ctx: Any, grad: Tensor) -> Gradients:
        return (blur_axes_transpose(grad, *ctx.geometry, *ctx.options),)


class BlurAxesTranspose(Op):
    signature = (
        "blur_axes_transpose(Tensor grad, SymInt[] size, bool channels_last, Axes axes) -> Tensor"
    )

    def run(
        self,
        kernels: Kernels | None,
        grad: Tensor,
        size: tuple[int, ...],
        channels_last: bool,
        axes: Axes,
    ) -> Tensor:
        check.floating("grad", grad)
        plan = _plan((*grad.shape[:2], *size), channels_last, axes, True)
        check.matches("grad", grad, grad, plan.source[0])
        return _carry_out(kernels, grad, plan, True)

    def plain(self, grad: Tensor, size: tuple[int, ...], channels_last: bool, axes: Axes) -> Tensor:
        zeros = grad.new_zeros((*grad.shape[:2], *size))
        gradient = adjoint(lambda x: plain.blur_axes(x, axes), zeros, grad)
        return plain.with_layout(gradient, channels_last)

    def save(self, ctx: Any, output: Tensor, *_: Any) -> None:
        pass

    def backward(self, ctx: Any, grad: Tensor) -> Gradients:
        _, channels_last, axes, backend = ctx.options
        return (blur_axes(plain.with_layout(grad, channels_last), axes, backend),)


def _carry_out(kernels: Kernels | None, x: Tensor, plan: _Plan, transpose: bool) -> Tensor:
    out = x.new_empty_strided(*plan.target)
    if not (kernels and x.numel()):
        return out
    shape, strides = plan.source
    if not same_order(shape, x.stride(), strides):
        x = x.new_empty_strided(shape, strides).copy_(x)
    kernel = kernels.blur_transpose if transpose else kernels.blur
    for step in plan.passes:
        is_last = step is plan.passes[-1]
        y = out.as_strided(*step.target) if is_last else x.new_empty_strided(*step.target)
        kernel(x.as_strided(*step.source), None, y, step.channels_last, step.window)
        x = y
    return out


@memoize
def _plan(shape: Sequence[int], channels_last: bool, axes: Axes, transpose: bool) -> _Plan:
    blurs = axes.column_blurs()
    if len(blurs) not in (1, 3) or len(shape) != len(blurs) + 2:
        raise ValueError(f"x must have 1 or 3 spatial axes to suit {axes}, got {tuple(shape)}")
    batch, channels, *size = shape
    sides = [blur_window(blur, 1, side).cols.out for blur, side in zip(blurs, size)]
    if len(blurs) == 1:
        passes = [_pass((batch, channels, 1, *size), channels_last, blurs[0])]
    else:
        passes = _volume_passes(shape, sides, channels_last, *blurs)
    source, target = (_layout((batch, channels, *s), channels_last) for s in (size, sides))
    if not transpose:
        return _Plan(source, target, tuple(passes))
    swapped = (step._replace(source=step.target, target=step.source) for step in reversed(passes))
    return _Plan(target, source, tuple(swapped))


def _volume_passes(
    shape: Sequence[int], sides: list[int], channels_last: bool, depth: Blur, rows: Blur, cols: Blur
) -> list[_Pass]:
    batch, channels, *size = shape
    # The slices shrink the most, but the depth goes first if that spares slow or unused slices.
    depth_first = len(depth.col_taps) < depth.stride[1] or (
        isinstance(size[2], int) and size[2] <= NARROW
    )
    slices, area = (
        (sides[0], math.prod(size[1:])) if depth_first else (size[0], math.prod(sides[1:]))
    )
    # The slices join the dimension next to them in memory.
    planes = (batch * slices, channels) if channels_last else (batch * channels, slices)
    within = _pass((*planes, *size[1:]), channels_last, _as_rows(rows, cols))
    across = _pass((batch, channels, size[0], area), channels_last, _as_rows(depth, NO_BLUR))
    passes = [across, within] if depth_first else [within, across]
    return [step for step in passes if not step.window.is_identity] or [within]


def _pass(shape: tuple[int, ...], channels_last: bool, blur: Blur) -> _Pass:
    window = blur_window(blur, *shape[2:])
    target = _layout((*shape[:2], *window.output_size), channels_last)
    return _Pass(_layout(shape, channels_last), target, channels_last, window)


def _layout(shape: tuple[int, ...], channels_last: bool) -> Layout:
    return shape, dense_strides(shape, channels_last)


def _as_rows(rows: Blur, cols: Blur) -> Blur:
    """The blur that applies the column blur `rows` along the rows, and `cols` as it is."""
    stride, padding = (rows.stride[1], cols.stride[1]), cols.padding[:2] + rows.padding[:2]
    return Blur(rows.col_taps, cols.col_taps, stride, padding, rows.mode)


blur_axes = BlurAxes()
blur_axes_transpose = BlurAxesTranspose()
