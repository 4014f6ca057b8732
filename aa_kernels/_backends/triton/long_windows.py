"""Windows too long to unroll, as a looping pass along each axis.

A filter of k taps then costs 2k loads, not k squared. The map between the passes is kept in the
dtype of sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.geometry import Axis, Taps, Window
from ..._core.layout import accumulation_dtype, dense_layout
from .adjoint import Readers, first_reader, reader, reader_ranges
from .compat import device_function, loop
from .launch import Launch, ceil_div, plan, real_argument, real_type
from .maps import (
    BatchSpec,
    TileArgs,
    batch_spec,
    channel_steps,
    channels_of,
    pixels_of,
    planes_of,
    read,
    split_channels,
    write,
    zeros,
)
from .windows import ZEROS, AxisArgs, axis_args, phases_of, position_of, real_of, source_of

TAPS_PER_LAUNCH = 64
WEIGHTS_PER_PROGRAM = tl.constexpr(1024)


@triton.jit
def store_taps_kernel(
    table: tl.tensor, first: tl.tensor, taps: tl.tuple, real: tl.constexpr
) -> None:
    for k in tl.static_range(len(taps)):
        tl.store(table + first + k, real_of(taps[k], real))


@plan
def _store_taps(taps: Taps, dtype: torch.dtype) -> list[Launch]:
    values = [real_argument(tap, dtype) for tap in taps + (0.0,) * (-len(taps) % TAPS_PER_LAUNCH)]
    chunks = {
        k: tuple(values[k : k + TAPS_PER_LAUNCH]) for k in range(0, len(taps), TAPS_PER_LAUNCH)
    }
    return [Launch(store_taps_kernel, 1, 1, *chunk, real_type(dtype)) for chunk in chunks.items()]


def _tap_table(taps: Taps, like: Tensor) -> Tensor:
    """Taps travel as kernel arguments, which a CUDA graph records; a copy from the host is not."""
    launches = _store_taps(taps, like.dtype)
    table = like.new_empty(len(launches) * TAPS_PER_LAUNCH)
    for launch in launches:
        launch(table)
    return table


@device_function
def _tile_of(tiling: TileArgs, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    block, channel_block, _ = channel_steps(tiling, tl.program_id(0))
    sample, row, col, exists = pixels_of(tiling, block, tiling.batch, height, width)
    return sample, channels_of(tiling, channel_block), (row, col), exists


@device_function
def _read_along(
    tiling: TileArgs, planes: tl.tuple, pixel: tl.tuple, index: tl.tensor, axis: tl.constexpr
) -> tl.tensor:
    """Reads at `pixel` with its index along `axis` replaced."""
    if axis == 0:
        return read(tiling, planes, index, pixel[1], True)
    else:
        return read(tiling, planes, pixel[0], index, True)


@triton.jit
def filter_axis_kernel(
    x: tl.tensor,
    taps: tl.tensor,
    phase: tl.tensor,
    out: tl.tensor,
    tiling: TileArgs,
    slides: tl.tuple,
    width: tl.tensor,
    axis: tl.constexpr,
) -> None:
    """Without `taps`, takes the maximum."""
    sample, channel, pixel, exists = _tile_of(tiling, slides[0].out, slides[1].out)
    shift = phases_of(phase, sample, slides[0], slides[1])[axis]
    position = position_of(slides[axis], pixel[axis], shift)
    source = planes_of(x, tiling, sample, channel, slides[0].size, slides[1].size)
    total = zeros(tiling)
    if taps is None:
        total -= float("inf")
    for tap in loop(width):
        value = _read_along(tiling, source, pixel, source_of(slides[axis], position, tap), axis)
        if taps is None:
            total = tl.maximum(total, value, propagate_nan=tl.PropagateNan.ALL)
        else:
            total = tl.fma(value, tl.load(taps + tap), total)
    target = planes_of(out, tiling, sample, channel, slides[0].out, slides[1].out)
    write(target, pixel[0], pixel[1], exists, total)


@triton.jit
def transposed_taps_kernel(
    taps: tl.tensor,
    weights: tl.tensor,
    along: AxisArgs,
    reach: Readers,
    width: tl.tensor,
    count: tl.tensor,
) -> None:
    """weights[phase, k, i] is the weight of sample `i` in output `k` of its run; NaN if unread."""
    item = tl.program_id(0).to(tl.int64) * WEIGHTS_PER_PROGRAM + tl.arange(0, WEIGHTS_PER_PROGRAM)
    index, run = (item % along.size).to(tl.int32), (item // along.size).to(tl.int32)
    phase = run // reach.length
    output = reader(reach, first_reader(reach, index, phase), run % reach.length)
    position = position_of(along, output, phase)
    weight = tl.full(item.shape, 0, weights.dtype.element_ty)
    is_read = tl.full(item.shape, False, tl.int1)
    for tap in loop(width):
        reads = source_of(along, position, tap) == index
        weight += tl.where(reads, tl.load(taps + tap), 0.0)
        is_read |= reads
    tl.store(weights + item, tl.where(is_read & (output >= 0), weight, float("nan")), item < count)


@triton.jit
def transpose_axis_kernel(
    grad: tl.tensor,
    weights: tl.tensor,
    phase: tl.tensor,
    out: tl.tensor,
    tiling: TileArgs,
    slides: tl.tuple,
    reach: Readers,
    axis: tl.constexpr,
) -> None:
    sample, channel, pixel, exists = _tile_of(tiling, slides[0].size, slides[1].size)
    shift = phases_of(phase, sample, slides[0], slides[1])[axis]
    first = first_reader(reach, pixel[axis], shift)
    source = planes_of(grad, tiling, sample, channel, slides[0].out, slides[1].out)
    total = zeros(tiling)
    for k in loop(reach.length):
        weight = tl.load(
            weights + (shift * reach.length + k).to(tl.int64) * reach.size + pixel[axis]
        )
        is_read = weight == weight
        value = _read_along(
            tiling, source, pixel, tl.where(is_read, reader(reach, first, k), -1), axis
        )
        total = tl.fma(value, tl.where(is_read, weight, 0.0), total)
    target = planes_of(out, tiling, sample, channel, slides[0].size, slides[1].size)
    write(target, pixel[0], pixel[1], exists, total)


@triton.jit
def max_axis_backward_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    tiling: TileArgs,
    slides: tl.tuple,
    width: tl.tensor,
    axis: tl.constexpr,
) -> None:
    sample, channel, pixel, exists = _tile_of(tiling, slides[0].size, slides[1].size)
    values = planes_of(x, tiling, sample, channel, slides[0].size, slides[1].size)
    grads = planes_of(grad, tiling, sample, channel, slides[0].out, slides[1].out)
    own = read(tiling, values, pixel[0], pixel[1], False)
    # How many neighbours in a row it beats on each side tells which windows a sample wins.
    before = tl.full(own.shape, 0, tl.int32)
    after = tl.full(own.shape, 0, tl.int32)
    for k in loop(width - 1):
        earlier, later = pixel[axis] - (k + 1), pixel[axis] + (k + 1)
        later = tl.where(later < slides[axis].size, later, -1)
        left = _read_along(tiling, values, pixel, earlier, axis)
        right = _read_along(tiling, values, pixel, later, axis)
        before += ((before == k) & ((earlier < 0) | beats(own, left, True))).to(tl.int32)
        after += ((after == k) & ((later < 0) | beats(own, right, False))).to(tl.int32)
    total = zeros(tiling)
    for tap in loop(width):
        output = pixel[axis] + slides[axis].pad - tap
        output = tl.where(output < slides[axis].out, output, -1)
        share = _read_along(tiling, grads, pixel, output, axis)
        total += tl.where((before >= tap) & (after >= width - 1 - tap), share, 0.0)
    target = planes_of(out, tiling, sample, channel, slides[0].size, slides[1].size)
    write(target, pixel[0], pixel[1], exists, total)


@device_function
def beats(own: tl.tensor, other: tl.tensor, other_is_earlier: tl.constexpr) -> tl.tensor:
    """The order of `F.max_pool2d`: the last NaN, or else the first maximum."""
    if other_is_earlier:
        return (own > other) | (own != own)
    else:
        return tl.where(own != own, float("inf"), own) >= other


def _passes(window: Window) -> tuple[Window, Window]:
    """`window` as one along the columns, then one along the rows, indexed by axis."""

    def unchanged(size: int) -> Axis:
        return Axis(size, size, 1, 1, 1, 0, size, 1)

    return (
        window._replace(cols=unchanged(window.cols.out), col_taps=()),
        window._replace(rows=unchanged(window.rows.size), row_taps=()),
    )


def _slides(window: Window, has_phase: bool) -> tuple[AxisArgs, AxisArgs]:
    """With nothing compiled in that varies with the filter's length."""
    rows, cols = (
        along._replace(
            taps=(0.0,),
            width=0,
            pad=along.pad.value,
            far=tl.constexpr(along.mode != ZEROS),
        )
        for along in axis_args(window, torch.float32, has_phase)
    )
    return rows, cols


def _pass(
    kernel: object, maps: BatchSpec, window: Window, has_phase: bool, *arguments: object
) -> Launch:
    tile = maps.tile("long_window")._replace(steps=1)
    sizes, outs = window.rows.size * window.cols.size, window.rows.out * window.cols.out
    pixels = outs if kernel is filter_axis_kernel else sizes
    programs, tiling = split_channels(maps, tile, pixels, max(sizes, outs))
    return Launch(kernel, programs, tile.warps, tiling, _slides(window, has_phase), *arguments)


@plan
def _looping(kernel: object, maps: BatchSpec, window: Window, axis: int, has_phase: bool) -> Launch:
    width = (window.rows, window.cols)[axis].width
    return _pass(kernel, maps, _passes(window)[axis], has_phase, width, tl.constexpr(axis))


@plan
def _transposing(
    maps: BatchSpec, window: Window, axis: int, has_phase: bool
) -> tuple[int, Launch, Launch]:
    along, single = (window.rows, window.cols)[axis], _passes(window)[axis]
    reach = reader_ranges(has_phase, window)[axis]
    reach = reach._replace(length=reach.length.value)
    count = (along.period if has_phase else 1) * reach.length * along.size
    programs = ceil_div(count, WEIGHTS_PER_PROGRAM.value)
    slide = _slides(single, has_phase)[axis]
    return (
        count,
        Launch(transposed_taps_kernel, programs, 4, slide, reach, along.width, count),
        _pass(transpose_axis_kernel, maps, single, has_phase, reach, tl.constexpr(axis)),
    )


def scratch_maps(like: Tensor, size: tuple[int, int], channels_last: bool) -> Tensor:
    """Maps with the batch and channels of `like`, in the dtype of its sums."""
    template = like.new_empty(0, dtype=accumulation_dtype(like.dtype))
    return dense_layout((*like.shape[:2], *size), channels_last).empty(template)


def blur(x: Tensor, phase: Tensor | None, out: Tensor, channels_last: bool, window: Window) -> None:
    """Sums in the precision of `out`. A window without taps takes maxima."""
    maps = batch_spec(out, channels_last)
    middle = scratch_maps(out, (window.rows.size, window.cols.out), channels_last)
    for axis, taps, source, target in (
        (1, window.col_taps, x, middle),
        (0, window.row_taps, middle, out),
    ):
        table = _tap_table(taps, middle) if taps else None
        _looping(filter_axis_kernel, maps, window, axis, phase is not None)(
            source, table, phase, target
        )


def blur_transpose(
    grad: Tensor, phase: Tensor | None, out: Tensor, channels_last: bool, window: Window
) -> None:
    maps = batch_spec(grad, channels_last)
    middle = scratch_maps(out, (window.rows.size, window.cols.out), channels_last)
    for axis, taps, source, target in (
        (0, window.row_taps, grad, middle),
        (1, window.col_taps, middle, out),
    ):
        count, tabulate, apply = _transposing(maps, window, axis, phase is not None)
        weights = middle.new_empty(count)
        tabulate(_tap_table(taps, middle), weights)
        apply(source, weights, phase, target)


def max_backward(grad: Tensor, x: Tensor, out: Tensor, channels_last: bool, pool: Window) -> None:
    maps, size = batch_spec(x, channels_last), (pool.rows.size, pool.cols.out)
    maxima, middle = scratch_maps(x, size, channels_last), scratch_maps(x, size, channels_last)
    _looping(filter_axis_kernel, maps, pool, 1, False)(x, None, None, maxima)
    _looping(max_axis_backward_kernel, maps, pool, 0, False)(grad, maxima, middle)
    _looping(max_axis_backward_kernel, maps, pool, 1, False)(middle, x, out)
