"""Fused anti-aliased downsampling for PyTorch."""

from . import metrics, models, nn, reference, surgery
from ._backends.explaining import explain
from ._backends.registry import use_backend
from ._backends.tuning import autotune
from .filters import binomial, box, gaussian
from .functional import (
    blur_conv1d,
    blur_conv2d,
    blur_conv3d,
    blur_pool1d,
    blur_pool2d,
    blur_pool3d,
    max_blur_pool1d,
    max_blur_pool2d,
    max_blur_pool3d,
    polyphase_conv2d,
    polyphase_pool2d,
    polyphase_unpool2d,
    signed_pow,
)
from .metrics import audit
from .surgery import adapt, antialias, fuse, restore, unfuse

__version__ = "0.2.0"

__all__ = [
    "adapt",
    "antialias",
    "audit",
    "autotune",
    "binomial",
    "blur_conv1d",
    "blur_conv2d",
    "blur_conv3d",
    "blur_pool1d",
    "blur_pool2d",
    "blur_pool3d",
    "box",
    "explain",
    "fuse",
    "gaussian",
    "max_blur_pool1d",
    "max_blur_pool2d",
    "max_blur_pool3d",
    "metrics",
    "models",
    "nn",
    "polyphase_conv2d",
    "polyphase_pool2d",
    "polyphase_unpool2d",
    "reference",
    "restore",
    "signed_pow",
    "surgery",
    "unfuse",
    "use_backend",
]
