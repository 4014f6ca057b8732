"""The strided separable filter and its transpose."""

import triton
import triton.language as tl
from torch import Tensor

from ..._core.geometry import Window
from . import long_windows
from .adjoint import (
    Readers,
    can_unroll,
    gather_lines,
    reader_ranges,
    readers_of,
    readers_per_pixel,
    weight_in,
    weighted_sum,
)
from .compat import loop
from .launch import Launch, ceil_div, plan
from .maps import (
    BatchSpec,
    TileArgs,
    batch_spec,
    channel_steps,
    channels_of,
    pixels_of,
    planes_of,
    split_channels,
    write,
)
from .windows import (
    AxisArgs,
    axis_args,
    blur_grid,
    largest_area,
    phases_of,
    position_of,
    taps_of,
    unrolls,
)

MAX_LOADS_IN_RUNS = 16  # for each pixel; runs of longer filters would not fit in registers


@triton.jit
def blur_kernel(
    x: tl.tensor,
    phase: tl.tensor,
    out: tl.tensor,
    tiling: TileArgs,
    rows: AxisArgs,
    cols: AxisArgs,
    run: tl.constexpr,
    row_step: tl.constexpr,
) -> None:
    """Each pixel of a tile stands for `run` outputs, one below the other."""
    block, first, last = channel_steps(tiling, tl.program_id(0))
    runs = (rows.out + (run - 1)) // run
    sample, row, col, exists = pixels_of(tiling, block, tiling.batch, runs, cols.out)
    row_phase, col_phase = phases_of(phase, sample, rows, cols)
    down = ()
    for k in tl.static_range(run):
        down += (position_of(rows, row * run + k, row_phase),)
    across = (position_of(cols, col, col_phase),)
    for step in loop(first, last):
        channel = channels_of(tiling, step)
        source = planes_of(x, tiling, sample, channel, rows.size, cols.size)
        values = blur_grid(tiling, source, rows, cols, down, across, row_step, cols.width)
        target = planes_of(out, tiling, sample, channel, rows.out, cols.out)
        for k in tl.static_range(run):
            write(target, row * run + k, col, exists & (row * run + k < rows.out), values[k])


@plan
def _blur(maps: BatchSpec, window: Window, has_phase: bool) -> Launch:
    axis = window.rows
    loads = axis.width * window.cols.width
    tile = maps.tile("blur_stride_1" if axis.stride == 1 else "blur", loads)
    run = tile.run if loads <= MAX_LOADS_IN_RUNS else 1
    rows, cols = axis_args(window, maps.dtype, has_phase, ((run - 1) * axis.stride, 0))
    row_step = axis.width if rows.folds else min(axis.stride, axis.width)
    pixels = ceil_div(axis.out, run) * window.cols.out
    programs, tiling = split_channels(maps, tile, pixels, largest_area(window))
    constants = map(tl.constexpr, (run, row_step))
    return Launch(blur_kernel, programs, tile.warps, tiling, rows, cols, *constants)


def blur(x: Tensor, phase: Tensor | None, out: Tensor, channels_last: bool, window: Window) -> None:
    if unrolls(window):
        _blur(batch_spec(x, channels_last), window, phase is not None)(x, phase, out)
    else:
        long_windows.blur(x, phase, out, channels_last, window)


@triton.jit
def blur_transpose_kernel(
    grad: tl.tensor,
    phase: tl.tensor,
    out: tl.tensor,
    tiling: TileArgs,
    rows: AxisArgs,
    cols: AxisArgs,
    row_reach: Readers,
    col_reach: Readers,
    starts: tl.tuple,
) -> None:
    """Each pixel of a tile stands for a run of samples, one below the other.

    The outputs that read sample `k` begin `starts[k]` rows after those that read the first.
    """
    run: tl.constexpr = len(starts)
    block, first, last = channel_steps(tiling, tl.program_id(0))
    runs = (rows.size + (run - 1)) // run
    sample, row, col, exists = pixels_of(tiling, block, tiling.batch, runs, cols.size)
    top = row * run
    row_phase, col_phase = phases_of(phase, sample, rows, cols)
    down = readers_of(row_reach, top, row_phase, starts[run - 1])
    across = readers_of(col_reach, col, col_phase)
    row_taps, col_taps = taps_of(rows, tiling), taps_of(cols, tiling)
    col_weights = [weight_in(cols, output, col_phase, col, col_taps) for output in across]
    row_weights = ()
    for k in tl.static_range(run):
        weights = ()
        for m in tl.static_range(starts[k], starts[k] + row_reach.length):
            weights += (weight_in(rows, down[m], row_phase, top + k, row_taps),)
        row_weights += (weights,)
    for step in loop(first, last):
        channel = channels_of(tiling, step)
        source = planes_of(grad, tiling, sample, channel, rows.out, cols.out)
        lines = gather_lines(tiling, source, down, across, col_weights)
        target = planes_of(out, tiling, sample, channel, rows.size, cols.size)
        for k in tl.static_range(run):
            total = weighted_sum(lines, starts[k], row_weights[k])
            write(target, top + k, col, exists & (top + k < rows.size), total)


def _starts(reach: Readers, run: int, has_phase: bool) -> list[int]:
    """Those of a run of `run` samples if they are the same for all runs, else of a run of one."""
    stride, lead = reach.stride.value, reach.low_lead
    starts = [(lead % stride + k) // stride for k in range(run)]
    aligned = stride == 1 or (run % stride == 0 and not has_phase)
    repeats = reach.wraps.value and starts[-1] + reach.length.value > reach.out
    return starts if aligned and lead == reach.high_lead and not repeats else [0]


@plan
def _blur_transpose(maps: BatchSpec, window: Window, has_phase: bool) -> Launch | None:
    if not can_unroll(has_phase, window):
        return None
    reaches = reader_ranges(has_phase, window)
    loads = readers_per_pixel(reaches)
    tile = maps.tile("blur_transpose", loads)
    starts = _starts(reaches[0], tile.run if loads <= MAX_LOADS_IN_RUNS else 1, has_phase)
    pixels = ceil_div(window.rows.size, len(starts)) * window.cols.size
    programs, tiling = split_channels(maps, tile, pixels, largest_area(window))
    geometry = (
        *axis_args(window, maps.dtype, has_phase),
        *reaches,
        tuple(map(tl.constexpr, starts)),
    )
    return Launch(blur_transpose_kernel, programs, tile.warps, tiling, *geometry)


def blur_transpose(
    grad: Tensor, phase: Tensor | None, out: Tensor, channels_last: bool, window: Window
) -> None:
    launch = _blur_transpose(batch_spec(grad, channels_last), window, phase is not None)
    if launch:
        launch(grad, phase, out)
    else:
        long_windows.blur_transpose(grad, phase, out, channels_last, window)
