"""A blur and a dense convolution in one pass, and both gradients, as implicit matrix products.

Triton cannot read a shared tile at shifted offsets, so each weight position blurs its operand anew.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.problems import ConvProblem
from .adjoint import Readers, gather_lines, reader_ranges, readers_of, unless_weightless, weight_in
from .compat import INTERPRETED, convert, device_function, dot, loop
from .conv import (
    Stack,
    Strides,
    exponent_strides,
    finish,
    input_maps,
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
    channel_steps,
    channels_of,
    pixels_of,
    planes_of,
    read,
    steps_for,
    tiling_of,
    write,
    zeros,
)
from .tiles import Tile
from .windows import blur_at, correlate, largest_area, phases_of, position_of, source_of, taps_of


class MatmulArgs(NamedTuple):
    """How to multiply by the weight, as a kernel argument."""

    taps: tl.constexpr  # positions in the weight
    channels_last: tl.constexpr  # its layout
    precision: tl.constexpr


def uses_tf32(dtype: torch.dtype) -> bool:
    """Whether PyTorch's own convolution would round its operands to TF32."""
    settings: Any = torch.backends.cudnn
    return dtype == torch.float32 and bool(settings.conv.fp32_precision == "tf32")


class _Setting(NamedTuple):
    problem: ConvProblem
    dtype: torch.dtype
    weight_channels_last: bool
    tf32: bool

    def tile(self, name: str) -> Tile:
        tile = input_maps(self.problem, self.dtype).tile(name)
        if self.dtype.itemsize > 2 and not (
            self.tf32 or INTERPRETED
        ):  # These keep both operands in registers.
            return tile._replace(channels=16, pixels=min(tile.pixels, 32), products=64)
        return tile

    def arguments(
        self, tile: Tile, in_block: int, out_block: int, steps: int = 1
    ) -> tuple[TileArgs, TileArgs, Stack, Stack, MatmulArgs]:
        problem, dtype = self.problem, self.dtype
        maps, area = input_maps(problem, dtype), largest_area(problem.blur, problem.conv)
        out_maps = maps._replace(channels=problem.out_channels)
        taps = problem.conv.rows.width * problem.conv.cols.width
        product = (taps, self.weight_channels_last or taps == 1, "tf32" if self.tf32 else "ieee")
        rows, cols = stacks_of(problem, dtype)
        return (
            tiling_of(maps, tile._replace(channels=in_block), area, steps),
            tiling_of(out_maps, tile._replace(channels=out_block), area),
            rows,
            cols,
            MatmulArgs(*map(tl.constexpr, product)),
        )


def _setting(problem: ConvProblem, weight: Tensor) -> _Setting:
    return _Setting(problem, weight.dtype, not weight.is_contiguous(), uses_tf32(weight.dtype))


@device_function
def _weight_offsets(
    inputs: TileArgs,
    outputs: TileArgs,
    product: MatmulArgs,
    in_channel: tl.tensor,
    out_channel: tl.tensor,
    tap: tl.tensor,
) -> tl.tuple:
    """The offsets of the weights that join the channels at `tap`, and which of them exist."""
    count = channel_count(inputs)
    if product.channels_last:
        offset = (out_channel.to(tl.int64) * product.taps + tap) * count + in_channel
    else:
        offset = (out_channel.to(tl.int64) * count + in_channel) * product.taps + tap
    return offset, (out_channel < channel_count(outputs)) & (in_channel < count)


@device_function
def _channels_across(tiling: TileArgs, block: tl.tensor) -> tl.tensor:
    return block * tiling.channels + tl.arange(0, tiling.channels)[None, :]


@device_function
def _blurred(
    x: tl.tensor,
    tiling: TileArgs,
    rows: Stack,
    cols: Stack,
    sample: tl.tensor,
    block: tl.tensor,
    position: tl.tuple,
    tap: tl.tensor,
    exists: tl.tensor,
) -> tl.tensor:
    """What the weights at `tap` multiply, for one block of input channels."""
    row = source_of(rows.conv, position[0], tap // cols.conv.width)
    col = source_of(cols.conv, position[1], tap % cols.conv.width)
    planes = planes_of(
        x, tiling, sample, channels_of(tiling, block), rows.blur.size, cols.blur.size
    )
    top, left = tl.maximum(row, 0) * rows.blur.stride, tl.maximum(col, 0) * cols.blur.stride
    value = blur_at(tiling, planes, rows.blur, cols.blur, top, left)
    value = tl.where(planes[1] & exists, zero_outside(value, rows.conv, row, col), 0.0)
    return convert(value, x.dtype.element_ty)


@triton.jit
def dense_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    exponent: tl.tensor,
    phase: tl.tensor,
    out: tl.tensor,
    inputs: TileArgs,
    outputs: TileArgs,
    rows: Stack,
    cols: Stack,
    product: MatmulArgs,
    strides: tl.tuple,
) -> None:
    block, out_block, _ = channel_steps(outputs, tl.program_id(0))
    height, width = rows.conv.out, cols.conv.out
    sample, row, col, exists = pixels_of(outputs, block, outputs.batch, height, width)
    position = positions_of(phase, sample, row, col, rows, cols)
    channel = channels_of(outputs, out_block)
    total = zeros(outputs)
    for tap in loop(product.taps):
        for in_block in loop(channel_blocks(inputs)):
            blurred = _blurred(x, inputs, rows, cols, sample, in_block, position, tap, exists)
            in_channel = _channels_across(inputs, in_block)
            offset, present = _weight_offsets(inputs, outputs, product, in_channel, channel, tap)
            total = dot(tl.load(weight + offset, present, 0.0), blurred, total, product.precision)
    index = (sample, channel, row, col)
    total = finish(
        total, outputs, bias, exponent, strides, index, rows.conv, position, x.dtype.element_ty
    )
    write(planes_of(out, outputs, sample, channel, height, width), row, col, exists, total)


def _programs(problem: ConvProblem, tile: Tile, pixels: int, channels: int) -> int:
    return ceil_div(problem.batch * pixels, tile.pixels) * ceil_div(channels, tile.products)


@plan
def _forward(setting: _Setting, strides: Strides) -> Launch:
    problem, tile = setting.problem, setting.tile("dense")
    pixels = problem.conv.rows.out * problem.conv.cols.out
    programs = _programs(problem, tile, pixels, problem.out_channels)
    arguments = setting.arguments(tile, tile.channels, tile.products)
    return Launch(dense_kernel, programs, tile.warps, *arguments, strides)


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    exponent: Tensor | None,
    phase: Tensor | None,
    out: Tensor,
    problem: ConvProblem,
) -> None:
    launch = _forward(_setting(problem, weight), exponent_strides(exponent))
    launch(x, weight, bias, exponent, phase, out)


@device_function
def _weights_through(
    tiling: TileArgs,
    stack: Stack,
    outputs: tl.tuple,
    phase: tl.tensor,
    tap: tl.tensor,
    index: tl.tensor,
) -> tl.tuple:
    """The weight of sample `index` in the blur that each of `outputs` reads at `tap`."""
    taps = taps_of(stack.blur, tiling)
    weights = ()
    for k in tl.static_range(len(outputs)):
        blur = source_of(stack.conv, position_of(stack.conv, outputs[k], phase), tap)
        weights += (weight_in(stack.blur, tl.where(outputs[k] < 0, -1, blur), 0, index, taps),)
    return weights


@triton.jit
def dense_input_grad_kernel(
    grad: tl.tensor,
    weight: tl.tensor,
    phase: tl.tensor,
    out: tl.tensor,
    inputs: TileArgs,
    outputs: TileArgs,
    rows: Stack,
    cols: Stack,
    product: MatmulArgs,
    row_reach: Readers,
    col_reach: Readers,
) -> None:
    block, in_block, _ = channel_steps(inputs, tl.program_id(0))
    height, width = rows.blur.size, cols.blur.size
    sample, row, col, exists = pixels_of(inputs, block, inputs.batch, height, width)
    row_phase, col_phase = phases_of(phase, sample, rows.conv, cols.conv)
    down, across = readers_of(row_reach, row, row_phase), readers_of(col_reach, col, col_phase)
    channel = channels_of(inputs, in_block)
    total = zeros(inputs)
    for a in loop(rows.conv.width):
        row_weights = _weights_through(inputs, rows, down, row_phase, a, row)
        read_rows = unless_weightless(down, row_weights)
        for b in loop(cols.conv.width):
            col_weights = _weights_through(inputs, cols, across, col_phase, b, col)
            tap = a * cols.conv.width + b
            for out_block in loop(channel_blocks(outputs)):
                out_channel = channels_of(outputs, out_block)
                grads = planes_of(grad, outputs, sample, out_channel, rows.conv.out, cols.conv.out)
                lines = gather_lines(outputs, grads, read_rows, across, col_weights)
                spread = correlate(lines, 0, row_weights)
                spread = convert(tl.where(grads[1], spread, 0.0), grad.dtype.element_ty)
                summed = _channels_across(outputs, out_block)
                offset, present = _weight_offsets(inputs, outputs, product, channel, summed, tap)
                total = dot(
                    tl.load(weight + offset, present, 0.0), spread, total, product.precision
                )
    write(planes_of(out, inputs, sample, channel, height, width), row, col, exists, total)


@plan
def _input_grad(setting: _Setting) -> Launch:
    problem, tile = setting.problem, setting.tile("dense_input_grad")
    pixels = problem.blur.rows.size * problem.blur.cols.size
    programs = _programs(problem, tile, pixels, problem.in_channels)
    arguments = setting.arguments(tile, tile.products, tile.channels)
    reaches = reader_ranges(problem.has_phase, problem.conv, problem.blur)
    return Launch(dense_input_grad_kernel, programs, tile.warps, *arguments, *reaches)


def input_grad(
    grad: Tensor, weight: Tensor, phase: Tensor | None, out: Tensor, problem: ConvProblem
) -> None:
    _input_grad(_setting(problem, weight))(grad, weight, phase, out)


@triton.jit
def dense_weight_grad_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    phase: tl.tensor,
    partial: tl.tensor,
    inputs: TileArgs,
    outputs: TileArgs,
    rows: Stack,
    cols: Stack,
    product: MatmulArgs,
    blocks: tl.tensor,
) -> None:
    """A program sums some `blocks` of pixels, for one weight position and one tile of channels."""
    tap, rest = tl.program_id(0) % product.taps, tl.program_id(0) // product.taps
    out_block, rest = rest % channel_blocks(outputs), rest // channel_blocks(outputs)
    in_block, part = rest % channel_blocks(inputs), rest // channel_blocks(inputs)
    height, width = rows.conv.out, cols.conv.out
    channel = channels_of(outputs, out_block)
    total = tl.full((outputs.channels, inputs.channels), 0, inputs.real)
    for block in loop(part * inputs.steps, tl.minimum((part + 1) * inputs.steps, blocks)):
        sample, row, col, exists = pixels_of(inputs, block, inputs.batch, height, width)
        position = positions_of(phase, sample, row, col, rows, cols)
        blurred = _blurred(x, inputs, rows, cols, sample, in_block, position, tap, exists)
        if rows.conv.folds:
            exists &= (position[0] | position[1]) >= 0
        grads = planes_of(grad, outputs, sample, channel, height, width)
        incoming = read(outputs, grads, tl.where(exists, row, -1), col, True)
        total = dot(convert(incoming, blurred.dtype), tl.trans(blurred), total, product.precision)
    in_channel = _channels_across(inputs, in_block)
    offset, present = _weight_offsets(inputs, outputs, product, in_channel, channel, tap)
    first = part.to(tl.int64) * product.taps * channel_count(inputs) * channel_count(outputs)
    tl.store(partial + first + offset, total, present)


@plan
def _weight_grad(setting: _Setting) -> tuple[int, Launch]:
    problem, tile = setting.problem, setting.tile("dense_weight_grad")
    rows, cols = problem.conv.rows, problem.conv.cols
    blocks = ceil_div(problem.batch * rows.out * cols.out, tile.pixels)
    per_part = rows.width * cols.width * ceil_div(problem.in_channels, tile.channels)
    per_part *= ceil_div(problem.out_channels, tile.products)
    steps = steps_for(tile, blocks * per_part)
    parts = ceil_div(blocks, steps)
    arguments = setting.arguments(tile, tile.channels, tile.products, steps)
    return parts, Launch(dense_weight_grad_kernel, parts * per_part, tile.warps, *arguments, blocks)


def weight_grad(
    grad: Tensor, x: Tensor, phase: Tensor | None, out: Tensor, problem: ConvProblem
) -> None:
    sum_weight_grad(*_weight_grad(_setting(problem, out)), grad, x, phase, out)
