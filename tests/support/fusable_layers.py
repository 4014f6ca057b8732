"""Other libraries' anti-aliasing layers, each for 4 channels."""

import antialiased_cnns
import foreign_layers as foreign
from kornia.filters import BlurPool2D, MaxBlurPool2D
from timm.layers import BlurPool2d as TimmBlurPool
from torch import nn

import aa_kernels as aa

Zhang, Zhang1d = antialiased_cnns.BlurPool, antialiased_cnns.BlurPool1D

LAYERS = {
    "timm": lambda: TimmBlurPool(4),
    "timm-any-channels": lambda: TimmBlurPool(None, 5, 1, "replicate"),
    "timm-even": lambda: TimmBlurPool(4, 4),
    "timm-stride-3": lambda: TimmBlurPool(4, 3, 3, "constant"),
    "zhang": lambda: Zhang(4),
    "zhang-one-tap": lambda: Zhang(4, "zero", 1),
    "zhang-one-tap-offset": lambda: Zhang(4, "zero", 1, pad_off=1),
    "zhang-offset": lambda: Zhang(4, "repl", 7, 3, pad_off=-1),
    "zhang-1d": lambda: nn.Sequential(nn.Flatten(2), Zhang1d(4, filt_size=4)),
    "kornia": lambda: BlurPool2D(3),
    "kornia-even": lambda: BlurPool2D((4, 4), 3),
    "kornia-max": lambda: MaxBlurPool2D(5, 2, 3),
    "composer": lambda: foreign.BlurPool2d(4, (2, 1), padding=0),
    "composer-max": lambda: foreign.BlurMaxPool2d(3, 2, 1),
    "composer-conv": lambda: foreign.BlurConv2d(4, 6, 3, 2, 1),
    "composer-conv-after": lambda: foreign.BlurConv2d(4, 6, 3, 2, "same", blur_first=False),
    "ffcv": lambda: foreign.BlurPoolConv2d(nn.Conv2d(4, 6, 3, 2, 1, groups=2, bias=False)),
    "max-then-timm": lambda: nn.Sequential(nn.MaxPool2d(3, 1, 1), TimmBlurPool(4)),
    "max-then-zhang": lambda: nn.Sequential(nn.MaxPool2d(2, 1, ceil_mode=True), Zhang(4)),
    "max-then-ours": lambda: nn.Sequential(nn.MaxPool2d((2, 3), (1, 1)), aa.nn.BlurPool2d()),
}
