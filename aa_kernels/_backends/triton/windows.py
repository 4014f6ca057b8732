"""The rule by which a window reads its input (see `Axis`), and blurring by it.

A negative index stands for zero padding. Loops over taps are unrolled, and tuples of tiles live in
registers.
"""

import functools
import itertools
from typing import NamedTuple

import torch
import triton.language as tl

from ..._core import geometry
from ..._core.geometry import Axis, Window
from .compat import device_function
from .launch import real_argument
from .maps import TileArgs, read_grid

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


@functools.lru_cache(maxsize=256)
def _can_cancel(taps: tuple[float, ...]) -> bool:
    subsets = (c for n in range(len(taps)) for c in itertools.combinations(taps, n + 1))
    return any(abs(sum(subset)) <= 1e-6 * sum(map(abs, subset)) for subset in subsets)


def largest_area(*windows: Window) -> int:
    return max(max(w.rows.size * w.cols.size, w.rows.out * w.cols.out) for w in windows)


def axis_args(
    window: Window, dtype: torch.dtype, has_phase: bool, margins: tuple[int, int] = (0, 0)
) -> tuple[AxisArgs, AxisArgs]:
    """`margins` say how far outside `extent` the kernel takes row and column positions."""
    axes = (window.rows, window.cols)
    folds = has_phase and any(_overshoot(axis) > 0 for axis in axes)
    # One flag for both axes, and none where it changes nothing, keeps compilations few.
    far = window.mode in (geometry.REFLECT, geometry.CIRCULAR) and any(
        _overhang(axis) + margin >= axis.size or (folds and _overshoot(axis) >= axis.extent)
        for axis, margin in zip(axes, margins)
    )

    def along(axis: Axis, taps: tuple[float, ...]) -> AxisArgs:
        fixed = (axis.width, axis.stride, axis.dilation, axis.pad, axis.period, window.mode)
        values = tuple(real_argument(tap, dtype) for tap in taps or (1.0,))
        constants = map(tl.constexpr, (*fixed, folds, far))
        return AxisArgs(axis.size, axis.out, axis.extent, values, *constants)

    return along(window.rows, window.row_taps), along(window.cols, window.col_taps)


def _overshoot(axis: Axis) -> int:
    return (axis.out - 1) * axis.stride + axis.period - axis.extent


def _overhang(axis: Axis) -> int:
    return max(axis.pad, axis.extent + (axis.width - 1) * axis.dilation - axis.pad - axis.size)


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
def sources_of(along: AxisArgs, positions: tl.tuple, step: tl.constexpr) -> tl.tuple:
    """The samples that windows at `positions` read: window `k` starts at item `k * step`.

    A `step` below the width says that the positions are that far apart, and so share samples.
    """
    sources = ()
    for k in tl.static_range(len(positions)):
        for tap in tl.static_range(along.width):
            if k == 0 or tap >= along.width - step:
                sources += (source_of(along, positions[k], tap),)
    return sources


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
def blur_grid(
    tiling: TileArgs,
    planes: tl.tuple,
    rows: AxisArgs,
    cols: AxisArgs,
    row_positions: tl.tuple,
    col_positions: tl.tuple,
    row_step: tl.constexpr,
    col_step: tl.constexpr,
) -> tl.tuple:
    """The blur at each pair of positions, in row-major order. Steps are as in `sources_of`."""
    row_taps, col_taps = taps_of(rows, tiling), taps_of(cols, tiling)
    row_sources = sources_of(rows, row_positions, row_step)
    col_sources = sources_of(cols, col_positions, col_step)
    samples = read_grid(tiling, planes, row_sources, col_sources, rows.mode == ZEROS)
    lines = ()
    for r in tl.static_range(len(samples)):
        line = ()
        for b in tl.static_range(len(col_positions)):
            line += (correlate(samples[r], b * col_step, col_taps),)
        lines += (line,)
    grid = ()
    for a in tl.static_range(len(row_positions)):
        for b in tl.static_range(len(col_positions)):
            grid += (correlate([each[b] for each in lines], a * row_step, row_taps),)
    return grid


@device_function
def blur_at(
    tiling: TileArgs,
    planes: tl.tuple,
    rows: AxisArgs,
    cols: AxisArgs,
    row: tl.tensor,
    col: tl.tensor,
) -> tl.tensor:
    return blur_grid(tiling, planes, rows, cols, (row,), (col,), rows.width, cols.width)[0]
