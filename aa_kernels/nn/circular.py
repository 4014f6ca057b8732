"""Circular padding in one pass, which unlike `F.pad` keeps the layout and takes any width."""

from typing import Any

import torch
import torch.fx
import torch.nn.functional as F
from torch import Tensor

from .. import _ops as ops
from .._backends.registry import requested_backend
from .._core import arguments as parse
from .._core.arguments import Ints
from .._core.capture import is_capturing
from .._core.geometry import NO_BLUR
from ..functional import blur_conv2d, blur_pool2d
from ._base import NotScriptable
from ._replay import replay

IDENTITY_TAPS = (1.0,)


def wrap_around(x: Tensor, padding: Ints) -> Tensor:
    options = {"taps": IDENTITY_TAPS, "stride": 1, "padding": padding}
    return replay(blur_pool2d, x, **options, padding_mode="circular")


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
    x, weight, bias = parse.autocast(x, weight, bias)
    if x.element_size() == 2:
        # Our Winograd tiles round each position differently, and half precision would amplify
        # that into a loss of shift invariance. With a phase, the CPU kernels do without them.
        if not x.is_cpu or is_capturing(x):
            return F.conv2d(wrap_around(x, padding), weight, bias, stride, 0, dilation, groups)
        maps = parse.batch(x)
        conv = parse.conv(parse.kernel_size(weight), stride, padding, dilation, groups, "circular")
        tensors = maps, weight, bias, None, maps.new_zeros((maps.shape[0], 2), dtype=torch.int64)
        return parse.unbatch(
            ops.blur_conv(*tensors, NO_BLUR, conv, NO_BLUR, requested_backend()), x
        )
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options = {"taps": IDENTITY_TAPS, "padding_mode": "circular"}
    return replay(blur_conv2d, x, weight, bias, **geometry, **options)
