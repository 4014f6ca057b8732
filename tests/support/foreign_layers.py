"""Stand-ins for Composer's and FFCV's layers, with their names, attributes and behaviour.

Composer pins an old PyTorch, and FFCV's class lives in its training script, not in a package.
"""

import torch
import torch.nn.functional as F
from torch import nn

COMPOSER = "composer.algorithms.blurpool.blurpool_layers"


def binomial_filters(channels):
    line = torch.tensor([0.25, 0.5, 0.25])
    return torch.outer(line, line).repeat(channels, 1, 1, 1)


def smooth(x, filters, stride):
    channels = x.shape[1]
    return F.conv2d(x, filters.expand(channels, 1, 3, 3), None, stride, 1, 1, channels)


class BlurPool2d(nn.Module):
    __module__ = COMPOSER

    def __init__(self, channels=0, stride=2, padding=1):
        super().__init__()
        self.channels, self.stride, self.padding = channels, stride, padding
        self.register_buffer("blur_filter", binomial_filters(channels or 1))

    def forward(self, x):
        return smooth(x, self.blur_filter, self.stride)


class BlurMaxPool2d(nn.Module):
    __module__ = COMPOSER

    def __init__(self, kernel_size, stride, padding=0, dilation=1):
        super().__init__()
        self.kernel_size, self.stride = kernel_size, stride
        self.padding, self.dilation = padding, dilation
        self.register_buffer("filt2d", binomial_filters(1))

    def forward(self, x):
        maxima = F.max_pool2d(x, self.kernel_size, 1, self.padding, self.dilation)
        return smooth(maxima, self.filt2d, self.stride)


class BlurConv2d(nn.Module):
    __module__ = COMPOSER

    def __init__(self, inputs, outputs, kernel_size, stride, padding=0, blur_first=True):
        super().__init__()
        self.blur_first, self.blur_stride = blur_first, 1 if blur_first else stride
        self.conv = nn.Conv2d(inputs, outputs, kernel_size, stride if blur_first else 1, padding)
        self.register_buffer("blur_filter", binomial_filters(inputs if blur_first else outputs))

    def forward(self, x):
        if self.blur_first:
            return self.conv.forward(smooth(x, self.blur_filter, 1))
        return smooth(self.conv.forward(x), self.blur_filter, self.blur_stride)


class BlurPoolConv2d(nn.Module):
    """FFCV's wrapper."""

    def __init__(self, conv):
        super().__init__()
        self.conv = conv
        self.register_buffer("blur_filter", binomial_filters(conv.in_channels))

    def forward(self, x):
        return self.conv.forward(smooth(x, self.blur_filter, 1))
