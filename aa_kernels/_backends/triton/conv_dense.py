"""A blur and a dense convolution in one pass, as an implicit matrix product.

Triton cannot read a shared tile at shifted offsets, so each weight position blurs its operand anew.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..._core.problems import ConvProblem
from .. import registry
from .compat import INTERPRETED, capability, convert, device_function, dot, loop
from .conv import bias_of, for_any_exponent, raise_to
from .launch import Launch
from .maps import (
    TileArgs,
    batch_spec,
    cells_of,
    channel_blocks,
    channel_count,
    channels_of,
    place_of,
    planes_of,
    read_row,
    tiling_of,
    write,
    zeros,
)
from .windows import (
    AxisArgs,
    axis_args,
    blur_samples,
    patch_of,
    phases_of,
    position_of,
    source_of,
    unrolls,
)


class Stack(NamedTuple):
    """Along one axis, a convolution that slides over a blur."""

    conv: AxisArgs
    blur: AxisArgs


class MatmulArgs(NamedTuple):
    """How to multiply by the weight, as a kernel argument."""

    taps: tl.constexpr  # positions in the weight
    channels_last: tl.constexpr  # its layout
    precision: tl.constexpr


def uses_tf32(dtype: torch.dtype) -> bool:
    """Whether PyTorch's own convolution would round its operands to TF32."""
    settings: Any = torch.backends.cudnn
    return dtype == torch.float32 and settings.conv.fp32_precision == "tf32" and capability() >= 80


def uses_tensor_cores(dtype: torch.dtype) -> bool:
    return uses_tf32(dtype) or (dtype.itemsize == 2 and capability() >= 80)


@device_function
def _weights(
    weight: tl.tensor,
    inputs: TileArgs,
    outputs: TileArgs,
    product: MatmulArgs,
    in_block: tl.tensor,
    out_channel: tl.tensor,
    tap: tl.tensor,
) -> tl.tensor:
    count, in_channel = channel_count(inputs), tl.trans(channels_of(inputs, in_block))
    if product.channels_last:
        offset = (out_channel.to(tl.int64) * product.taps + tap) * count + in_channel
    else:
        offset = (out_channel.to(tl.int64) * count + in_channel) * product.taps + tap
    return tl.load(
        weight + offset, (out_channel < channel_count(outputs)) & (in_channel < count), 0.0
    )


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
    place = place_of(outputs, tl.program_id(0))
    sample, channel = place.group, channels_of(outputs, place.part)
    row_phase, col_phase = phases_of(phase, sample, rows.conv, cols.conv)
    top, left = (
        position_of(rows.conv, place.top, row_phase),
        position_of(cols.conv, place.left, col_phase),
    )
    total = zeros(outputs)
    for tap in loop(product.taps):
        row = source_of(rows.conv, top, tap // cols.conv.width)
        col = source_of(cols.conv, left, tap % cols.conv.width)
        down = patch_of(rows.blur, tl.maximum(row, 0), 0, 1)
        across = patch_of(cols.blur, tl.maximum(col, 0), 0, 1)
        for block in loop(channel_blocks(inputs)):
            in_channel = channels_of(inputs, block)
            source = planes_of(x, inputs, sample, in_channel, rows.blur.size, cols.blur.size)
            samples = [read_row(inputs, source, each, across) for each in down]
            blurred = blur_samples(inputs, samples, rows.blur, cols.blur)[0][0]
            blurred = convert(
                tl.where(source.exists & ((row | col) >= 0), blurred, 0.0), x.dtype.element_ty
            )
            weights = _weights(weight, inputs, outputs, product, block, channel, tap)
            total = dot(weights, blurred, total, product.precision)
    total += bias_of(bias, outputs, channel)
    if rows.conv.folds:
        total = tl.where((top | left) >= 0, total, 0.0)
    index = (sample, channel, place.top, place.left)
    total = raise_to(total, outputs, exponent, strides, index, x.dtype.element_ty)
    target = planes_of(out, outputs, sample, channel, rows.conv.out, cols.conv.out)
    write(outputs, target, (place.top, 0, True), (place.left, 0, True), total)


def forward(problem: ConvProblem) -> registry.Launch | None:
    if problem.groups > 1 or problem.outer or not unrolls(problem.blur):
        return None
    maps, dtype, conv = batch_spec(problem), problem.dtype, problem.conv
    tile, cells = maps.tile("dense"), (cells_of(conv.rows.out), cells_of(conv.cols.out))
    if not (uses_tensor_cores(dtype) or INTERPRETED):  # Both operands then stay in registers.
        tile = tile._replace(channels=16, pixels=min(tile.pixels, 32), products=64)
    inputs = tiling_of(maps, tile, *cells, False)
    out_maps, out_tile = (
        maps._replace(channels=problem.out_channels),
        tile._replace(channels=tile.products),
    )
    outputs = tiling_of(out_maps, out_tile, *cells, False)
    stacks = map(Stack, axis_args(conv, dtype, problem.has_phase), axis_args(problem.blur, dtype))
    taps = conv.rows.width * conv.cols.width
    product = (
        taps,
        problem.weight_channels_last or taps == 1,
        "tf32" if uses_tf32(dtype) else "ieee",
    )
    arguments = inputs, outputs, *stacks, MatmulArgs(*map(tl.constexpr, product))
    return for_any_exponent(
        lambda strides: Launch(dense_kernel, outputs.programs(), tile.warps, *arguments, strides)
    )
