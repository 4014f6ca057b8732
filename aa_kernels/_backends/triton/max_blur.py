"""A max filter followed by a blur, and its gradient."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..._core import geometry
from ..._core.geometry import Window
from ..._core.layout import accumulation_dtype
from ..._core.problems import PoolProblem
from .. import registry
from . import long_windows
from .compat import capability, device_function, loop
from .launch import Launch
from .long_windows import scratch_maps
from .maps import (
    BatchSpec,
    Cells,
    TileArgs,
    batch_spec,
    cell_of,
    cells_of,
    place_of,
    planes_of,
    read_row,
    row_vector,
    run_of,
    step_of,
    tiling_of,
    write,
    write_row,
)
from .weights import (
    Pattern,
    Transpose,
    apply,
    folded_pattern,
    gather,
    gather_of,
    readers_per_sample,
    transpose_of,
    weight_of,
)
from .windows import (
    CIRCULAR,
    MAX_UNROLLED,
    AxisArgs,
    axis_args,
    columns,
    patch_of,
    source_of,
    unrolls,
)

MAX_FUSED_POOL = 4  # The backward pass holds a patch of twice this side in registers.


class Folded(NamedTuple):
    """An axis of the blur, over consecutive maxima, so that their pools share samples."""

    along: AxisArgs
    patch: AxisArgs
    pattern: Pattern  # by output and maximum
    before: tl.constexpr  # maxima ahead of the first window
    pool: tl.constexpr  # its width


@device_function
def _weights(tiling: TileArgs, axis: Folded, output: tl.tensor) -> tl.tuple:
    first, weights = output * axis.along.stride - (axis.along.pad + axis.before), ()
    for k in tl.static_range(len(axis.pattern)):
        line = ()
        for m in tl.static_range(len(axis.pattern[0])):
            line += (weight_of(tiling, axis.along, axis.pattern[k][m], output + k, 0, first + m),)
        weights += (line,)
    return weights


@device_function
def _samples(axis: Folded, output: tl.tensor) -> tl.tuple:
    if axis.along.mode == CIRCULAR:  # Each maximum has its own samples, and `patch` is the pool.
        indices = ()
        for tap in tl.static_range(axis.along.width):
            position = source_of(axis.along, output * axis.along.stride, tap)
            indices += patch_of(axis.patch, position, 0, 1)
        return indices
    else:
        return patch_of(axis.patch, output * axis.along.stride, 0, 1)


@device_function
def _maxima(values: tl.tuple, width: tl.constexpr, step: tl.constexpr = 1) -> tl.tuple:
    maxima = ()
    for first in tl.static_range(0, len(values) - width + 1, step):
        largest = values[first]
        for k in tl.static_range(1, width):
            largest = tl.maximum(largest, values[first + k], propagate_nan=tl.PropagateNan.ALL)
        maxima += (largest,)
    return maxima


@device_function
def _pooled(values: tl.tuple, axis: Folded) -> tl.tuple:
    return _maxima(values, axis.pool, axis.pool if axis.along.mode == CIRCULAR else 1)


@triton.jit
def max_blur_kernel(
    x: tl.tensor, out: tl.tensor, tiling: TileArgs, rows: Folded, cols: Folded
) -> None:
    place = place_of(tiling, tl.program_id(0))
    down, row_weights = _samples(rows, place.top), _weights(tiling, rows, place.top)
    across, col_weights = _samples(cols, place.left), _weights(tiling, cols, place.left)
    for step in loop(tiling.steps):
        sample, channel, _ = step_of(tiling, place, step)
        source = planes_of(x, tiling, sample, channel, rows.patch.size, cols.patch.size)
        lines = [_pooled(read_row(tiling, source, row, across), cols) for row in down]
        maxima = [_pooled(column, rows) for column in columns(lines, len(lines))]
        sums = [apply(line, cols.pattern, col_weights)[0] for line in columns(maxima, len(maxima))]
        values = apply(sums, rows.pattern, row_weights)
        target = planes_of(out, tiling, sample, channel, rows.along.out, cols.along.out)
        for k in tl.static_range(tiling.rows.length):
            write(tiling, target, (place.top, k, True), (place.left, 0, True), values[k])


def max_blur(problem: PoolProblem) -> registry.Launch:
    maps, window, pool = batch_spec(problem), problem.window, problem.pool
    assert pool
    if launch := _one_pass(maps, pool, window):
        return launch
    wide = maps._replace(dtype=accumulation_dtype(maps.dtype))
    take_maxima, blur = long_windows.blur(wide, pool, False), long_windows.blur(maps, window, False)

    def in_turn(x: Tensor, out: Tensor) -> None:
        maxima = scratch_maps(maps, pool.output_size, x)
        take_maxima(x, None, maxima)
        blur(maxima, None, out)

    return in_turn


def _one_pass(maps: BatchSpec, pool: Window, window: Window) -> Launch | None:
    wraps = window.mode == geometry.CIRCULAR
    sides = [
        a.width * b.width if wraps else a.width + b.width - 1 + max(0, a.pad - a.width // 2)
        for a, b in zip(window[:2], pool[:2])
    ]
    if max(*sides, window.rows.stride, window.cols.stride) > MAX_UNROLLED or not unrolls(window):
        return None
    tile = maps.tile("max_blur", sides[0] * sides[1] / 25)
    run = 1 if wraps or window.rows.stride > 2 else tile.rows
    cells, axes = (cells_of(window.rows.out, run), cells_of(window.cols.out)), []
    for along, patch, axis, inner, cell in zip(
        *(axis_args(w, maps.dtype) for w in (window, pool)), window[:2], pool[:2], cells
    ):
        pattern, before = (tuple(map(tl.constexpr, range(axis.width))),), 0
        if not wraps:
            pattern, before, after = folded_pattern(axis, window.mode, cell)
            if before + after > MAX_UNROLLED:
                return None
            pads = along.pad + before + inner.pad, along.pad_after + after + patch.pad_after
            width, (pad, pad_after) = tl.constexpr(len(pattern[0]) + inner.width - 1), pads
            patch = patch._replace(width=width, pad=pad, pad_after=pad_after)
        axes.append(Folded(along, patch, pattern, tl.constexpr(before), tl.constexpr(inner.width)))
    tiling = tiling_of(maps, tile, *cells, maps.channels_last)
    return Launch(max_blur_kernel, tiling.programs(), tile.warps, tiling, *axes, registers=255)


@device_function
def _beats(
    values: tl.tuple, indices: tl.tuple, later: tl.constexpr, earlier: tl.constexpr
) -> tl.tensor:
    """Padding reads as -inf, which a sample of -inf must beat too."""
    beats = long_windows.beats(values[later], values[earlier])
    return tl.where(indices[earlier][2], beats, True)


@device_function
def _unpool(values: tl.tuple, indices: tl.tuple, grads: tl.tuple, width: tl.constexpr) -> tl.tuple:
    """Along one axis, each value that all its pools are given for gets the gradients of those in
    which it beats the others. Pool `k` starts at value `k`."""
    results = ()
    for own in tl.static_range(width - 1, len(grads)):
        total = tl.full(grads[0].shape, 0, grads[0].dtype)
        for first in tl.static_range(own - width + 1, own + 1):
            wins = tl.full(total.shape, True, tl.int1)
            for other in tl.static_range(first, first + width):
                if other < own:
                    wins &= _beats(values, indices, own, other)
                elif other > own:
                    wins &= ~_beats(values, indices, other, own)
            total = tl.where(
                wins, grads[first] if first == own - width + 1 else total + grads[first], total
            )
        results += (total,)
    return results


@device_function
def _with_halo(start: tl.tensor, cells: Cells, pool: AxisArgs) -> tl.tuple:
    halo: tl.constexpr = pool.width - 1
    return run_of(start - halo, cells.length + 2 * halo, pool.size, halo, halo + cells.overhang)


@triton.jit
def max_blur_backward_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    tiling: TileArgs,
    pool_rows: AxisArgs,
    pool_cols: AxisArgs,
    rows: Transpose,
    cols: Transpose,
    vector: tl.constexpr,
) -> None:
    """A pool's gradient goes to the row that holds its maximum, and then to the column."""
    place = place_of(tiling, tl.program_id(0))
    height, width = pool_rows.size, pool_cols.size // vector * vector
    near_rows = _with_halo(place.top, tiling.rows, pool_rows)
    near_cols = _with_halo(place.left, tiling.cols, pool_cols)
    down = gather_of(tiling, rows, place.top + (pool_rows.pad + 1 - pool_rows.width), 0)
    across = gather_of(tiling, cols, place.left + (pool_cols.pad + 1 - pool_cols.width), 0)
    own_cols = cell_of(place.left, tiling.cols, width)
    for step in loop(tiling.steps):
        sample, channel, _ = step_of(tiling, place, step)
        source = planes_of(x, tiling, sample, channel, height, width)
        patch = [read_row(tiling, source, row, near_cols, float("-inf")) for row in near_rows]
        maxima = columns([_maxima(line, pool_cols.width) for line in patch], len(patch))
        grads = planes_of(grad, tiling, sample, channel, rows.along.out, cols.along.out)
        of_pools, of_maxima = gather(tiling, grads, rows, cols, down, across), ()
        for b in tl.static_range(len(maxima)):
            of_maxima += (_unpool(maxima[b], near_rows, of_pools[b], pool_rows.width),)
        of_maxima = columns(of_maxima, len(of_maxima))
        target = planes_of(out, tiling, sample, channel, height, width)
        for k in tl.static_range(tiling.rows.length):
            line = _unpool(patch[k + pool_rows.width - 1], near_cols, of_maxima[k], pool_cols.width)
            write_row(tiling, target, near_rows[k + pool_rows.width - 1], own_cols, line, vector)


def max_blur_backward(problem: PoolProblem) -> registry.Launch:
    maps, window, pool = batch_spec(problem), problem.window, problem.pool
    assert pool
    readers = readers_per_sample(window, False)
    if readers is None or max(pool.rows.width, pool.cols.width) > MAX_FUSED_POOL:
        return _backward_in_turn(maps, pool, window)
    tile = maps.tile("max_blur_backward", max(readers / 4, pool.rows.width * pool.cols.width / 9))
    if maps.dtype.itemsize > 2 or capability() != 90:  # Only there do larger cells not spill.
        tile = tile._replace(
            rows=min(tile.rows, 4 if maps.channels_last else 8), cols=min(tile.cols, 4)
        )
    if pool.rows.width > 2:  # Its halo needs the registers.
        tile = tile._replace(rows=min(tile.rows, 6))
    rows = cells_of(pool.rows.size, tile.rows, window.rows.stride)
    cols = cells_of(pool.cols.size, tile.cols, window.cols.stride)
    tiling, axes = tiling_of(maps, tile, rows, cols, maps.channels_last), []
    for along, axis, inner, cells in zip(
        axis_args(window, maps.dtype), window[:2], pool[:2], (rows, cols)
    ):
        pools = range(inner.pad + 1 - inner.width, inner.pad + cells.length.value)
        axes.append(transpose_of(along, axis, False, cells, pools))
    arguments = tiling, *axis_args(pool, maps.dtype), *axes, row_vector(maps, cols, pool.cols.size)
    return Launch(
        max_blur_backward_kernel, tiling.programs(), tile.warps, *arguments, registers=255
    )


def _backward_in_turn(maps: BatchSpec, pool: Window, window: Window) -> registry.Launch:
    unblur, unpool = (
        long_windows.blur_transpose(maps, window, False),
        long_windows.max_backward(maps, pool),
    )

    def launch(grad: Tensor, x: Tensor, out: Tensor) -> None:
        pooled = scratch_maps(maps, pool.output_size, x)
        unblur(grad, None, pooled)
        unpool(pooled, x, out)

    return launch
