"""Keeps polyphase sampling shift-equivariant on maps that the stride does not divide.

A circular map of odd size has no two components that swap under a shift: some pair of samples
must be neighbours. Rolling the strongest row and column to the middle first puts that seam in a
place that moves with the content.
"""

from collections.abc import Callable

import torch
import torch.fx
from torch import Tensor

from .._core import checks as check
from .._core.capture import is_capturing
from .._core.geometry import Pair
from .._core.layout import is_channels_last
from .._plain import border, pixel_norms, take, widen


def centred(subsample: Callable[[Tensor], Tensor], x: Tensor, stride: Pair) -> Tensor:
    """`subsample(x)`, between a roll and its inverse where `stride` does not divide a size."""
    offsets = _offsets(x, stride)
    return _roll(subsample(_roll(x, offsets, (1, 1))), offsets, (-stride[0], -stride[1]))


@torch.fx.wrap
def _offsets(x: Tensor, stride: Pair) -> Tensor | None:
    """[N, 2]: how far each sample's strongest row and column lie past the middle."""
    if not isinstance(x, torch.fx.Proxy):
        check.floating("x", x)
    sizes = x.shape[-2], x.shape[-1]
    is_fixed = not is_capturing(x) or all(isinstance(size, int) for size in sizes)
    if is_fixed and all(size == 1 or size % step == 0 for size, step in zip(sizes, stride)):
        return None
    if not isinstance(x, torch.fx.Proxy) and x.dim() == 3:
        return _offsets(x[None], stride)
    energy = pixel_norms(widen(x.detach()), 2)
    offsets = []
    for line, size, step in zip((energy.sum(-1), energy.sum(-2)), sizes, stride):
        strongest = line.argmax(-1)
        # A factor rather than a branch, so that a graph holds for odd and even sizes.
        is_uneven = (strongest.new_zeros([]) + size % step).clamp(max=1)
        offsets.append((strongest - size // 2) * is_uneven)
    return torch.stack(offsets, 1)


@torch.fx.wrap
def _roll(x: Tensor, offsets: Tensor | None, divisors: Pair) -> Tensor:
    """Rolls each sample towards the origin by its `offsets // divisors`."""
    if offsets is None:
        return x
    if not isinstance(x, torch.fx.Proxy) and x.dim() == 3:
        return _roll(x[None], offsets, divisors)[0]
    channels, height, width = x.shape[1], x.shape[2], x.shape[3]
    shifts = (offsets[:, axis, None] for axis in (0, 1))
    rows, cols = (
        border(torch.arange(size, device=x.device) + (o if by == 1 else o // by), size, "circular")
        for o, size, by in zip(shifts, (height, width), divisors)
    )
    if is_capturing(x):
        return take(x, rows, cols)
    pixels = (rows[:, :, None] * width + cols[:, None, :]).flatten(1)
    if is_channels_last(x):
        index = pixels[:, :, None].expand(-1, -1, channels)
        rolled = x.permute(0, 2, 3, 1).flatten(1, 2).gather(1, index)
        return rolled.transpose(1, 2).view(x.shape)
    return x.flatten(2).gather(2, pixels[:, None].expand(-1, channels, -1)).view(x.shape)
