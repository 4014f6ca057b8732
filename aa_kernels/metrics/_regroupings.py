"""Sees a subsampling that is spelt as reshapes, as in timm's patch merging:

    [N, H, W, C] -> [N, H/2, 2, W/2, 2, C] -> [N, H/2, W/2, 2, 2, C] -> [N, H/2, W/2, 4 C]

Two neighbouring axes are split, and their inner parts then join the channels, or are reduced.
Partitioning into windows starts alike, but the inner parts stay apart from the channels.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ._subsamplings import Subsampling

_RESHAPES = ("view", "reshape", "unflatten", "flatten")
_REDUCTIONS = ("mean", "sum", "amax")


class _Split(NamedTuple):
    source: Tensor
    first: int  # of the two axes
    stride: tuple[int, int]
    order: tuple[int, ...]  # Where each dimension was, right after the split.


class Regroupings:
    def __init__(self) -> None:
        self._splits = WeakIdKeyDictionary()

    def follow(self, name: str, x: Tensor, y: Tensor) -> Subsampling | None:
        split = self._splits.get(x)
        if split is None:
            if name in _RESHAPES and x.dim() in (4, 5) and y.dim() == x.dim() + 2:
                self._notice_split(x, y)
        elif name in ("contiguous", "clone"):
            self._splits[y] = split
        elif name in ("permute", "transpose", "movedim"):
            places = list(zip(x.shape, x.stride()))
            order = (split.order[places.index(place)] for place in zip(y.shape, y.stride()))
            self._splits[y] = split._replace(order=tuple(order))
        elif _drops_inner_parts(name, split, x, y):
            dim = split.first - split.source.dim()
            return Subsampling(split.source, (dim, dim + 1), split.stride, (False, False))
        return None

    def _notice_split(self, x: Tensor, y: Tensor) -> None:
        for first in range(1, x.dim() - 1):
            rows, down, cols, across = y.shape[first : first + 4]
            merged = (*y.shape[:first], rows * down, cols * across, *y.shape[first + 4 :])
            if merged == x.shape and min(rows, down, cols, across) > 1:
                self._splits[y] = _Split(x, first, (down, across), tuple(range(y.dim())))


def _drops_inner_parts(name: str, split: _Split, x: Tensor, y: Tensor) -> bool:
    inner, outer = {split.first + 1, split.first + 3}, {0, split.first, split.first + 2}
    if name in _REDUCTIONS:
        kept = [size for size, was in zip(x.shape, split.order) if was not in inner]
        return list(y.shape) == kept
    if name not in _RESHAPES:
        return False
    groups = ({split.order[dim] for dim in group} for group in _merged(x.shape, y.shape))
    return any(group > inner and not group & outer for group in groups)


def _merged(before: Sequence[int], after: Sequence[int]) -> Iterator[range]:
    """The dimensions of `before` that make up each of `after`."""
    end = 0
    for size in after:
        start = end
        while end < len(before) and math.prod(before[start:end]) < size:
            end += 1
        end += start == end < len(before) and before[end] == 1
        yield range(start, end)
