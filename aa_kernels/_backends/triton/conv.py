"""What the fused convolutions share."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..._core import geometry
from ..._core.layout import accumulation_dtype
from ..._core.problems import ConvProblem
from .compat import convert, device_function
from .launch import Launch
from .maps import BatchSpec, TileArgs, channel_count
from .power import log_magnitude, signed_power
from .sums import sum_parts
from .windows import ZEROS, AxisArgs, axis_args, phases_of, position_of

Strides = tuple[int, ...]


class Stack(NamedTuple):
    """Along one axis, a convolution that slides over a blur."""

    conv: AxisArgs
    blur: AxisArgs
    step: tl.constexpr  # as in `sources_of`, between the blurs under one output


def patch_steps(problem: ConvProblem) -> list[int]:
    """Blurs under an output share samples unless the convolution's padding reorders them."""
    steps = []
    for conv, blur in zip(problem.conv[:2], problem.blur[:2]):
        periodic = problem.conv.mode == problem.blur.mode == geometry.CIRCULAR
        periodic &= blur.out * blur.stride == blur.extent == blur.size
        in_order = problem.conv.mode == geometry.ZEROS or periodic
        steps.append(min(blur.stride * conv.dilation, blur.width) if in_order else blur.width)
    return steps


def stacks_of(problem: ConvProblem, dtype: torch.dtype) -> list[Stack]:
    rows, cols = (
        (c.pad + c.width * c.dilation + c.stride + max(0, c.extent - c.size)) * b.stride
        for c, b in zip(problem.conv[:2], problem.blur[:2])
    )
    convs = axis_args(problem.conv, dtype, problem.has_phase)
    blurs = axis_args(problem.blur, dtype, False, (rows, cols))
    return [Stack(*each) for each in zip(convs, blurs, map(tl.constexpr, patch_steps(problem)))]


def input_maps(problem: ConvProblem, dtype: torch.dtype) -> BatchSpec:
    return BatchSpec(problem.batch, problem.in_channels, dtype, problem.channels_last)


def exponent_strides(exponent: Tensor | None) -> Strides:
    return (0, 0, 0, 0) if exponent is None else exponent.stride()


def sum_weight_grad(
    parts: int, launch: Launch, grad: Tensor, x: Tensor, phase: Tensor | None, out: Tensor
) -> None:
    """Runs a kernel that writes `parts` partial gradients, and adds them up."""
    partial = out.new_empty((parts, out.numel()), dtype=accumulation_dtype(out.dtype))
    launch(grad, x, phase, partial)
    sum_parts(partial, out)


@device_function
def positions_of(
    phase: tl.tensor, sample: tl.tensor, row: tl.tensor, col: tl.tensor, rows: Stack, cols: Stack
) -> tl.tuple:
    row_phase, col_phase = phases_of(phase, sample, rows.conv, cols.conv)
    return position_of(rows.conv, row, row_phase), position_of(cols.conv, col, col_phase)


@device_function
def zero_outside(value: tl.tensor, along: AxisArgs, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    """`value`, or 0 where either index fell in the zero padding of `along`."""
    if along.mode == ZEROS:
        value = tl.where((row | col) >= 0, value, 0.0)
    return value


@device_function
def finish(
    total: tl.tensor,
    tiling: TileArgs,
    bias: tl.tensor,
    exponent: tl.tensor,
    strides: tl.tuple,
    index: tl.tuple,
    along: AxisArgs,
    position: tl.tuple,
    stored: tl.constexpr,
) -> tl.tensor:
    """Adds the bias and raises to the exponent. `index` is sample, channel, row and column."""
    exists = index[1] < channel_count(tiling)
    if bias is not None:
        total += convert(tl.load(bias + index[1], exists), tiling.real)
    if along.folds:
        total = zero_outside(total, along, position[0], position[1])
    if exponent is not None:
        for dim in tl.static_range(4):
            exponent += index[dim].to(tl.int64) * strides[dim]
        total = signed_power(total, tl.load(exponent, exists), log_magnitude(total, stored))
    return total
