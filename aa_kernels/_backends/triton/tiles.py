"""Every tile size. They come from reading the machine code, and have not been timed on a GPU."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .compat import INTERPRETED
from .launch import forget_plans


class Tile(NamedTuple):
    """What one program works on. All but `steps` and `run` are powers of two."""

    channels: int  # for 2-byte elements; see `tile_for`
    pixels: int
    warps: int = 4
    steps: int = 1  # tiles that a program takes in turn, to share its index arithmetic or weights
    run: int = 1  # vertically adjacent outputs that share loads; the blur and its transpose only
    products: int = 0  # channels of the result of a matrix product


# By kernel: the tile for contiguous tensors, then the one for channels_last.
TILES: dict[str, tuple[Tile, Tile]] = {
    "blur": (Tile(4, 128, steps=8), Tile(64, 16, steps=4)),
    "blur_stride_1": (Tile(2, 128, steps=16, run=4), Tile(64, 16, steps=4, run=4)),
    "blur_transpose": (Tile(2, 128, steps=32, run=4), Tile(64, 16, steps=4, run=4)),
    "max_blur": (Tile(2, 128, steps=16), Tile(64, 16, steps=4)),
    "max_blur_backward": (Tile(2, 128, steps=16), Tile(32, 32, steps=8)),
    "norms": (Tile(8, 64, steps=8), Tile(64, 16, steps=8)),
    "blurred_norms": (Tile(4, 64, steps=16), Tile(32, 16, steps=8)),
    "long_window": (Tile(8, 128), Tile(64, 16)),
    "depthwise": (Tile(2, 128, steps=8), Tile(32, 16, steps=8)),
    "depthwise_input_grad": (Tile(2, 128, steps=8), Tile(32, 16, steps=8)),
    "depthwise_weight_grad": (Tile(2, 128, steps=32), Tile(32, 16, steps=64)),
    "dense": (Tile(16, 64, 8, products=128), Tile(32, 64, 8, products=128)),
    "dense_input_grad": (Tile(16, 32, 8, products=128), Tile(32, 64, 8, products=128)),
    "dense_weight_grad": (
        Tile(64, 32, 8, steps=64, products=128),
        Tile(64, 32, 8, steps=64, products=128),
    ),
    # The power sees no layout: a tile holds `channels * pixels` elements, however shaped.
    "power": (Tile(8, 256), Tile(8, 256)),
    "power_backward": (Tile(8, 128, steps=16), Tile(8, 128, steps=16)),
}

# Programs take fewer steps than their tile allows until the grid is about this large.
MIN_PROGRAMS = 1024

if INTERPRETED:  # Its time goes into each operation, nearly whatever the size.
    TILES = {
        name: (Tile(32, 256, steps=first.steps, run=first.run, products=first.products and 32),) * 2
        for name, (first, _) in TILES.items()
    }


def tile_for(name: str, channels_last: bool, itemsize: int, loads: int = 1) -> Tile:
    """The table's tile, with fewer channels for wide elements or many `loads` for each pixel."""
    tile = TILES[name][channels_last]
    if tile.products:
        return tile
    # A channels_last thread moves one vector whatever the dtype. No thread may spill.
    shrink = itemsize // 2 if channels_last else 2 if itemsize == 8 else 1
    shrink *= 1 if loads <= 25 else 2 if loads <= 49 else 4
    return tile._replace(channels=max(1, tile.channels // shrink))


@contextlib.contextmanager
def override(tiles: Mapping[str, Tile]) -> Iterator[None]:
    """Use `tiles` for the named kernels in both layouts. For tuning and tests; not thread-safe."""
    previous = {name: TILES[name] for name in tiles}
    TILES.update({name: (tile, tile) for name, tile in tiles.items()})
    forget_plans()
    try:
        yield
    finally:
        TILES.update(previous)
        forget_plans()
