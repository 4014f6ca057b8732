"""A max filter followed by a blur, and its gradient."""

import triton
import triton.language as tl
from torch import Tensor

from ..._core import geometry
from ..._core.geometry import Window
from . import long_windows
from .adjoint import (
    Readers,
    can_unroll,
    reader_ranges,
    readers_of,
    readers_per_pixel,
    weight_in,
    weight_on,
    weighted_sum,
)
from .compat import device_function, loop
from .launch import Launch, plan
from .long_windows import beats, scratch_maps
from .maps import (
    BatchSpec,
    TileArgs,
    batch_spec,
    channel_steps,
    channels_of,
    pixels_of,
    planes_of,
    read_grid,
    split_channels,
    write,
    zeros,
)
from .windows import (
    CIRCULAR,
    MAX_UNROLLED,
    ZEROS,
    AxisArgs,
    axis_args,
    largest_area,
    sources_of,
    taps_of,
    unrolls,
)

MAX_FUSED_POOL = 4  # The backward pass holds a patch of twice this side in registers.


@device_function
def _maxima_read(tiling: TileArgs, along: AxisArgs, output: tl.tensor) -> tl.tuple:
    """The positions of the maxima that `output` reads, and their weights.

    Unless circular, they are consecutive, so that their pools share samples. Taps that the
    border folds together then add up.
    """
    taps = taps_of(along, tiling)
    sources = sources_of(along, (output * along.stride,), along.width)
    if along.mode == CIRCULAR:
        return sources, taps
    else:
        if along.mode == ZEROS:
            start = output * along.stride - along.pad
        else:
            start = sources[0]
            for tap in tl.static_range(1, along.width):
                start = tl.minimum(start, sources[tap])
        positions = ()
        for k in tl.static_range(along.width):
            positions += (start + k,)
        return positions, [weight_on(position, sources, taps) for position in positions]


@device_function
def _maximum(values: tl.tuple, first: tl.constexpr, count: tl.constexpr) -> tl.tensor:
    largest = values[first]
    for k in tl.static_range(1, count):
        largest = tl.maximum(largest, values[first + k], propagate_nan=tl.PropagateNan.ALL)
    return largest


@triton.jit
def max_blur_kernel(
    x: tl.tensor,
    out: tl.tensor,
    tiling: TileArgs,
    pool_rows: AxisArgs,
    pool_cols: AxisArgs,
    rows: AxisArgs,
    cols: AxisArgs,
    row_step: tl.constexpr,
    col_step: tl.constexpr,
) -> None:
    block, first, last = channel_steps(tiling, tl.program_id(0))
    sample, row, col, exists = pixels_of(tiling, block, tiling.batch, rows.out, cols.out)
    down, row_weights = _maxima_read(tiling, rows, row)
    across, col_weights = _maxima_read(tiling, cols, col)
    row_sources = sources_of(pool_rows, down, row_step)
    col_sources = sources_of(pool_cols, across, col_step)
    for step in loop(first, last):
        channel = channels_of(tiling, step)
        source = planes_of(x, tiling, sample, channel, pool_rows.size, pool_cols.size)
        samples = read_grid(tiling, source, row_sources, col_sources, False)
        lines = ()
        for r in tl.static_range(len(samples)):
            line = ()
            for b in tl.static_range(cols.width):
                line += (_maximum(samples[r], b * col_step, pool_cols.width),)
            lines += (line,)
        sums = ()
        for a in tl.static_range(rows.width):
            maxima = ()
            for b in tl.static_range(cols.width):
                maxima += (_maximum([each[b] for each in lines], a * row_step, pool_rows.width),)
            sums += (weighted_sum(maxima, 0, col_weights),)
        target = planes_of(out, tiling, sample, channel, rows.out, cols.out)
        write(target, row, col, exists, weighted_sum(sums, 0, row_weights))


@plan
def _max_blur(maps: BatchSpec, pool: Window, window: Window) -> Launch | None:
    steps = [axis.width if window.mode == geometry.CIRCULAR else 1 for axis in pool[:2]]
    axes = zip(pool[:2], window[:2], steps)
    patch = [inner.width + (outer.width - 1) * step for inner, outer, step in axes]
    if max(patch) > MAX_UNROLLED or not unrolls(window):
        return None
    tile = maps.tile("max_blur", patch[0] * patch[1])
    pixels = window.rows.out * window.cols.out
    programs, tiling = split_channels(maps, tile, pixels, largest_area(pool, window))
    slides = (*axis_args(pool, maps.dtype, False), *axis_args(window, maps.dtype, False))
    return Launch(max_blur_kernel, programs, tile.warps, tiling, *slides, *map(tl.constexpr, steps))


def max_blur(x: Tensor, out: Tensor, channels_last: bool, pool: Window, window: Window) -> None:
    launch = _max_blur(batch_spec(x, channels_last), pool, window)
    if launch:
        launch(x, out)
    else:
        maxima = scratch_maps(x, pool.output_size, channels_last)
        long_windows.blur(x, None, maxima, channels_last, pool)
        long_windows.blur(maxima, None, out, channels_last, window)


@device_function
def _neighbours(pool: AxisArgs, index: tl.tensor) -> tl.tuple:
    """The samples that share a pool with `index`, the middle one; negative outside the map."""
    neighbours = ()
    for k in tl.static_range(2 * pool.width - 1):
        neighbour = index + (k + 1 - pool.width)
        neighbours += (tl.where(neighbour < pool.size, neighbour, -1),)
    return neighbours


@device_function
def _pool_weights(
    tiling: TileArgs, pool: AxisArgs, along: AxisArgs, index: tl.tensor, outputs: tl.tuple
) -> tl.tuple:
    """For each pool that holds `index`, the weight of its maximum in each of `outputs`."""
    taps = taps_of(along, tiling)
    weights = ()
    for k in tl.static_range(pool.width):
        position = index + (k + 1 - pool.width + pool.pad)
        weights += ([weight_in(along, output, 0, position, taps) for output in outputs],)
    return weights


@device_function
def _wins(
    patch: tl.tuple,
    pool_rows: AxisArgs,
    pool_cols: AxisArgs,
    top: tl.constexpr,
    left: tl.constexpr,
    row: tl.tensor,
    col: tl.tensor,
) -> tl.tensor:
    """Whether the middle of `patch` is the maximum of the pool that starts at `top` and `left`."""
    own = patch[pool_rows.width - 1][pool_cols.width - 1]
    earlier, later = (), ()
    for r in tl.static_range(top, top + pool_rows.width):
        if r < pool_rows.width - 1:
            earlier += (_maximum(patch[r], left, pool_cols.width),)
        elif r > pool_rows.width - 1:
            later += (_maximum(patch[r], left, pool_cols.width),)
        else:
            if left < pool_cols.width - 1:
                earlier += (_maximum(patch[r], left, pool_cols.width - 1 - left),)
            if left > 0:
                later += (_maximum(patch[r], pool_cols.width, left),)
    wins = tl.full(own.shape, True, tl.int1)
    if len(earlier) > 0:
        # Padding reads as -inf, which a sample of -inf must beat too.
        is_first = ((row == 0) | (top == pool_rows.width - 1)) & (
            (col == 0) | (left == pool_cols.width - 1)
        )
        wins &= is_first | beats(own, _maximum(earlier, 0, len(earlier)), True)
    if len(later) > 0:
        wins &= beats(own, _maximum(later, 0, len(later)), False)
    return wins


@triton.jit
def max_blur_backward_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    tiling: TileArgs,
    pool_rows: AxisArgs,
    pool_cols: AxisArgs,
    rows: AxisArgs,
    cols: AxisArgs,
    row_reach: Readers,
    col_reach: Readers,
) -> None:
    """A sample gets the gradient of each pool in which it beats all the others."""
    block, first, last = channel_steps(tiling, tl.program_id(0))
    height, width = pool_rows.size, pool_cols.size
    sample, row, col, exists = pixels_of(tiling, block, tiling.batch, height, width)
    near_rows, near_cols = _neighbours(pool_rows, row), _neighbours(pool_cols, col)
    down, across = readers_of(row_reach, row, 0), readers_of(col_reach, col, 0)
    row_weights = _pool_weights(tiling, pool_rows, rows, row, down)
    col_weights = _pool_weights(tiling, pool_cols, cols, col, across)
    for step in loop(first, last):
        channel = channels_of(tiling, step)
        values = planes_of(x, tiling, sample, channel, height, width)
        patch = read_grid(tiling, values, near_rows, near_cols, True, float("-inf"))
        grads = planes_of(grad, tiling, sample, channel, rows.out, cols.out)
        incoming = read_grid(tiling, grads, down, across, True)
        sums = ()  # by column of pools and row of outputs
        for b in tl.static_range(pool_cols.width):
            sums += ([weighted_sum(line, 0, col_weights[b]) for line in incoming],)
        total = zeros(tiling)
        for a in tl.static_range(pool_rows.width):
            for b in tl.static_range(pool_cols.width):
                share = weighted_sum(sums[b], 0, row_weights[a])
                total += tl.where(_wins(patch, pool_rows, pool_cols, a, b, row, col), share, 0.0)
        write(planes_of(out, tiling, sample, channel, height, width), row, col, exists, total)


@plan
def _max_blur_backward(maps: BatchSpec, pool: Window, window: Window) -> Launch | None:
    if max(pool.rows.width, pool.cols.width) > MAX_FUSED_POOL or not can_unroll(
        False, window, pool
    ):
        return None
    reaches = reader_ranges(False, window, pool)
    patch = (2 * pool.rows.width - 1) * (2 * pool.cols.width - 1)
    tile = maps.tile("max_blur_backward", patch + readers_per_pixel(reaches))
    pixels = pool.rows.size * pool.cols.size
    programs, tiling = split_channels(maps, tile, pixels, largest_area(pool, window))
    slides = (*axis_args(pool, maps.dtype, False), *axis_args(window, maps.dtype, False))
    return Launch(max_blur_backward_kernel, programs, tile.warps, tiling, *slides, *reaches)


def max_blur_backward(
    grad: Tensor, x: Tensor, out: Tensor, channels_last: bool, pool: Window, window: Window
) -> None:
    launch = _max_blur_backward(batch_spec(x, channels_last), pool, window)
    if launch:
        launch(grad, x, out)
    else:
        pooled = scratch_maps(x, pool.output_size, channels_last)
        long_windows.blur_transpose(grad, None, pooled, channels_last, window)
        long_windows.max_backward(pooled, x, out, channels_last, pool)
