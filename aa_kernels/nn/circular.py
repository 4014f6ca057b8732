"""Circular padding in one pass, which unlike `F.pad` keeps the layout and takes any width."""

from typing import Any

import torch
import torch.fx
import torch.nn.functional as F
from torch import Tensor

from .. import _ops as ops
from .._core import arguments as parse
from .._core.arguments import Ints
from .._core.capture import is_capturing
from .._core.geometry import NO_BLUR
from ..functional import blur_conv2d, blur_pool2d
from ._base import NotScriptable

IDENTITY_TAPS = (1.0,)


def wrap_around(x: Tensor, padding: Ints) -> Tensor:
    return blur_pool2d(x, IDENTITY_TAPS, 1, padding=padding, padding_mode="circular")


class CircularConv2d(NotScriptable, torch.nn.Conv2d):
    """`nn.Conv2d` with `padding_mode="circular"` and padding given as numbers."""

    def forward(self, input: Tensor) -> Tensor:
        return convolve_circularly(self, input, self.weight, self.bias, self.stride)


def convolve_circularly(
    conv: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Ints
) -> Tensor:
    """With the padding, dilation and groups of `conv`."""
    return _convolve(x, weight, bias, stride, conv.padding, conv.dilation, int(conv.groups))


@torch.fx.wrap
def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
) -> Tensor:
    maps, weight, bias = parse.conv_tensors(x, weight, bias)
    geometry = stride, padding, dilation, groups
    if maps.element_size() > 2:
        y = blur_conv2d(maps, weight, bias, *geometry, taps=IDENTITY_TAPS, padding_mode="circular")
    elif not maps.is_cpu or is_capturing(maps):
        y = F.conv2d(wrap_around(maps, padding), weight, bias, stride, 0, dilation, groups)
    else:
        # Our Winograd tiles round each position differently, and half precision would amplify
        # that into a loss of shift invariance. With a phase, the kernels do without them.
        phase = maps.new_zeros((maps.shape[0], 2), dtype=torch.int64)
        y = ops.blur_conv((maps, weight, bias, None, phase), geometry, None, _circular_conv2d)
    return parse.unbatch(y, x)


def _circular_conv2d(tensors: Any, *geometry: Any) -> ops.ConvOptions:
    conv = parse.conv(parse.kernel_size(tensors[1]), *geometry, "circular")  # type: ignore[call-arg]
    return ops.ConvOptions(NO_BLUR, conv, NO_BLUR)
