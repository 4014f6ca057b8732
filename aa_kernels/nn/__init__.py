"""The ops as modules. Options are plain attributes, read on every call, as in `torch.nn`."""

from .blur_pool import (
    BlurPool1d,
    BlurPool2d,
    BlurPool3d,
    MaxBlurPool1d,
    MaxBlurPool2d,
    MaxBlurPool3d,
)
from .conv import BlurConv1d, BlurConv2d, BlurConv3d, PolyphaseConv2d
from .lps import LearnablePolyphasePool2d
from .polyphase import PolyphasePool2d, PolyphaseUnpool2d
from .power import LearnablePow
from .tips import TIPSPool2d, tips_losses

__all__ = [
    "BlurConv1d",
    "BlurConv2d",
    "BlurConv3d",
    "BlurPool1d",
    "BlurPool2d",
    "BlurPool3d",
    "LearnablePolyphasePool2d",
    "LearnablePow",
    "MaxBlurPool1d",
    "MaxBlurPool2d",
    "MaxBlurPool3d",
    "PolyphaseConv2d",
    "PolyphasePool2d",
    "PolyphaseUnpool2d",
    "TIPSPool2d",
    "tips_losses",
]
