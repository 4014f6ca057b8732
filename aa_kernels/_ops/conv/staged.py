"""A blur and a convolution as a backend's blur kernel around a bare convolution.

A bare convolution has zero padding and no blur. The blur kernel does all that it cannot: padding
modes, uneven padding, and the shift of each sample by its phase.
"""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._backends.registry import Backend, Declined, Run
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
from ..._core.layout import Layout, conformed, conv_layouts, dense_layout
from ..._core.op import allocating
from ..._core.problems import ConvPass, ConvProblem


class Stage(NamedTuple):
    window: Window
    takes_phase: bool


class _Stages(NamedTuple):
    before: tuple[Stage, ...]
    conv: ConvProblem
    after: tuple[Stage, ...]


class Staged:
    """With `convolves`, the backend's own kernel takes the bare convolution from PyTorch."""

    def __init__(self, backend: Backend, problem: ConvProblem, convolves: bool = False) -> None:
        self.backend, self.problem, self.convolves = backend, problem, convolves
        self.before, self.bare, self.after = _stages(problem)

    def blur_conv(self) -> Run:
        before, after = self._blurs(self.before, "input"), self._blurs(self.after, "output")
        convolve = self._bare("blur_conv")
        return lambda x, weight, bias, phase: after(
            convolve(before(x, phase), weight, bias, None, None), phase
        )

    def blur_conv_input_grad(self) -> Run:
        after = self._blurs(self.after, "output", transpose=True)
        before = self._blurs(self.before, "input", transpose=True)
        convolve = self._bare("blur_conv_input_grad")
        return lambda grad, weight, phase: before(convolve(after(grad, phase), weight, None), phase)

    def blur_conv_weight_grad(self) -> Run:
        after = self._blurs(self.after, "output", transpose=True)
        before, correlate = self._blurs(self.before, "input"), self._bare("blur_conv_weight_grad")
        return lambda grad, x, phase: correlate(after(grad, phase), before(x, phase), None)

    def _blurs(self, stages: tuple[Stage, ...], side: str, transpose: bool = False) -> Run:
        channels = self.problem.in_channels if side == "input" else self.problem.out_channels
        return blurs(self.backend, self.problem, stages, channels, transpose)

    def _bare(self, step: ConvPass) -> Run:
        x, weight, y = conv_layouts(self.bare)
        result = {"blur_conv": y, "blur_conv_input_grad": x, "blur_conv_weight_grad": weight}[step]
        if not self.convolves:
            return _in_pytorch(
                step, self.bare, self.backend.convolution_dtype(step, self.bare), result
            )
        if not (self.before or self.after):
            raise Declined  # That is the one-pass route.
        return allocating(self.backend.kernel(step, self.bare), result)


def blurs(
    backend: Backend,
    problem: ConvProblem,
    stages: tuple[Stage, ...],
    channels: int,
    transpose: bool = False,
) -> Run:
    """A function of the maps and their phase that runs the stages, or their transposes."""
    runs = []
    for window, takes_phase in reversed(stages) if transpose else stages:
        blur = problem.blurring(window, channels, takes_phase)
        kernel = backend.kernel("blur_transpose" if transpose else "blur", blur)
        shape = blur.input_shape if transpose else blur.output_shape
        runs.append((allocating(kernel, dense_layout(shape, blur.channels_last)), takes_phase))

    def run(x: Tensor, phase: Tensor | None = None) -> Tensor:
        for step, takes_phase in runs:
            x = step(x, phase if takes_phase else None)
        return x

    return run


def _in_pytorch(step: ConvPass, problem: ConvProblem, dtype: torch.dtype, result: Layout) -> Run:
    rows, cols = problem.conv.rows, problem.conv.cols
    stride, dilation = (rows.stride, cols.stride), (rows.dilation, cols.dilation)
    options = stride, (rows.pad, cols.pad), dilation, False, (0, 0), problem.groups
    backward, is_widened = torch.ops.aten.convolution_backward.default, dtype != problem.dtype

    def run(first: Tensor, second: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
        if is_widened:
            first, second = first.to(dtype), second.to(dtype)
            bias = None if bias is None else bias.to(dtype)
        if step == "blur_conv":
            device = first.device.type
            with torch.autocast(device, enabled=False) if is_widened else contextlib.nullcontext():
                y = torch.convolution(first, second, bias, *options)
        else:  # Only the layout of a tensor matters to its own gradient.
            of_input, blank = step == "blur_conv_input_grad", result.empty(first)
            x, weight = (blank, second) if of_input else (second, blank)
            wanted = [of_input, not of_input, False]
            y = backward(first, x, weight, None, *options, wanted)[wanted.index(True)]
        # PyTorch also follows the weight's layout and autocast; our ops follow the input alone.
        return conformed(y.to(problem.dtype), result)

    return run


def inner_blur(problem: ConvProblem) -> tuple[Stage, ...]:
    return () if problem.blur.is_identity else (Stage(problem.blur, False),)


def outer_blur(problem: ConvProblem) -> tuple[Stage, ...]:
    return () if problem.outer is None else (Stage(problem.outer, False),)


def _stages(problem: ConvProblem) -> _Stages:
    blur, conv = problem.blur, problem.conv
    after = outer_blur(problem)
    shifts = problem.has_phase
    if shifts and conv.mode != CIRCULAR and any(a.extent % a.stride for a in conv[:2]):
        # The last output folds back onto another phase, which no strided convolution can do.
        after = (Stage(_copy(_subsample(conv.rows), _subsample(conv.cols), conv.mode), True),)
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
                problem, (Stage(blur._replace(rows=rows, cols=cols), shifts),), (1, 1), (0, 0), ()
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
            problem, (Stage(blur._replace(rows=rows, cols=cols), shifts),), stride, (0, 0), after
        )
    return _around(problem, (*first, Stage(pad, shifts)), stride, (0, 0), after)


def _around(
    problem: ConvProblem,
    before: tuple[Stage, ...],
    stride: Pair,
    padding: Pair,
    after: tuple[Stage, ...],
) -> _Stages:
    size = before[-1].window.output_size if before else problem.input_shape[2:]
    (rows, cols), (top, left) = problem.conv[:2], padding
    dilation, widths = (rows.dilation, cols.dilation), (left, left, top, top)
    options = Conv(stride, widths, dilation, problem.groups, "zeros")
    window = conv_window(options, (rows.width, cols.width), *size)
    conv = problem._replace(has_phase=False, blur=identity_window(*size), conv=window, outer=None)
    return _Stages(before, conv, after)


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
