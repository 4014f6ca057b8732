"""The blur of signals and volumes, and its transpose. Both run the 2-D kernels on views, inside
one op each, so that autograd records no views.

A contiguous volume [N, C, D, H, W] is blurred as slices [N * C, D, H, W], and then down the rows of
[N, C, D, H' * W'].
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _plain as plain
from .._backends.registry import Backend, Run
from .._core import checks as check
from .._core.geometry import NO_BLUR, Axes, Blur, blur_window, combined
from .._core.layout import dense_layout, is_channels_last
from .._core.op import Call, Gradients, Op, adjoint
from .._core.problems import PoolProblem

NARROW = 32  # Shorter rows cost more per value.


class AxesOptions(NamedTuple):
    axes: Axes


class AxesTransposeOptions(NamedTuple):
    size: tuple[int, ...]  # of the blur's input, as is the layout
    channels_last: bool
    axes: Axes


class BlurAxes(Op[AxesOptions]):
    signature = "blur_axes(Tensor x, Axes axes) -> Tensor"
    options = AxesOptions

    def define(self, steps: Any, options: AxesOptions, x: Tensor) -> Tensor:
        return plain.like(steps.blur_axes(x, options.axes.separable()), x)

    def check(self, options: AxesOptions, x: Tensor) -> Call:
        check.floating("x", x)
        return _forward_call(x.shape, x.dtype, is_channels_last(x), options.axes)

    def build(self, backend: Backend, route: str, call: Call) -> Run:
        return _in_passes(backend, "blur", call)

    def save(self, ctx: Any, output: Tensor, x: Tensor) -> None:
        size = tuple(x.shape[2:])
        ctx.transpose = AxesTransposeOptions(size, is_channels_last(x), ctx.options.axes)

    def backward(self, ctx: Any, options: AxesOptions, grad: Tensor) -> Gradients:
        return (blur_axes_transpose((grad,), ctx.transpose, ctx.backend),)


class BlurAxesTranspose(Op[AxesTransposeOptions]):
    signature = (
        "blur_axes_transpose(Tensor grad, SymInt[] size, bool channels_last, Axes axes) -> Tensor"
    )
    options = AxesTransposeOptions

    def define(self, steps: Any, options: AxesTransposeOptions, grad: Tensor) -> Tensor:
        zeros = grad.new_zeros((*grad.shape[:2], *options.size))
        gradient = adjoint(lambda x: steps.blur_axes(x, options.axes.separable()), zeros, grad)
        return plain.with_layout(gradient, options.channels_last)

    def check(self, options: AxesTransposeOptions, grad: Tensor) -> Call:
        check.floating("grad", grad)
        shape = (*grad.shape[:2], *options.size)
        passes, (x,), (y,) = _forward_call(shape, grad.dtype, options.channels_last, options.axes)
        check.matches("grad", grad, grad, y.shape)
        assert x
        return Call(passes[::-1], (y,), (x,))

    def build(self, backend: Backend, route: str, call: Call) -> Run:
        return _in_passes(backend, "blur_transpose", call)

    def save(self, ctx: Any, output: Tensor, grad: Tensor) -> None:
        pass

    def backward(self, ctx: Any, options: AxesTransposeOptions, grad: Tensor) -> Gradients:
        x = plain.with_layout(grad, options.channels_last)
        return (blur_axes((x,), AxesOptions(options.axes), ctx.backend),)


def _in_passes(backend: Backend, kernel: str, call: Call) -> Run:
    passes = []
    for problem in call.problem:
        shapes = problem.input_shape, problem.output_shape
        source, target = (dense_layout(shape, problem.channels_last) for shape in shapes)
        ends = (source, target) if kernel == "blur" else (target, source)
        passes.append((backend.kernel(kernel, problem), *ends))

    def run(x: Tensor) -> Tensor:
        out = call.outputs[0].empty(x)
        for step in passes:
            launch, source, target = step
            y = target.view(out) if step is passes[-1] else target.empty(x)
            launch(source.view(x), None, y)
            x = y
        return out

    return run


def _forward_call(shape: Sequence[int], dtype: torch.dtype, last: bool, axes: Axes) -> Call:
    blurs = axes.separable().column_blurs()
    if len(blurs) not in (1, 3) or len(shape) != len(blurs) + 2:
        raise ValueError(f"x must have 1 or 3 spatial axes to suit {axes}, got {tuple(shape)}")
    batch, channels, *size = shape
    sides = [blur_window(blur, 1, side).cols.out for blur, side in zip(blurs, size)]
    views = [((batch, channels, 1, *size), blurs[0])]
    if len(blurs) == 3:
        views = _volume_views(shape, sides, last, *blurs)
    passes = [
        PoolProblem(n, c, dtype, last, False, blur_window(b, *hw)) for (n, c, *hw), b in views
    ]
    passes = [problem for problem in passes if not problem.window.is_identity] or passes[:1]
    output = dense_layout((batch, channels, *sides), last)
    return Call(tuple(passes), (dense_layout(shape, last),), (output,))


def _volume_views(
    shape: Sequence[int], sides: list[int], channels_last: bool, depth: Blur, rows: Blur, cols: Blur
) -> list[Any]:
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
    within = (*planes, *size[1:]), combined(rows, cols)
    across = (batch, channels, size[0], area), combined(depth, NO_BLUR)
    return [across, within] if depth_first else [within, across]


blur_axes = BlurAxes()
blur_axes_transpose = BlurAxesTranspose()
