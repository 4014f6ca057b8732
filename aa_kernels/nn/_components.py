"""Weighted sums of polyphase components, for the learnt kinds of pooling."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Proxy

from .._core.arguments import Filters
from .._core.capture import record
from .._core.geometry import Pair
from ..functional import polyphase_pool2d


def components(x: Tensor, stride: Pair, taps: Filters | None, mode: str) -> list[Tensor]:
    """Every component that `polyphase_pool2d` could choose, in row-major order."""
    parts, ones = [], x.new_ones(x.shape[:-3], dtype=torch.int64)
    for row, col in itertools.product(range(stride[0]), range(stride[1])):
        phase = torch.stack((row * ones, col * ones), -1)
        parts.append(polyphase_pool2d(x, stride, taps=taps, phase=phase, padding_mode=mode)[0])
    return parts


def mix(parts: Sequence[Tensor], weights: Tensor) -> Tensor:
    """The sum of `parts` under `weights`, which is [N, C or 1, len(parts)]."""
    factors = weights.to(parts[0].dtype)[..., None, None]
    y = parts[0] * factors[..., 0, :, :]
    for index, part in enumerate(parts[1:], 1):
        y = y + part * factors[..., index, :, :]
    return y


def follow(x: Tensor, choice: Tensor, stride: Pair, taps: Filters | None) -> Tensor:
    """Circular subsampling at a phase, [N, 2], or under a weight per component, [N, components]."""
    if isinstance(x, Proxy):
        return record(follow, locals())
    if choice.is_floating_point():
        return mix(components(x, stride, taps, "circular"), choice.unsqueeze(-2))
    return polyphase_pool2d(x, stride, taps=taps, phase=choice)[0]
