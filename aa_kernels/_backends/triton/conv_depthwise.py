"""A blur and a depthwise convolution in one pass, and both gradients.

A thread loads the patch under an output once, and blurs it in registers. A program keeps one tile
of channels and pixels, and so its weights and offsets, while it steps through samples.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core import geometry
from ..._core.problems import ConvProblem
from .compat import convert, device_function, loop
from .conv import (
    Stack,
    Strides,
    exponent_strides,
    finish,
    input_maps,
    patch_steps,
    positions_of,
    stacks_of,
    sum_weight_grad,
    zero_outside,
)
from .launch import Launch, ceil_div, plan
from .maps import (
    TileArgs,
    channel_blocks,
    channel_count,
    channels_of,
    pixels_of,
    planes_of,
    read,
    read_grid,
    steps_for,
    tiling_of,
    write,
    zeros,
)
from .tiles import Tile
from .windows import (
    ZEROS,
    AxisArgs,
    blur_grid,
    border,
    correlate,
    largest_area,
    phases_of,
    position_of,
    source_of,
    taps_of,
)

MAX_PATCH = 9  # samples along an axis


def patch_size(problem: ConvProblem) -> int:
    """The longer side of the patch that one output loads."""
    axes = zip(problem.conv[:2], problem.blur[:2], patch_steps(problem))
    return max((conv.width - 1) * step + blur.width for conv, blur, step in axes)


def has_input_grad(problem: ConvProblem) -> bool:
    """Whether the taps that join a sample to an output depend only on the distance between them."""
    conv, blur = problem.conv, problem.blur
    if conv.mode != blur.mode or conv.mode not in (geometry.ZEROS, geometry.CIRCULAR):
        return False
    return all(
        b.stride == c.dilation == 1
        and c.stride <= 2
        and (conv.mode == geometry.ZEROS or b.size == b.out == c.extent == c.out * c.stride)
        for c, b in zip(conv[:2], blur[:2])
    )


def _split(
    name: str, problem: ConvProblem, dtype: torch.dtype, pixels: int
) -> tuple[Tile, int, int, TileArgs]:
    """The tile, the blocks of channels and of pixels, and the tiling for `_tile_of`."""
    maps = input_maps(problem, dtype)
    tile = maps.tile(name, patch_size(problem) ** 2)
    channel_blocks = ceil_div(maps.channels, tile.channels)
    most = steps_for(tile, channel_blocks * ceil_div(maps.batch * pixels, tile.pixels))
    groups = ceil_div(maps.batch, most)
    area = max(pixels, largest_area(problem.blur, problem.conv))
    tiling = tiling_of(maps, tile, area, ceil_div(maps.batch, groups))
    return tile, channel_blocks, ceil_div(groups * pixels, tile.pixels), tiling


@device_function
def _tile_of(tiling: TileArgs, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    """This program's channels and pixels. Each pixel stands for a group of `steps` samples."""
    blocks = channel_blocks(tiling)
    groups = (tiling.batch + tiling.steps - 1) // tiling.steps
    group, row, col, exists = pixels_of(tiling, tl.program_id(0) // blocks, groups, height, width)
    return channels_of(tiling, tl.program_id(0) % blocks), group, row, col, exists


@device_function
def _sample_of(tiling: TileArgs, group: tl.tensor, step: tl.tensor, exists: tl.tensor) -> tl.tuple:
    sample = group * tiling.steps + step
    return tl.minimum(sample, tiling.batch - 1), exists & (sample < tiling.batch)


@device_function
def _blurs_read(stack: Stack, position: tl.tensor) -> tl.tuple:
    """The blurs under an output: their indices, and the positions at which to compute them."""
    indices, positions = (), ()
    for tap in tl.static_range(stack.conv.width):
        index = source_of(stack.conv, position, tap)
        indices += (index,)
        if stack.step < stack.blur.width:
            index = position + (tap * stack.conv.dilation - stack.conv.pad)
        positions += (index * stack.blur.stride,)
    return indices, positions


@device_function
def _blurred_patch(
    tiling: TileArgs, planes: tl.tuple, rows: Stack, cols: Stack, position: tl.tuple
) -> tl.tuple:
    """What each weight multiplies, in row-major order."""
    row_indices, down = _blurs_read(rows, position[0])
    col_indices, across = _blurs_read(cols, position[1])
    grid = blur_grid(tiling, planes, rows.blur, cols.blur, down, across, rows.step, cols.step)
    patch = ()
    for a in tl.static_range(len(down)):
        for b in tl.static_range(len(across)):
            value = grid[a * len(across) + b]
            patch += (zero_outside(value, rows.conv, row_indices[a], col_indices[b]),)
    return patch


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
    rows: Stack,
    cols: Stack,
    strides: tl.tuple,
) -> None:
    channel, group, row, col, on_map = _tile_of(tiling, rows.conv.out, cols.conv.out)
    weights = _weights_of(weight, tiling, channel, rows.conv.width * cols.conv.width)
    for step in loop(tiling.steps):
        sample, exists = _sample_of(tiling, group, step, on_map)
        position = positions_of(phase, sample, row, col, rows, cols)
        source = planes_of(x, tiling, sample, channel, rows.blur.size, cols.blur.size)
        total = correlate(_blurred_patch(tiling, source, rows, cols, position), 0, weights)
        index = (sample, channel, row, col)
        total = finish(
            total, tiling, bias, exponent, strides, index, rows.conv, position, x.dtype.element_ty
        )
        target = planes_of(out, tiling, sample, channel, rows.conv.out, cols.conv.out)
        write(target, row, col, exists, total)


@plan
def _forward(problem: ConvProblem, dtype: torch.dtype, strides: Strides) -> Launch:
    pixels = math.prod(problem.conv.output_size)
    tile, blocks, parts, tiling = _split("depthwise", problem, dtype, pixels)
    arguments = (tiling, *stacks_of(problem, dtype), strides)
    return Launch(depthwise_kernel, blocks * parts, tile.warps, *arguments)


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    exponent: Tensor | None,
    phase: Tensor | None,
    out: Tensor,
    problem: ConvProblem,
) -> None:
    _forward(problem, x.dtype, exponent_strides(exponent))(x, weight, bias, exponent, phase, out)


@triton.jit
def depthwise_weight_grad_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    phase: tl.tensor,
    partial: tl.tensor,
    tiling: TileArgs,
    rows: Stack,
    cols: Stack,
) -> None:
    channel, group, row, col, on_map = _tile_of(tiling, rows.conv.out, cols.conv.out)
    totals = ()
    for _k in tl.static_range(rows.conv.width * cols.conv.width):
        totals += (zeros(tiling),)
    for step in loop(tiling.steps):
        sample, exists = _sample_of(tiling, group, step, on_map)
        position = positions_of(phase, sample, row, col, rows, cols)
        grads = planes_of(grad, tiling, sample, channel, rows.conv.out, cols.conv.out)
        incoming = read(tiling, grads, row, col, False)
        if rows.conv.folds:
            incoming = zero_outside(incoming, rows.conv, position[0], position[1])
        source = planes_of(x, tiling, sample, channel, rows.blur.size, cols.blur.size)
        patch = _blurred_patch(tiling, source, rows, cols, position)
        updated = ()
        for k in tl.static_range(len(patch)):
            updated += (tl.where(exists, tl.fma(patch[k], incoming, totals[k]), totals[k]),)
        totals = updated
    channels = channel_count(tiling)
    part = (tl.program_id(0) // channel_blocks(tiling)).to(tl.int64)
    slot = partial + (part * channels + channel) * len(totals)
    for k in tl.static_range(len(totals)):
        tl.store(slot + k, tl.sum(totals[k], 1, keep_dims=True), channel < channels)


@plan
def _weight_grad(problem: ConvProblem, dtype: torch.dtype) -> tuple[int, Launch]:
    pixels = math.prod(problem.conv.output_size)
    tile, blocks, parts, tiling = _split("depthwise_weight_grad", problem, dtype, pixels)
    arguments = (tiling, *stacks_of(problem, dtype))
    return parts, Launch(depthwise_weight_grad_kernel, blocks * parts, tile.warps, *arguments)


def weight_grad(
    grad: Tensor, x: Tensor, phase: Tensor | None, out: Tensor, problem: ConvProblem
) -> None:
    sum_weight_grad(*_weight_grad(problem, x.dtype), grad, x, phase, out)


@device_function
def _cell_of(conv: AxisArgs, blur: AxisArgs, cell: tl.tensor, phase: tl.tensor) -> tl.tuple:
    """A cell's samples, the blurs that read them, and the outputs that read those.

    A cell is `stride` samples, placed by the phase so that the same taps join every cell to its
    outputs: tap `t` of blur `b` reads sample `b + t - (blur.width - 1)`, and the last output's
    first tap reads blur `blur.width - 1`.
    """
    if conv.mode == ZEROS:  # The cells before this one hold only padding.
        cell += (conv.pad + blur.pad + conv.stride - conv.period + 1) // conv.stride - 1
    start = cell * conv.stride + phase - conv.pad
    samples, blurs, outputs = (), (), ()
    for k in tl.static_range(conv.stride):
        samples += (border(start + (k - blur.pad), blur.size, blur),)
    for k in tl.static_range(conv.stride + blur.width - 1):
        blurs += (border(start + (k + 1 - blur.width), conv.size, blur),)
    for back in tl.static_range((conv.width + blur.width - 2) // conv.stride, -1, -1):
        output = border(cell - back, conv.out, blur)
        if conv.folds:
            output = tl.where(position_of(conv, output, phase) < 0, -1, output)
        outputs += (output,)
    return samples, blurs, outputs


@device_function
def _blur_grad(
    grads: tl.tuple,
    weights: tl.tuple,
    rows: Stack,
    cols: Stack,
    down: tl.constexpr,
    across: tl.constexpr,
) -> tl.tensor:
    """The gradient of the blur that lies `down` and `across` from the first of `grads`."""
    total = tl.full(grads[0][0].shape, 0, grads[0][0].dtype)
    for a in tl.static_range(down % rows.conv.stride, rows.conv.width, rows.conv.stride):
        for b in tl.static_range(across % cols.conv.stride, cols.conv.width, cols.conv.stride):
            value = grads[(down - a) // rows.conv.stride][(across - b) // cols.conv.stride]
            total = tl.fma(value, weights[a * cols.conv.width + b], total)
    return total


@device_function
def _reversed(taps: tl.tuple) -> tl.tuple:
    result = ()
    for k in tl.static_range(len(taps) - 1, -1, -1):
        result += (taps[k],)
    return result


@triton.jit
def depthwise_input_grad_kernel(
    grad: tl.tensor,
    weight: tl.tensor,
    phase: tl.tensor,
    out: tl.tensor,
    tiling: TileArgs,
    rows: Stack,
    cols: Stack,
    cells: tl.tuple,
    leads: tl.tuple,
) -> None:
    """`leads` are the distances from a cell's first output to its first blur."""
    channel, group, row, col, on_map = _tile_of(tiling, cells[0], cells[1])
    weights = _weights_of(weight, tiling, channel, rows.conv.width * cols.conv.width)
    row_taps = _reversed(taps_of(rows.blur, tiling))
    col_taps = _reversed(taps_of(cols.blur, tiling))
    for step in loop(tiling.steps):
        sample, exists = _sample_of(tiling, group, step, on_map)
        row_phase, col_phase = phases_of(phase, sample, rows.conv, cols.conv)
        down, blur_rows, output_rows = _cell_of(rows.conv, rows.blur, row, row_phase)
        across, blur_cols, output_cols = _cell_of(cols.conv, cols.blur, col, col_phase)
        source = planes_of(grad, tiling, sample, channel, rows.conv.out, cols.conv.out)
        grads = read_grid(tiling, source, output_rows, output_cols, rows.conv.mode == ZEROS)
        lines = ()
        for i in tl.static_range(len(blur_rows)):
            blurs, line = (), ()
            for j in tl.static_range(len(blur_cols)):
                value = _blur_grad(grads, weights, rows, cols, i + leads[0], j + leads[1])
                blurs += (zero_outside(value, rows.conv, blur_rows[i], blur_cols[j]),)
            for v in tl.static_range(len(across)):
                line += (correlate(blurs, v, col_taps),)
            lines += (line,)
        target = planes_of(out, tiling, sample, channel, rows.blur.size, cols.blur.size)
        for u in tl.static_range(len(down)):
            for v in tl.static_range(len(across)):
                total = correlate([each[v] for each in lines], u, row_taps)
                write(target, down[u], across[v], exists & ((down[u] | across[v]) >= 0), total)


@plan
def _input_grad(problem: ConvProblem, dtype: torch.dtype) -> Launch:
    cells, leads = [], []
    for conv, blur in zip(problem.conv[:2], problem.blur[:2]):
        pad, stride = conv.pad + blur.pad, conv.stride
        covering = (blur.size - 1 + pad) // stride - (pad - conv.period + 1) // stride + 1
        cells.append(covering if problem.conv.mode == geometry.ZEROS else conv.out)
        leads.append(
            tl.constexpr((conv.width + blur.width - 2) // stride * stride + 1 - blur.width)
        )
    tile, blocks, parts, tiling = _split("depthwise_input_grad", problem, dtype, math.prod(cells))
    arguments = (tiling, *stacks_of(problem, dtype), tuple(cells), tuple(leads))
    return Launch(depthwise_input_grad_kernel, blocks * parts, tile.warps, *arguments)


def input_grad(
    grad: Tensor, weight: Tensor, phase: Tensor | None, out: Tensor, problem: ConvProblem
) -> None:
    _input_grad(problem, grad.dtype)(grad, weight, phase, out)
