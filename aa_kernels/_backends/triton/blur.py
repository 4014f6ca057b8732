"""The strided separable filter and its transpose."""

import triton
import triton.language as tl

from ..._core.geometry import Window
from ..._core.problems import PoolProblem
from .. import registry
from . import long_windows
from .compat import loop
from .launch import Launch
from .maps import (
    TileArgs,
    batch_spec,
    cell_of,
    cells_of,
    place_of,
    planes_of,
    read_row,
    row_vector,
    step_of,
    tiling_of,
    write_row,
)
from .tiles import Tile
from .weights import Transpose, gather, gather_of, readers_per_sample, transpose_of
from .windows import AxisArgs, axis_args, blur_samples, columns, patch_of, phases_of, unrolls


@triton.jit
def blur_kernel(
    x: tl.tensor,
    phase: tl.tensor,
    out: tl.tensor,
    tiling: TileArgs,
    rows: AxisArgs,
    cols: AxisArgs,
    vector: tl.constexpr,
) -> None:
    place = place_of(tiling, tl.program_id(0))
    row_phase, col_phase = phases_of(phase, place.group, rows, cols)
    down = patch_of(rows, place.top, row_phase, tiling.rows.length)
    across = patch_of(cols, place.left, col_phase, tiling.cols.length)
    own_cols = cell_of(place.left, tiling.cols, cols.out)
    for step in loop(tiling.steps):
        sample, channel, _ = step_of(tiling, place, step)
        source = planes_of(x, tiling, sample, channel, rows.size, cols.size)
        samples = [read_row(tiling, source, row, across) for row in down]
        values = blur_samples(tiling, samples, rows, cols)
        target = planes_of(out, tiling, sample, channel, rows.out, cols.out // vector * vector)
        for k in tl.static_range(tiling.rows.length):
            write_row(tiling, target, (place.top, k, True), own_cols, values[k], vector)


def blur(problem: PoolProblem) -> registry.Launch:
    maps, window = batch_spec(problem), problem.window
    if not unrolls(window):
        return long_windows.blur(maps, window, problem.has_phase)
    tile = _along_signals(maps.tile("blur", window.rows.width * window.cols.width / 9), window)
    rows, cols = cells_of(window.rows.out, tile.rows), cells_of(window.cols.out, tile.cols)
    tiling = tiling_of(maps, tile, rows, cols, maps.channels_last and not problem.has_phase)
    axes = axis_args(window, maps.dtype, problem.has_phase)
    vector = row_vector(maps, cols, window.cols.out)
    return Launch(blur_kernel, tiling.programs(), tile.warps, tiling, *axes, vector)


def _along_signals(tile: Tile, window: Window) -> Tile:
    """On a map of one row, a cell lies along it."""
    cols = min(tile.rows * tile.cols, 8)
    return tile._replace(rows=1, cols=cols) if window.rows.size == window.rows.out == 1 else tile


@triton.jit
def blur_transpose_kernel(
    grad: tl.tensor,
    phase: tl.tensor,
    out: tl.tensor,
    tiling: TileArgs,
    rows: Transpose,
    cols: Transpose,
    vector: tl.constexpr,
) -> None:
    place = place_of(tiling, tl.program_id(0))
    height, width = rows.along.size, cols.along.size // vector * vector
    row_phase, col_phase = phases_of(phase, place.group, rows.along, cols.along)
    down = gather_of(tiling, rows, place.top, row_phase)
    across = gather_of(tiling, cols, place.left, col_phase)
    own_rows, own_cols = (
        cell_of(place.top, tiling.rows, height),
        cell_of(place.left, tiling.cols, width),
    )
    for step in loop(tiling.steps):
        sample, channel, _ = step_of(tiling, place, step)
        source = planes_of(grad, tiling, sample, channel, rows.along.out, cols.along.out)
        values = columns(gather(tiling, source, rows, cols, down, across), tiling.cols.length)
        target = planes_of(out, tiling, sample, channel, height, width)
        for k in tl.static_range(tiling.rows.length):
            write_row(tiling, target, own_rows[k], own_cols, values[k], vector)


def blur_transpose(problem: PoolProblem) -> registry.Launch:
    maps, window, has_phase = batch_spec(problem), problem.window, problem.has_phase
    if (readers := readers_per_sample(window, has_phase)) is None:
        return long_windows.blur_transpose(maps, window, has_phase)
    tile = _along_signals(maps.tile("blur_transpose", readers / 9), window)
    rows = cells_of(window.rows.size, tile.rows, window.rows.stride)
    cols = cells_of(window.cols.size, tile.cols, window.cols.stride)
    tiling = tiling_of(maps, tile, rows, cols, maps.channels_last and not has_phase)
    axes = (
        transpose_of(along, axis, has_phase, cells, range(cells.length.value))
        for along, axis, cells in zip(
            axis_args(window, maps.dtype, has_phase), window[:2], (rows, cols)
        )
    )
    vector = row_vector(maps, cols, window.cols.size)
    arguments = tiling, *axes, vector
    return Launch(blur_transpose_kernel, tiling.programs(), tile.warps, *arguments, registers=255)
