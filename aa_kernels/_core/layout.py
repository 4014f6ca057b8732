"""Memory layouts and the precision of sums."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def is_channels_last(x: Tensor) -> bool:
    """Whether channels are the innermost dimension of batched `x`, which may be a slice.

    Strides of size-1 dimensions are ignored: compilers do not preserve them.
    """
    shape, strides = x.shape, x.stride()
    if shape[1] != 1 and strides[1] != 0:
        for dim in range(len(shape) - 1, 1, -1):
            if shape[dim] != 1:
                return bool(strides[1] < strides[dim])
    return False


def same_order(shape: Sequence[int], first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether two sets of strides put every element of `shape` in the same place."""
    return first == second or all(n == 1 or a == b for n, a, b in zip(shape, first, second))


def dense_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    _, channels, *sides = shape
    pixel, area = channels if channels_last else 1, math.prod(sides)
    spatial = [pixel * math.prod(sides[dim + 1 :]) for dim in range(len(sides))]
    return channels * area, 1 if channels_last else area, *spatial


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def dense(x: Tensor, channels_last: bool) -> Tensor:
    """`x` without gaps in the given layout; a copy only if it is not so already."""
    return x.contiguous(memory_format=torch.channels_last) if channels_last else x.contiguous()


def dense_in_own_layout(x: Tensor) -> Tensor:
    return dense(x, is_channels_last(x))


def empty_maps(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """Spells out `dense_strides`, which would take longer than the allocation."""
    _, channels, height, width = shape
    area = height * width
    if channels_last:
        return like.new_empty_strided(shape, (area * channels, 1, width * channels, channels))
    return like.new_empty_strided(shape, (area * channels, area, width, 1))


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32
