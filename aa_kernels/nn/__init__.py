"""The ops as modules. Options are plain attributes, read on every call, as in `torch.nn`."""

from .blur_pool import BlurPool1d, BlurPool2d, BlurPool3d, MaxBlurPool2d
from .conv import BlurConv2d, PolyphaseConv2d
from .polyphase import PolyphasePool2d, PolyphaseUnpool2d
from .power import LearnablePow

__all__ = [
    "BlurConv2d",
    "BlurPool1d",
    "BlurPool2d",
    "BlurPool3d",
    "LearnablePow",
    "MaxBlurPool2d",
    "PolyphaseConv2d",
    "PolyphasePool2d",
    "PolyphaseUnpool2d",
]
