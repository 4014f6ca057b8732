"""Memory layouts and the precision of sums."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .problems import ConvProblem


class Layout(NamedTuple):
    """A dense tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype | None = None  # None stands for that of the op's input.

    @staticmethod
    def contiguous(shape: Sequence[int]) -> "Layout":
        return Layout(tuple(shape), tuple(math.prod(shape[d + 1 :]) for d in range(len(shape))))

    def empty(self, like: Tensor) -> Tensor:
        return like.new_empty_strided(self.shape, self.strides, dtype=self.dtype)

    def view(self, tensor: Tensor) -> Tensor:
        return tensor.as_strided(self.shape, self.strides)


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


def dense_layout(shape: Sequence[int], channels_last: bool) -> Layout:
    if not channels_last:
        return Layout.contiguous(shape)
    batch, channels, *sides = shape
    _, (sample, *spatial, _), _ = Layout.contiguous((batch, *sides, channels))
    return Layout(tuple(shape), (sample, 1, *spatial))


def dense_like(x: Tensor) -> Layout:
    """Without gaps, in the memory order of `x`, which has any rank."""
    return Layout(tuple(x.shape), torch.empty_like(x).stride())


def phase_layout(batch: int) -> Layout:
    return Layout((batch, 2), (2, 1), torch.int64)


def conv_layouts(problem: ConvProblem) -> tuple[Layout, Layout, Layout]:
    """Of the input, the weight and the output."""
    return (
        dense_layout(problem.input_shape, problem.channels_last),
        dense_layout(problem.weight_shape, problem.weight_channels_last),
        dense_layout(problem.output_shape, problem.channels_last),
    )


def conformed(result: Tensor, layout: Layout) -> Tensor:
    """`result` with exactly these strides, and not as a view, which autograd would protect."""
    if not same_order(layout.shape, result.stride(), layout.strides):
        return layout.empty(result).copy_(result)
    is_ready = result.stride() == layout.strides and result._base is None
    return result if is_ready else layout.view(result).detach()


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32
