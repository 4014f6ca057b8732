"""Addressing 4-D tensors in tiles of [channels, pixels].

Pixels are numbered across rows and samples, so small maps fill a tile too. Index arithmetic is
done once per pixel, on [1, pixels] values, and shared by the channels. In channels_last a thread
moves a 16-byte vector of channels. Otherwise neighbouring threads take neighbouring pixels, and
each handles several channels.
"""

from typing import NamedTuple

import torch
import triton.language as tl

from .compat import convert, device_function
from .launch import ceil_div, index_type, real_type
from .tiles import MIN_PROGRAMS, Tile, tile_for


class BatchSpec(NamedTuple):
    """What the 4-D tensors of a call have in common."""

    batch: int
    channels: int
    dtype: torch.dtype
    channels_last: bool

    def tile(self, name: str, loads: int = 1) -> Tile:
        return tile_for(name, self.channels_last, self.dtype.itemsize, loads)


def batch_spec(x: torch.Tensor, channels_last: bool) -> BatchSpec:
    batch, channels, _, _ = x.shape
    return BatchSpec(batch, channels, x.dtype, channels_last)


class TileArgs(NamedTuple):
    """`BatchSpec` and a `Tile` as a kernel argument."""

    batch: int
    vectors: int  # channels / vector, so that the compiler knows what divides every offset
    steps: int
    vector: tl.constexpr
    channels_last: tl.constexpr
    channels: tl.constexpr  # of a tile
    pixels: tl.constexpr  # of a tile
    index: tl.constexpr
    real: tl.constexpr


def tiling_of(maps: BatchSpec, tile: Tile, area: int, steps: int = 1) -> TileArgs:
    """`area` is that of the call's largest map."""
    vector = 16 // maps.dtype.itemsize
    if maps.channels % vector or not (maps.channels_last or tile.products):
        vector = 1
    index = index_type(maps.batch * maps.channels * area)
    constants = (
        vector,
        maps.channels_last,
        tile.channels,
        tile.pixels,
        index,
        real_type(maps.dtype),
    )
    return TileArgs(maps.batch, maps.channels // vector, steps, *map(tl.constexpr, constants))


def steps_for(tile: Tile, tiles: int) -> int:
    return max(1, min(tile.steps, tiles // MIN_PROGRAMS))


def split_channels(maps: BatchSpec, tile: Tile, pixels: int, area: int) -> tuple[int, TileArgs]:
    """The programs and tiling for `channel_steps`, given the `pixels` of one sample."""
    pixel_blocks = ceil_div(maps.batch * pixels, tile.pixels)
    channel_blocks = ceil_div(maps.channels, tile.channels)
    steps = steps_for(tile, pixel_blocks * channel_blocks)
    return pixel_blocks * ceil_div(channel_blocks, steps), tiling_of(maps, tile, area, steps)


@device_function
def channel_count(tiling: TileArgs) -> tl.tensor:
    return tiling.vectors * tiling.vector


@device_function
def channel_blocks(tiling: TileArgs) -> tl.tensor:
    return (channel_count(tiling) + (tiling.channels - 1)) // tiling.channels


@device_function
def channel_steps(tiling: TileArgs, program: tl.tensor) -> tl.tuple:
    """A program's block of pixels, and the range of channel blocks that it takes in turn."""
    blocks = channel_blocks(tiling)
    parts = (blocks + tiling.steps - 1) // tiling.steps
    first = program % parts * tiling.steps
    return program // parts, first, tl.minimum(first + tiling.steps, blocks)


@device_function
def channels_of(tiling: TileArgs, block: tl.tensor) -> tl.tensor:
    return block * tiling.channels + tl.arange(0, tiling.channels)[:, None]


@device_function
def pixels_of(
    tiling: TileArgs, block: tl.tensor, batch: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tl.tuple:
    """Sample, row, column, and whether the pixel exists. Those past the end repeat the last."""
    pixel = block.to(tiling.index) * tiling.pixels + tl.arange(0, tiling.pixels)[None, :]
    count = batch.to(tiling.index) * height * width
    clamped = tl.minimum(pixel, count - 1)
    line = clamped // width
    sample = line // height
    row, col = line - sample * height, clamped - line * width
    return sample, row.to(tl.int32), col.to(tl.int32), pixel < count


@device_function
def planes_of(
    tensor: tl.tensor,
    tiling: TileArgs,
    sample: tl.tensor,
    channel: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
) -> tl.tuple:
    """The maps of a tile, for `read` and `write`: their corners, which exist, and two strides."""
    channels = channel_count(tiling).to(tiling.index)
    width = width.to(tiling.index)
    if tiling.channels_last:
        corner = tensor + (sample * (height * width * channels) + channel)
        return corner, channel < channels, width * channels, channels
    else:
        # Repeating the last channel spares a mask on each load.
        corner = tensor + (sample * channels + tl.minimum(channel, channels - 1)) * (height * width)
        return corner, channel < channels, width, 1


@device_function
def read_grid(
    tiling: TileArgs,
    planes: tl.tuple,
    rows: tl.tuple,
    cols: tl.tuple,
    padded: tl.constexpr,
    fill: tl.constexpr = 0.0,
) -> tl.tuple:
    """A tile for each row and column, in the type of sums.

    If `padded`, a negative index reads as `fill`. Channels past the last read as anything.
    """
    col_offsets = [col * planes[3] for col in cols]
    if padded:
        col_exists = [col >= 0 for col in cols]
    grid = ()
    for r in tl.static_range(len(rows)):
        row_offset = rows[r] * planes[2]
        if padded:
            row_exists = rows[r] >= 0
            if tiling.channels_last:
                row_exists &= planes[1]
        line = ()
        for c in tl.static_range(len(cols)):
            pointer = planes[0] + (row_offset + col_offsets[c])
            if padded:
                value = tl.load(pointer, row_exists & col_exists[c], fill)
            elif tiling.channels_last:
                value = tl.load(pointer, planes[1])
            else:
                value = tl.load(pointer)
            line += (convert(value, tiling.real),)
        grid += (line,)
    return grid


@device_function
def read(
    tiling: TileArgs, planes: tl.tuple, row: tl.tensor, col: tl.tensor, padded: tl.constexpr
) -> tl.tensor:
    return read_grid(tiling, planes, (row,), (col,), padded)[0][0]


@device_function
def write(
    planes: tl.tuple, row: tl.tensor, col: tl.tensor, exists: tl.tensor, value: tl.tensor
) -> None:
    pointer = planes[0] + (row * planes[2] + col * planes[3])
    tl.store(pointer, convert(value, pointer.dtype.element_ty), planes[1] & exists)


@device_function
def zeros(tiling: TileArgs) -> tl.tensor:
    return tl.full((tiling.channels, tiling.pixels), 0, tiling.real)
