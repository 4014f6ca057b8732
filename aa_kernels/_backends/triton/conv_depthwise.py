"""A blur and a depthwise convolution in one pass, and both gradients.

A thread loads the patch under a cell of outputs once, and blurs it in registers. A program keeps
one tile of channels and pixels, and so its weights and offsets, while it steps through samples.

Positions are not folded: the convolution pads with zeros and has no phase, which leaves a mask on
the blurs, or both steps are circular and so commute with folding.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..._core import geometry
from ..._core.geometry import Axis
from ..._core.layout import accumulation_dtype
from ..._core.problems import ConvProblem
from .. import registry
from .compat import convert, device_function, loop
from .conv import bias_of, for_any_exponent, raise_to
from .launch import Launch
from .maps import (
    Place,
    Planes,
    TileArgs,
    batch_spec,
    cells_of,
    channel_count,
    channels_of,
    place_of,
    planes_of,
    read,
    read_row,
    row_vector,
    step_of,
    tiling_of,
    write,
    write_row,
    zeros,
)
from .sums import sum_parts
from .tiles import Tile
from .windows import (
    AxisArgs,
    axis_args,
    blur_samples,
    columns,
    correlate,
    index_of,
    patch_of,
    phases_of,
    slide,
    stacked,
    taps_of,
    unrolls,
    without_folds,
)

MAX_PATCH = 7  # samples along an axis, under one output


class Stencil(NamedTuple):
    """Along one axis, a convolution that slides over a blur."""

    conv: AxisArgs
    blur: AxisArgs
    patch: AxisArgs  # the two as one window


def _fits(problem: ConvProblem) -> bool:
    conv, blur = problem.conv, problem.blur
    wraps = conv.mode == blur.mode == geometry.CIRCULAR
    wraps &= all(c.extent == b.extent == b.size for c, b in zip(conv[:2], blur[:2]))
    only_masks = conv.mode == geometry.ZEROS and not problem.has_phase
    if problem.outer or not unrolls(blur) or not (wraps or only_masks):
        return False
    return all(
        b.stride == c.dilation == 1 and c.width + b.width - 1 <= MAX_PATCH
        for c, b in zip(conv[:2], blur[:2])
    )


def _tile(name: str, problem: ConvProblem) -> Tile:
    conv, patch = problem.conv, stacked(problem.conv, problem.blur)
    crowding = max(patch.rows.width * patch.cols.width / 25, conv.rows.width * conv.cols.width / 9)
    tile = batch_spec(problem).tile(name, crowding)
    # The outputs of a cell must overlap or touch.
    rows, cols = (axis.stride <= min(axis.width, 2) for axis in conv[:2])
    return tile._replace(rows=tile.rows if rows else 1, cols=tile.cols if cols else 1)


def _stencils(problem: ConvProblem) -> list[Stencil]:
    conv = without_folds(problem.conv) if problem.has_phase else problem.conv
    windows = conv, problem.blur, stacked(conv, problem.blur)
    return list(map(Stencil, *(axis_args(window, problem.dtype) for window in windows)))


@device_function
def _under(
    rows: Stencil,
    cols: Stencil,
    tiling: TileArgs,
    place: Place,
    phase: tl.tensor,
    sample: tl.tensor,
) -> tl.tuple:
    """The rows and columns of the samples under a cell, and then those of the blurs."""
    row_phase, col_phase = phases_of(phase, sample, rows.conv, cols.conv)
    return (
        patch_of(rows.patch, place.top, row_phase, tiling.rows.length),
        patch_of(cols.patch, place.left, col_phase, tiling.cols.length),
        patch_of(rows.conv, place.top, row_phase, tiling.rows.length),
        patch_of(cols.conv, place.left, col_phase, tiling.cols.length),
    )


@device_function
def _advance(
    tiling: TileArgs,
    source: Planes,
    rows: Stencil,
    cols: Stencil,
    under: tl.tuple,
    done: tl.tuple,
    k: tl.constexpr,
) -> tl.tuple:
    """Extends the rows that are blurred along one axis, and along both, to those of output row `k`.

    Taking the rows of a cell in turn keeps few of them in registers.
    """
    lines, blurs = done
    row_taps, col_taps = taps_of(rows.blur, tiling), taps_of(cols.blur, tiling)
    for r in tl.static_range(len(lines), k * rows.conv.stride + rows.patch.width):
        lines += (slide(read_row(tiling, source, under[0][r], under[1]), col_taps, 1),)
    for r in tl.static_range(len(blurs), k * rows.conv.stride + rows.conv.width):
        line = [correlate(column, r, row_taps) for column in columns(lines, len(lines))]
        blurs += _masked((line,), (under[2][r],), under[3])
    return lines, blurs


@device_function
def _operands(
    blurs: tl.tuple, rows: AxisArgs, cols: AxisArgs, k: tl.constexpr, m: tl.constexpr
) -> tl.tuple:
    """What the weights multiply for the output in row `k` and column `m` of a cell."""
    operands = ()
    for a in tl.static_range(rows.width):
        for b in tl.static_range(cols.width):
            operands += (blurs[k * rows.stride + a][m * cols.stride + b],)
    return operands


@device_function
def _masked(grid: tl.tuple, rows: tl.tuple, cols: tl.tuple) -> tl.tuple:
    lines = ()
    for r in tl.static_range(len(rows)):
        line = ()
        for c in tl.static_range(len(cols)):
            line += (tl.where(rows[r][2] & cols[c][2], grid[r][c], 0.0),)
        lines += (line,)
    return lines


@device_function
def _weights_of(
    weight: tl.tensor, tiling: TileArgs, channel: tl.tensor, count: tl.constexpr
) -> tl.tuple:
    first = weight + tl.minimum(channel, channel_count(tiling) - 1).to(tl.int64) * count
    weights = ()
    for k in tl.static_range(count):
        weights += (convert(tl.load(first + k), tiling.real),)
    return weights


@triton.jit
def depthwise_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    exponent: tl.tensor,
    phase: tl.tensor,
    out: tl.tensor,
    tiling: TileArgs,
    rows: Stencil,
    cols: Stencil,
    strides: tl.tuple,
) -> None:
    place = place_of(tiling, tl.program_id(0))
    channel = channels_of(tiling, place.part)
    weights = _weights_of(weight, tiling, channel, rows.conv.width * cols.conv.width)
    offset = bias_of(bias, tiling, channel)
    for step in loop(tiling.steps):
        sample = step_of(tiling, place, step)[0]
        under, done = _under(rows, cols, tiling, place, phase, sample), ((), ())
        source = planes_of(x, tiling, sample, channel, rows.blur.size, cols.blur.size)
        target = planes_of(out, tiling, sample, channel, rows.conv.out, cols.conv.out)
        for k in tl.static_range(tiling.rows.length):
            done = _advance(tiling, source, rows, cols, under, done, k)
            for m in tl.static_range(tiling.cols.length):
                operands = _operands(done[1], rows.conv, cols.conv, k, m)
                total, index = offset, (sample, channel, place.top + k, place.left + m)
                for t in tl.static_range(len(weights)):
                    total = tl.fma(operands[t], weights[t], total)
                total = raise_to(total, tiling, exponent, strides, index, x.dtype.element_ty)
                write(tiling, target, (place.top, k, True), (place.left, m, True), total)


def _over_outputs(name: str, problem: ConvProblem) -> tuple[Tile, TileArgs]:
    tile, (height, width) = _tile(name, problem), problem.conv.output_size
    cells = cells_of(height, tile.rows), cells_of(width, tile.cols)
    return tile, tiling_of(batch_spec(problem), tile, *cells, True)


def forward(problem: ConvProblem) -> registry.Launch | None:
    if not _fits(problem):
        return None
    (tile, tiling), stencils = _over_outputs("depthwise", problem), _stencils(problem)
    return for_any_exponent(
        lambda strides: Launch(
            depthwise_kernel, tiling.programs(), tile.warps, tiling, *stencils, strides
        )
    )


@triton.jit
def depthwise_weight_grad_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    phase: tl.tensor,
    partial: tl.tensor,
    tiling: TileArgs,
    rows: Stencil,
    cols: Stencil,
) -> None:
    place = place_of(tiling, tl.program_id(0))
    channel, totals = channels_of(tiling, place.part), ()
    for _k in tl.static_range(rows.conv.width * cols.conv.width):
        totals += (zeros(tiling),)
    for step in loop(tiling.steps):
        sample, _, is_new = step_of(tiling, place, step)
        under, done = _under(rows, cols, tiling, place, phase, sample), ((), ())
        source = planes_of(x, tiling, sample, channel, rows.blur.size, cols.blur.size)
        grads = planes_of(grad, tiling, sample, channel, rows.conv.out, cols.conv.out)
        for k in tl.static_range(tiling.rows.length):
            done = _advance(tiling, source, rows, cols, under, done, k)
            for m in tl.static_range(tiling.cols.length):
                operands = _operands(done[1], rows.conv, cols.conv, k, m)
                incoming = read(tiling, grads, (place.top, k, True), (place.left, m, True))
                counts = is_new & (place.repeated_rows <= k) & (place.repeated_cols <= m)
                updated = ()
                for t in tl.static_range(len(totals)):
                    total = tl.fma(operands[t], incoming, totals[t])
                    updated += (tl.where(counts, total, totals[t]),)
                totals = updated
    channels, part = channel_count(tiling), (tl.program_id(0) // tiling.parts).to(tl.int64)
    slot = partial + (part * channels + channel) * len(totals)
    for t in tl.static_range(len(totals)):
        tl.store(slot + t, tl.sum(totals[t], 1, keep_dims=True), channel < channels)


def weight_grad(problem: ConvProblem) -> registry.Launch | None:
    if not _fits(problem):
        return None
    tile, tiling = _over_outputs("depthwise_weight_grad", problem)
    programs, stencils = tiling.programs(), _stencils(problem)
    kernel = Launch(depthwise_weight_grad_kernel, programs, tile.warps, tiling, *stencils)
    shape = programs // tiling.parts, math.prod(problem.weight_shape)
    add_up = sum_parts(*shape)

    def launch(grad: Tensor, x: Tensor, phase: Tensor | None, out: Tensor) -> None:
        partial = out.new_empty(shape, dtype=accumulation_dtype(out.dtype))
        kernel(grad, x, phase, partial)
        add_up(partial, out)

    return launch


class Spread(NamedTuple):
    """How a cell of `stride` samples gathers its gradient, along one axis.

    Cells are placed by the phase, so that the same taps join each to its outputs. With 3 taps in
    each step at stride 2, cell 1 is samples 0 and 1, under blurs -1 to 2, under outputs -1 to 1.
    """

    first: tl.constexpr  # cell; those before it hold only padding
    back: tl.constexpr  # how many outputs before the cell's own read it
    samples: tuple[tl.constexpr, tl.constexpr]  # how many at each end can be out of range
    blurs: tuple[tl.constexpr, tl.constexpr]


@device_function
def _indices(
    along: AxisArgs,
    start: tl.tensor,
    count: tl.constexpr,
    size: tl.tensor,
    before: tl.constexpr,
    after: tl.constexpr,
) -> tl.tuple:
    indices = ()
    for k in tl.static_range(count):
        indices += (index_of(along, start, k, size, before <= k and k < count - after),)
    return indices


@device_function
def _cell_of(
    axis: Stencil, spread: Spread, cell: tl.tensor, count: tl.constexpr, phase: tl.tensor
) -> tl.tuple:
    """The samples of `count` cells, the blurs that read them, and the outputs that read those."""
    cell += spread.first
    start = cell * axis.conv.stride + phase - axis.conv.pad
    length: tl.constexpr = count * axis.conv.stride
    reach: tl.constexpr = axis.blur.width - 1
    samples = _indices(
        axis.patch,
        start - axis.blur.pad,
        length,
        axis.blur.size,
        spread.samples[0],
        spread.samples[1],
    )
    blurs = _indices(
        axis.patch, start - reach, length + reach, axis.conv.size, spread.blurs[0], spread.blurs[1]
    )
    outputs = _indices(
        axis.patch,
        cell - spread.back,
        count + spread.back,
        axis.conv.out,
        spread.back,
        spread.back + 1,
    )
    return samples, blurs, outputs


@device_function
def _blur_grad(
    grads: tl.tuple,
    weights: tl.tuple,
    rows: AxisArgs,
    cols: AxisArgs,
    down: tl.constexpr,
    across: tl.constexpr,
) -> tl.tensor:
    """The gradient of the blur that lies `down` and `across` from the first of `grads`."""
    total = tl.full(grads[0][0].shape, 0, grads[0][0].dtype)
    for a in tl.static_range(down % rows.stride, rows.width, rows.stride):
        for b in tl.static_range(across % cols.stride, cols.width, cols.stride):
            value = grads[(down - a) // rows.stride][(across - b) // cols.stride]
            total = tl.fma(value, weights[a * cols.width + b], total)
    return total


@triton.jit
def depthwise_input_grad_kernel(
    grad: tl.tensor,
    weight: tl.tensor,
    phase: tl.tensor,
    out: tl.tensor,
    tiling: TileArgs,
    rows: Stencil,
    cols: Stencil,
    row_spread: Spread,
    col_spread: Spread,
    vector: tl.constexpr,
) -> None:
    """The blur's taps are reversed."""
    place = place_of(tiling, tl.program_id(0))
    channel, width = channels_of(tiling, place.part), cols.blur.size // vector * vector
    weights = _weights_of(weight, tiling, channel, rows.conv.width * cols.conv.width)
    top: tl.constexpr = row_spread.back * rows.conv.stride + 1 - rows.blur.width
    left: tl.constexpr = col_spread.back * cols.conv.stride + 1 - cols.blur.width
    for step in loop(tiling.steps):
        sample = step_of(tiling, place, step)[0]
        row_phase, col_phase = phases_of(phase, sample, rows.conv, cols.conv)
        down, blur_rows, output_rows = _cell_of(
            rows, row_spread, place.top, tiling.rows.length, row_phase
        )
        across, blur_cols, output_cols = _cell_of(cols, col_spread, place.left, 1, col_phase)
        source = planes_of(grad, tiling, sample, channel, rows.conv.out, cols.conv.out)
        grads, blurs = [read_row(tiling, source, row, output_cols) for row in output_rows], ()
        for i in tl.static_range(len(blur_rows)):
            line = ()
            for j in tl.static_range(len(blur_cols)):
                line += (_blur_grad(grads, weights, rows.conv, cols.conv, top + i, left + j),)
            blurs += (line,)
        values = blur_samples(tiling, _masked(blurs, blur_rows, blur_cols), rows.blur, cols.blur)
        target = planes_of(out, tiling, sample, channel, rows.blur.size, width)
        for k in tl.static_range(len(down)):
            write_row(tiling, target, down[k], across, values[k], vector)


def _spread(conv: Axis, blur: Axis, wraps: bool, has_phase: bool) -> tuple[int, Spread]:
    """Also returns the number of cells."""
    pad, stride, shift = conv.pad + blur.pad, conv.stride, conv.period - 1 if has_phase else 0
    first = (pad - shift) // stride
    count = conv.out if wraps else (blur.size - 1 + pad) // stride - first + 1
    before, after = pad - first * stride, shift + stride - 1 + (first * stride if wraps else 0)
    blurs = before + blur.width - 1 - blur.pad, after + blur.pad + blur.size - blur.out
    back = (conv.width + blur.width - 2) // stride
    ends = ((tl.constexpr(low), tl.constexpr(high)) for low, high in ((before, after), blurs))
    return count, Spread(tl.constexpr(first), tl.constexpr(back), *ends)


def input_grad(problem: ConvProblem) -> registry.Launch | None:
    conv, blur, wraps = problem.conv, problem.blur, problem.conv.mode == geometry.CIRCULAR
    is_regular = all(a.stride <= 2 and not (wraps and a.size % a.stride) for a in conv[:2])
    if not (_fits(problem) and conv.mode == blur.mode and is_regular):
        return None
    (height, rows), (width, cols) = (
        _spread(*a, wraps, problem.has_phase) for a in zip(conv[:2], blur[:2])
    )
    maps, tile = batch_spec(problem), _tile("depthwise_input_grad", problem)
    tiling = tiling_of(maps, tile, cells_of(height, tile.rows), cells_of(width), True)
    flipped = blur._replace(row_taps=blur.row_taps[::-1], col_taps=blur.col_taps[::-1])
    stencils = _stencils(problem._replace(blur=flipped))
    if wraps and min(conv.output_size) <= MAX_PATCH:  # Its outputs can wrap round more than once.
        stencils = [s._replace(patch=s.patch._replace(far=tl.constexpr(True))) for s in stencils]
    is_aligned = conv.cols.stride == 2 and not (problem.has_phase or cols.samples[0].value)
    vector = row_vector(maps, cells_of(2, 1 + is_aligned), blur.cols.size)
    arguments = tiling, *stencils, rows, cols, vector
    return Launch(depthwise_input_grad_kernel, tiling.programs(), tile.warps, *arguments)
