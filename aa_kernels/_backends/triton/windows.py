"""The rule by which a window reads its input (see `Axis`), and blurring by it.

A negative source stands for zero padding. Loops over taps are unrolled, and tuples of tiles live in
registers.
"""

import itertools
from typing import NamedTuple

import torch
import triton.language as tl

from ..._core import geometry
from ..._core.geometry import Axis, Window
from .compat import device_function
from .launch import real_argument
from .maps import TileArgs, unfolded

ZEROS = tl.constexpr(geometry.ZEROS)
REPLICATE = tl.constexpr(geometry.REPLICATE)
CIRCULAR = tl.constexpr(geometry.CIRCULAR)

MAX_UNROLLED = 8  # samples along an axis; longer windows go to long_windows.py


class AxisArgs(NamedTuple):
    """An `Axis` as a kernel argument."""

    size: int
    out: int
    extent: int
    taps: tuple[float, ...]
    width: tl.constexpr
    stride: tl.constexpr
    dilation: tl.constexpr
    pad: tl.constexpr
    pad_after: tl.constexpr
    step: tl.constexpr  # samples of a patch from one output's first to the next's
    period: tl.constexpr
    mode: tl.constexpr
    folds: tl.constexpr  # whether a phase can take a position past `extent`
    far: tl.constexpr  # whether an index can lie a whole map or more out of range


def unrolls(window: Window) -> bool:
    """Unrolled kernels skip a sample of weight 0 as unread, yet inf times a zero tap is NaN, as is
    its sum over taps that a border folds together and that cancel."""
    if max(window.rows.width, window.cols.width) > MAX_UNROLLED:
        return False
    if window.mode == geometry.ZEROS:
        return 0 not in window.row_taps + window.col_taps
    return not (_can_cancel(window.row_taps) or _can_cancel(window.col_taps))


def _can_cancel(taps: tuple[float, ...]) -> bool:
    subsets = (c for n in range(len(taps)) for c in itertools.combinations(taps, n + 1))
    return any(abs(sum(subset)) <= 1e-6 * sum(map(abs, subset)) for subset in subsets)


def axis_args(
    window: Window, dtype: torch.dtype, has_phase: bool = False
) -> tuple[AxisArgs, AxisArgs]:
    axes = (window.rows, window.cols)
    folds = has_phase and any(_overshoot(axis) > 0 for axis in axes)
    # One flag for both axes, and none where it changes nothing, keeps compilations few.
    far = window.mode in (geometry.REFLECT, geometry.CIRCULAR) and any(
        max(axis.pad, _pad_after(axis)) >= axis.size or (folds and _overshoot(axis) >= axis.extent)
        for axis in axes
    )

    def along(axis: Axis, taps: tuple[float, ...]) -> AxisArgs:
        step = axis.width if folds or axis.dilation > 1 else min(axis.stride, axis.width)
        fixed = axis.width, axis.stride, axis.dilation, axis.pad, max(_pad_after(axis), 0), step
        values = tuple(real_argument(tap, dtype) for tap in taps or (1.0,))
        constants = map(tl.constexpr, (*fixed, axis.period, window.mode, folds, far))
        return AxisArgs(axis.size, axis.out, axis.extent, values, *constants)

    return along(window.rows, window.row_taps), along(window.cols, window.col_taps)


def stacked(outer: Window, inner: Window) -> Window:
    """The samples under `outer`, which slides over `inner` at stride 1, and does not fold."""
    rows, cols = (
        a._replace(size=b.size, width=a.width + b.width - 1, pad=a.pad + b.pad)
        for a, b in zip(outer[:2], inner[:2])
    )
    return inner._replace(rows=rows, cols=cols)


def without_folds(window: Window) -> Window:
    """`window`, going on past its extent as far as any phase can take it."""
    rows, cols = (axis._replace(extent=axis.extent + axis.period - 1) for axis in window[:2])
    return window._replace(rows=rows, cols=cols)


def _overshoot(axis: Axis) -> int:
    return (axis.out - 1) * axis.stride + axis.period - axis.extent


def _pad_after(axis: Axis) -> int:
    return axis.extent + (axis.width - 1) * axis.dilation - axis.pad - axis.size


@device_function
def modulo(value: tl.tensor, period: tl.tensor) -> tl.tensor:
    rest = value % period
    return tl.where(rest < 0, rest + period, rest)


@device_function
def border(index: tl.tensor, size: tl.tensor, along: AxisArgs) -> tl.tensor:
    """Folds `index` into [0, size). Only tiny maps pay for a division."""
    if along.mode == ZEROS:
        return tl.where(index < size, index, -1)
    elif along.mode == REPLICATE:
        return tl.minimum(tl.maximum(index, 0), size - 1)
    elif along.mode == CIRCULAR and along.far:
        return modulo(index, size)
    elif along.mode == CIRCULAR:
        return tl.where(index < 0, index + size, tl.where(index < size, index, index - size))
    else:
        period = 2 * (size - 1)
        distance = tl.abs(index)
        if along.far:
            distance %= tl.maximum(period, 1)
        return tl.minimum(distance, period - distance)


@device_function
def phases_of(phase: tl.tensor, sample: tl.tensor, rows: AxisArgs, cols: AxisArgs) -> tl.tuple:
    if phase is None:
        return 0, 0
    else:
        row, col = tl.load(phase + 2 * sample), tl.load(phase + 2 * sample + 1)
        return modulo(row, rows.period).to(tl.int32), modulo(col, cols.period).to(tl.int32)


@device_function
def position_of(along: AxisArgs, output: tl.tensor, phase: tl.tensor) -> tl.tensor:
    position = output * along.stride + phase
    if along.folds:
        position = border(position, along.extent, along)
    return position


@device_function
def source_of(along: AxisArgs, position: tl.tensor, tap: tl.tensor) -> tl.tensor:
    source = border(position + (tap * along.dilation - along.pad), along.size, along)
    if along.folds and along.mode == ZEROS:
        source = tl.where(position < 0, -1, source)
    return source


@device_function
def index_of(
    along: AxisArgs, start: tl.tensor, shift: tl.constexpr, size: tl.tensor, is_inside: tl.constexpr
) -> tl.tuple:
    if is_inside or along.mode == ZEROS:
        return unfolded(start, shift, size, is_inside)
    else:
        return border(start + shift, size, along), 0, True


@device_function
def patch_of(along: AxisArgs, output: tl.tensor, phase: tl.tensor, count: tl.constexpr) -> tl.tuple:
    """The indices that `count` outputs from `output` on read. Each starts `step` after the last."""
    end: tl.constexpr = (count - 1) * along.stride + (along.width - 1) * along.dilation
    start, indices = output * along.stride + phase - along.pad, ()
    for k in tl.static_range(count):
        for tap in tl.static_range(0 if k == 0 else along.width - along.step, along.width):
            if along.folds:
                source = source_of(along, position_of(along, output + k, phase), tap)
                indices += ((source, 0, (source >= 0) | (along.mode != ZEROS)),)
            else:
                indices += (
                    _patch_index(along, start, k * along.stride + tap * along.dilation, end),
                )
    return indices


@device_function
def _patch_index(
    along: AxisArgs, start: tl.tensor, shift: tl.constexpr, end: tl.constexpr
) -> tl.tuple:
    return index_of(
        along, start, shift, along.size, along.pad <= shift and shift <= end - along.pad_after
    )


@device_function
def real_of(argument: tl.tensor, real: tl.constexpr) -> tl.tensor:
    """Undoes `real_argument`."""
    if real == tl.float64:
        return argument.to(tl.int64).to(tl.float64, bitcast=True)
    else:
        return argument


@device_function
def taps_of(along: AxisArgs, tiling: TileArgs) -> tl.tuple:
    return [real_of(tap, tiling.real) for tap in along.taps]


@device_function
def correlate(values: tl.tuple, first: tl.constexpr, taps: tl.tuple) -> tl.tensor:
    # Explicit fused multiply-adds round alike at every position, which ties between phases need.
    total = values[first] * taps[0]
    for tap in tl.static_range(1, len(taps)):
        total = tl.fma(values[first + tap], taps[tap], total)
    return total


@device_function
def slide(values: tl.tuple, taps: tl.tuple, step: tl.constexpr) -> tl.tuple:
    results = ()
    for first in tl.static_range(0, len(values) - len(taps) + 1, step):
        results += (correlate(values, first, taps),)
    return results


@device_function
def columns(grid: tl.tuple, height: tl.constexpr) -> tl.tuple:
    """Without `height`, Triton 3.6 would take a 2x3 grid for a 3x2 one that it has seen."""
    result = ()
    for col in tl.static_range(len(grid[0])):
        result += ([line[col] for line in grid],)
    return result


@device_function
def blur_samples(tiling: TileArgs, samples: tl.tuple, rows: AxisArgs, cols: AxisArgs) -> tl.tuple:
    """The blurs of a patch, by row and column."""
    row_taps, col_taps = taps_of(rows, tiling), taps_of(cols, tiling)
    lines = [slide(line, col_taps, cols.step) for line in samples]
    blurs = [slide(column, row_taps, rows.step) for column in columns(lines, len(lines))]
    return columns(blurs, len(blurs))
