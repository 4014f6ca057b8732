"""Blur pooling in one, two and three dimensions, alone and after a max filter."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from .._core import arguments as parse
from .._core import checks as check
from .._core.arguments import Filters, Ints
from .._core.geometry import check_mode
from ..filters import BINOMIAL_3, binomial
from ..functional import (
    blur_pool1d,
    blur_pool2d,
    blur_pool3d,
    max_blur_pool1d,
    max_blur_pool2d,
    max_blur_pool3d,
)
from ._base import Device, Stateless


class _BlurPool(Stateless):
    shown = ("channels", "taps", "stride", "padding", "pad_mode")
    rank: ClassVar[int]
    function: ClassVar[Callable[..., Tensor]]

    def __init__(
        self,
        channels: int | None = None,
        filt_size: int = 3,
        stride: Ints = 2,
        pad_mode: str = "reflect",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        taps: Filters | None = None,
        padding: Ints | None = None,
    ) -> None:
        super().__init__()
        self.channels = channels
        self.taps = binomial(filt_size) if taps is None else parse.filters(taps, self.rank)
        self.stride = stride
        self.padding = padding
        self.pad_mode = "zeros" if pad_mode == "constant" else check_mode(pad_mode, "pad_mode")
        check.axes_options(parse.axes(self.rank, self.taps, stride, padding, self.pad_mode))

    @property
    def filt_size(self) -> int:
        return max(map(len, parse.axis_taps(self.taps, self.rank)))

    def forward(self, x: Tensor) -> Tensor:
        return type(self).function(
            x,
            taps=self.taps,
            stride=self.stride,
            padding=self.padding,
            padding_mode=self.pad_mode,
        )


class BlurPool1d(_BlurPool):
    """`blur_pool1d`, with the arguments of `BlurPool2d`."""

    rank = 1
    function = staticmethod(blur_pool1d)


class BlurPool2d(_BlurPool):
    """`blur_pool2d`, with the positional arguments of timm's layer, so it works as `aa_layer=`.

    The filter is `binomial(filt_size)` unless `taps` is given. `pad_mode="constant"` means zeros.
    Any number of channels works, whatever `channels` says.
    """

    rank = 2
    function = staticmethod(blur_pool2d)


class BlurPool3d(_BlurPool):
    """`blur_pool3d`, with the arguments of `BlurPool2d`."""

    rank = 3
    function = staticmethod(blur_pool3d)


class _MaxBlurPool(Stateless):
    shown = ("kernel_size", "taps", "stride", "pool_padding", "padding", "padding_mode")
    rank: ClassVar[int]
    function: ClassVar[Callable[..., Tensor]]

    def __init__(
        self,
        kernel_size: Ints = 2,
        taps: Filters = BINOMIAL_3,
        stride: Ints = 2,
        *,
        pool_padding: Ints = 0,
        padding: Ints | None = None,
        padding_mode: str = "reflect",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.taps = parse.filters(taps, self.rank)
        self.stride = stride
        self.pool_padding = pool_padding
        self.padding = padding
        self.padding_mode = padding_mode
        for pool in parse.column_pools(self.rank, kernel_size, pool_padding):
            check.pool_options(pool)
        check.axes_options(parse.axes(self.rank, self.taps, stride, padding, padding_mode))

    def forward(self, x: Tensor) -> Tensor:
        return type(self).function(
            x,
            kernel_size=self.kernel_size,
            taps=self.taps,
            stride=self.stride,
            pool_padding=self.pool_padding,
            padding=self.padding,
            padding_mode=self.padding_mode,
        )


class MaxBlurPool1d(_MaxBlurPool):
    """`max_blur_pool1d`: a max pool at stride 1, and then a blur pool."""

    rank = 1
    function = staticmethod(max_blur_pool1d)


class MaxBlurPool2d(_MaxBlurPool):
    """`max_blur_pool2d`: a max pool at stride 1, and then a blur pool."""

    rank = 2
    function = staticmethod(max_blur_pool2d)


class MaxBlurPool3d(_MaxBlurPool):
    """`max_blur_pool3d`: a max pool at stride 1, and then a blur pool."""

    rank = 3
    function = staticmethod(max_blur_pool3d)
