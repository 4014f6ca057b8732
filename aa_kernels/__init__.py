"""Fused anti-aliased downsampling for PyTorch."""

from . import reference
from ._backends import use_backend
from .filters import binomial, box, gaussian
from .functional import (
    blur_conv2d,
    blur_pool2d,
    max_blur_pool2d,
    polyphase_conv2d,
    polyphase_pool2d,
    polyphase_unpool2d,
    signed_pow,
)

__version__ = "0.1.0"

__all__ = [
    "binomial",
    "blur_conv2d",
    "blur_pool2d",
    "box",
    "gaussian",
    "max_blur_pool2d",
    "polyphase_conv2d",
    "polyphase_pool2d",
    "polyphase_unpool2d",
    "reference",
    "signed_pow",
    "use_backend",
]
