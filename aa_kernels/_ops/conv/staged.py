"""A blur and a convolution as a backend's blur kernel around a bare convolution.

The blur kernel also does what that convolution cannot: padding modes, uneven padding, and the
shift of each sample by its phase.
"""

from typing import NamedTuple

from torch import Tensor

from ..._backends.kernels import ConvProblem, Kernels
from ..._core.geometry import (
    CIRCULAR,
    ZEROS,
    Axis,
    Conv,
    Pair,
    Window,
    conv_window,
    identity_window,
)
from ..._core.layout import empty_maps
from ..._core.memo import memoize
from . import bare


class _Step(NamedTuple):
    window: Window
    takes_phase: bool


class _Route(NamedTuple):
    before: tuple[_Step, ...]
    conv: ConvProblem
    after: tuple[_Step, ...]


def forward(
    kernels: Kernels,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    phase: Tensor | None,
    problem: ConvProblem,
) -> Tensor:
    route = _route(problem)
    blurred = apply(kernels, route.before, x, phase, problem)
    y = bare.forward(kernels, blurred, weight, bias, route.conv)
    return apply(kernels, route.after, y, phase, problem)


def input_grad(
    kernels: Kernels, grad: Tensor, weight: Tensor, phase: Tensor | None, problem: ConvProblem
) -> Tensor:
    route = _route(problem)
    grad = apply_transposes(kernels, route.after, grad, phase, problem)
    gradient = bare.input_grad(kernels, grad, weight, route.conv)
    return apply_transposes(kernels, route.before, gradient, phase, problem)


def weight_grad(
    kernels: Kernels,
    grad: Tensor,
    x: Tensor,
    phase: Tensor | None,
    out: Tensor,
    problem: ConvProblem,
) -> Tensor:
    """Returns the gradient with the strides of `out`, which it may use."""
    route = _route(problem)
    grad = apply_transposes(kernels, route.after, grad, phase, problem)
    blurred = apply(kernels, route.before, x, phase, problem)
    return bare.weight_grad(kernels, grad, blurred, out, route.conv)


def inner_blur(problem: ConvProblem) -> tuple[_Step, ...]:
    return () if problem.blur.is_identity else (_Step(problem.blur, False),)


def outer_blur(problem: ConvProblem) -> tuple[_Step, ...]:
    return () if problem.outer is None else (_Step(problem.outer, False),)


@memoize
def _route(problem: ConvProblem) -> _Route:
    blur, conv = problem.blur, problem.conv
    after = outer_blur(problem)
    shifts = problem.has_phase
    if shifts and conv.mode != CIRCULAR and any(a.extent % a.stride for a in conv[:2]):
        # The last output folds back onto another phase, which no strided convolution can do.
        after = (_Step(_copy(_subsample(conv.rows), _subsample(conv.cols), conv.mode), True),)
        rows, cols = (a._replace(stride=1, period=1, out=a.extent) for a in conv[:2])
        conv, shifts = conv._replace(rows=rows, cols=cols), False
    axes = (conv.rows, conv.cols)
    stride, padding = (conv.rows.stride, conv.cols.stride), (conv.rows.pad, conv.cols.pad)
    if all(a.width == 1 and a.pad == 0 and a.extent == a.size for a in axes) and not after:
        if blur.rows.stride == blur.cols.stride == 1 and (not shifts or blur.mode == conv.mode):
            # A 1x1 convolution needs the blur only where it samples.
            rows, cols = (
                b._replace(out=c.out, stride=c.stride, period=c.stride)
                for b, c in zip(blur[:2], axes, strict=True)
            )
            return _around(
                problem, (_Step(blur._replace(rows=rows, cols=cols), shifts),), (1, 1), (0, 0), ()
            )
    first = inner_blur(problem)
    if not shifts and all(_pads_natively(axis, conv.mode) for axis in axes):
        return _around(problem, first, stride, padding, after)
    pad = _copy(_pad(conv.rows, shifts), _pad(conv.cols, shifts), conv.mode)
    if conv.mode == blur.mode == CIRCULAR and all(a.out == a.size == a.extent for a in blur[:2]):
        # Blurring commutes with circular padding, so one pass does both.
        rows, cols = (
            p._replace(width=b.width, pad=p.pad + b.pad)
            for b, p in zip(blur[:2], pad[:2], strict=True)
        )
        return _around(
            problem, (_Step(blur._replace(rows=rows, cols=cols), shifts),), stride, (0, 0), after
        )
    return _around(problem, (*first, _Step(pad, shifts)), stride, (0, 0), after)


def _around(
    problem: ConvProblem,
    before: tuple[_Step, ...],
    stride: Pair,
    padding: Pair,
    after: tuple[_Step, ...],
) -> _Route:
    size = before[-1].window.output_size if before else problem.input_shape[2:]
    (rows, cols), (top, left) = problem.conv[:2], padding
    dilation, widths = (rows.dilation, cols.dilation), (left, left, top, top)
    options = Conv(stride, widths, dilation, problem.groups, "zeros")
    window = conv_window(options, (rows.width, cols.width), *size)
    conv = problem._replace(has_phase=False, blur=identity_window(*size), conv=window, outer=None)
    return _Route(before, conv, after)


def _pads_natively(axis: Axis, mode: int) -> bool:
    both_sides = axis.extent - axis.size + axis.dilation * (axis.width - 1)
    return both_sides == 2 * axis.pad and (mode == ZEROS or axis.pad == 0)


def _copy(rows: Axis, cols: Axis, mode: int) -> Window:
    return Window(rows, cols, mode, (1.0,), (1.0,))


def _pad(axis: Axis, shifts: bool) -> Axis:
    """Copies the samples that `axis` reads, so that an unpadded convolution can follow."""
    length = (axis.out - 1) * axis.stride + (axis.width - 1) * axis.dilation + 1
    period = axis.period if shifts else 1
    return Axis(axis.size, length, 1, 1, 1, axis.pad, length + period - 1, period)


def _subsample(axis: Axis) -> Axis:
    return axis._replace(size=axis.extent, width=1, dilation=1, pad=0)


def apply(
    kernels: Kernels,
    steps: tuple[_Step, ...],
    x: Tensor,
    phase: Tensor | None,
    problem: ConvProblem,
) -> Tensor:
    for window, takes_phase in steps:
        out = empty_maps(x, (*x.shape[:2], *window.output_size), problem.channels_last)
        kernels.blur(x, phase if takes_phase else None, out, problem.channels_last, window)
        x = out
    return x


def apply_transposes(
    kernels: Kernels,
    steps: tuple[_Step, ...],
    grad: Tensor,
    phase: Tensor | None,
    problem: ConvProblem,
) -> Tensor:
    for window, takes_phase in reversed(steps):
        shape = (*grad.shape[:2], window.rows.size, window.cols.size)
        out = empty_maps(grad, shape, problem.channels_last)
        kernels.blur_transpose(
            grad, phase if takes_phase else None, out, problem.channels_last, window
        )
        grad = out
    return grad
