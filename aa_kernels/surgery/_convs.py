"""Our convolutions with the geometry of existing ones."""

from typing import Any, TypeGuard

from torch import nn

from .._arguments import Ints, pair
from ..nn import BlurConv2d


def blur_conv_like(conv: Any, stride: Ints, **options: Any) -> BlurConv2d:
    """On the meta device, which takes no memory and draws no random numbers."""
    target = BlurConv2d(
        conv.in_channels,
        conv.out_channels,
        conv.kernel_size,
        1,
        conv.padding,
        conv.dilation,
        conv.groups,
        conv.bias is not None,
        conv.padding_mode,
        "meta",
        **options,
    )
    target.stride = pair("stride", stride)  # The constructor refuses it with padding="same".
    return target


def is_strided_conv(layer: nn.Module) -> TypeGuard[nn.Conv1d | nn.Conv2d | nn.Conv3d]:
    if not isinstance(layer, (nn.Conv1d, nn.Conv2d, nn.Conv3d)):
        return False
    stride: Ints = layer.stride
    return (stride if isinstance(stride, int) else max(stride)) > 1
