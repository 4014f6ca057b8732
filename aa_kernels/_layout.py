"""Memory layouts and the precision of sums."""

from collections.abc import Sequence

import torch
from torch import Tensor


def is_channels_last(x: Tensor) -> bool:
    """Whether channels are the innermost dimension of 4-D `x`, which may be a slice.

    Strides of size-1 dimensions are ignored: compilers do not preserve them.
    """
    _, channels, height, width = x.shape
    _, channel_stride, row_stride, col_stride = x.stride()
    if channels == 1 or channel_stride == 0:
        return False
    if width != 1:
        return bool(channel_stride < col_stride)
    return bool(height != 1 and channel_stride < row_stride)


def is_channels_last_3d(x: Tensor) -> bool:
    """`is_channels_last` for 5-D `x`."""
    shape, strides = x.shape, x.stride()
    if shape[1] != 1 and strides[1] != 0:
        for dim in (4, 3, 2):
            if shape[dim] != 1:
                return bool(strides[1] < strides[dim])
    return False


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def dense(x: Tensor, channels_last: bool) -> Tensor:
    """`x` without gaps in the given layout; a copy only if it is not so already."""
    return x.contiguous(memory_format=torch.channels_last) if channels_last else x.contiguous()


def empty_maps(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    _, channels, height, width = shape
    area = height * width
    if channels_last:
        return like.new_empty_strided(shape, (area * channels, 1, width * channels, channels))
    return like.new_empty_strided(shape, (area * channels, area, width, 1))


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32
