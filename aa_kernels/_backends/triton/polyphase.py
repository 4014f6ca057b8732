"""The choice of the polyphase component with the largest norm.

The blur and the norms are in float64, so neither cancellation nor range can change the choice.
Every component is summed in the same order, so equal ones tie exactly, and that order does not
depend on the batch.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.geometry import Window
from ..._core.layout import dense_layout
from . import long_windows
from .compat import device_function, loop
from .launch import Launch, ceil_div, plan, real_type
from .maps import (
    BatchSpec,
    TileArgs,
    batch_spec,
    channel_steps,
    channels_of,
    pixels_of,
    planes_of,
    tiling_of,
    zeros,
)
from .windows import AxisArgs, axis_args, blur_grid, largest_area, position_of, unrolls

MAXIMUM = tl.constexpr(0)  # stands for p = inf
PARTS_PER_STEP = tl.constexpr(256)


@device_function
def _rank(value: tl.tensor) -> tl.tensor:
    """The bits of magnitudes order as they do, with NaN on top, and are cheaper to compare."""
    return value.to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF


@device_function
def _combine(total: tl.tensor, value: tl.tensor, p: tl.constexpr) -> tl.tensor:
    if p == MAXIMUM:
        largest = tl.maximum(total.to(tl.int64, bitcast=True), _rank(value))
        return largest.to(tl.float64, bitcast=True)
    elif p == 1:
        return total + tl.abs(value)
    else:
        return tl.fma(value, value, total)


@device_function
def _reduce(totals: tl.tensor, p: tl.constexpr) -> tl.tensor:
    if p == MAXIMUM:
        return tl.max(_rank(totals)).to(tl.float64, bitcast=True)
    else:
        return tl.sum(totals)


@triton.jit
def norms_kernel(
    x: tl.tensor,
    partial: tl.tensor,
    tiling: TileArgs,
    rows: AxisArgs,
    cols: AxisArgs,
    parts: tl.tensor,
    cell: tl.tuple,
    steps: tl.tuple,
    p: tl.constexpr,
) -> None:
    """Fills partial[sample, phase, part]. A program takes a `cell` of phases that share loads."""
    cells_across: tl.constexpr = cols.period // cell[1]
    cells: tl.constexpr = rows.period // cell[0] * cells_across
    which, rest = tl.program_id(0) % cells, tl.program_id(0) // cells
    sample, part = (rest // parts).to(tiling.index), rest % parts
    top, left = which // cells_across * cell[0], which % cells_across * cell[1]
    block, first, last = channel_steps(tiling, part)
    _, row, col, exists = pixels_of(tiling, block, tl.full((), 1, tl.int32), rows.out, cols.out)
    down, across, totals = (), (), ()
    for a in tl.static_range(cell[0]):
        down += (position_of(rows, row, top + a),)
    for b in tl.static_range(cell[1]):
        across += (position_of(cols, col, left + b),)
    for _k in tl.static_range(cell[0] * cell[1]):
        totals += (zeros(tiling),)
    for step in loop(first, last):
        source = planes_of(x, tiling, sample, channels_of(tiling, step), rows.size, cols.size)
        values = blur_grid(tiling, source, rows, cols, down, across, steps[0], steps[1])
        updated = ()
        for k in tl.static_range(len(values)):
            updated += (tl.where(source[1], _combine(totals[k], values[k], p), totals[k]),)
        totals = updated
    for a in tl.static_range(cell[0]):
        for b in tl.static_range(cell[1]):
            phase = (top + a) * cols.period + left + b
            slot = (sample.to(tl.int64) * (rows.period * cols.period) + phase) * parts + part
            tl.store(partial + slot, _reduce(tl.where(exists, totals[a * cell[1] + b], 0.0), p))


@triton.jit
def best_phase_kernel(
    partial: tl.tensor,
    phase: tl.tensor,
    parts: tl.tensor,
    phases: tl.tensor,
    col_period: tl.tensor,
    p: tl.constexpr,
) -> None:
    sample = tl.program_id(0).to(tl.int64)
    best, best_norm = tl.full((), 0, tl.int32), tl.full((), -1, tl.float64)
    for candidate in loop(phases):
        totals = tl.full((PARTS_PER_STEP,), 0, tl.float64)
        for first in loop(0, parts, PARTS_PER_STEP):
            part = first + tl.arange(0, PARTS_PER_STEP)
            values = tl.load(
                partial + (sample * phases + candidate) * parts + part, part < parts, 0.0
            )
            totals = _combine(totals, values, p)
        norm = _reduce(totals, p)
        better = (norm > best_norm) | ((norm != norm) & (best_norm == best_norm))
        best, best_norm = tl.where(better, candidate, best), tl.where(better, norm, best_norm)
    tl.store(phase + 2 * sample, best // col_period)
    tl.store(phase + 2 * sample + 1, best % col_period)


@plan
def _choose_phase(maps: BatchSpec, window: Window, p: float) -> tuple[int, Launch, Launch]:
    axes = (window.rows, window.cols)
    rows, cols = axis_args(window, torch.float64, True)
    cell = [2 if axis.period % 2 == 0 and axis.width <= 4 else 1 for axis in axes]
    steps = [axis.width if rows.folds else 1 for axis in axes]
    loads = math.prod(axis.width + (n - 1) * step for axis, n, step in zip(axes, cell, steps))
    tile = maps.tile("norms" if loads <= 4 else "blurred_norms", loads)
    channel_parts = ceil_div(maps.channels, tile.channels * tile.steps)
    parts = ceil_div(window.rows.out * window.cols.out, tile.pixels) * channel_parts
    phases = window.rows.period * window.cols.period
    tiling = tiling_of(maps, tile, largest_area(window), tile.steps)
    tiling = tiling._replace(real=real_type(torch.float64))
    programs = maps.batch * parts * phases // math.prod(cell)
    constants = (tuple(map(tl.constexpr, pair)) for pair in (cell, steps))
    first, second = (MAXIMUM, MAXIMUM) if p == math.inf else map(tl.constexpr, (int(p), 1))
    return (
        maps.batch * phases * parts,
        Launch(norms_kernel, programs, tile.warps, tiling, rows, cols, parts, *constants, first),
        Launch(best_phase_kernel, maps.batch, 1, parts, phases, window.cols.period, second),
    )


def choose_phase(x: Tensor, phase: Tensor, channels_last: bool, window: Window, p: float) -> None:
    if not unrolls(window):
        x, window = _blur_first(x, channels_last, window)
    count, norms, best = _choose_phase(batch_spec(x, channels_last), window, p)
    partial = x.new_empty(count, dtype=torch.float64)
    norms(x, partial)
    best(partial, phase)


def _blur_first(x: Tensor, channels_last: bool, window: Window) -> tuple[Tensor, Window]:
    """The blur at stride 1, and the window that only subsamples it."""
    axes = (window.rows, window.cols)
    shape = (*x.shape[:2], window.rows.extent, window.cols.extent)
    blurred = dense_layout(shape, channels_last).empty(x.new_empty(0, dtype=torch.float64))
    rows, cols = (axis._replace(out=axis.extent, stride=1, period=1) for axis in axes)
    long_windows.blur(x, None, blurred, channels_last, window._replace(rows=rows, cols=cols))
    rows, cols = (axis._replace(size=axis.extent, width=1, pad=0) for axis in axes)
    return blurred, Window(rows, cols, window.mode, (1.0,), (1.0,))
