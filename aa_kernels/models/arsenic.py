"""ArsenicNet and ArsenicNetPlus, on timm's pre-activation ResNets."""

from collections import OrderedDict
from typing import Any

from torch import nn

from .._core import arguments as parse
from .._core.arguments import Ints
from .._core.geometry import Pair
from ..nn import LearnablePow
from .layers import DepthwiseAntialias, InstanceBatchNorm, MultiAttention

DEPTHS = (50, 101)
FULL_STRIDE = 32


def arsenicnet(
    depth: int = 50, num_classes: int = 1000, input_size: Ints = 224, *, in_channels: int = 3
) -> nn.Module:
    """A pre-activation ResNet with multi-attention, instance-batch normalisation, and a depthwise
    anti-aliasing block before each subsampling.

    `depth` is 50 or 101. `input_size` is an int or `(rows, cols)`; up to 32 pixels, the stem has
    no max pool.
    """
    size = _checked_size(depth, num_classes, input_size, in_channels)
    try:
        import timm
    except ImportError as error:
        raise ImportError('ArsenicNet needs timm: pip install "aa_kernels[models]"') from error
    model: Any = timm.create_model(
        f"resnetv2_{depth}", num_classes=num_classes, in_chans=in_channels
    )
    stem = model.stem
    pooled = _stride(size) == FULL_STRIDE
    stem.pool = _antialiased(stem.conv.out_channels, pool=stem.pool) if pooled else nn.Identity()
    stem.conv = _antialiased(in_channels, conv=stem.conv)
    for number, stage in enumerate(model.stages, 1):
        for block in stage.blocks:
            if number < 4:  # As in IBN-Net, the last stage keeps all of its batch statistics.
                norm = InstanceBatchNorm(block.conv1.out_channels)
                block.norm2 = _chain(norm=norm, act=nn.ReLU(inplace=True))
            attention = MultiAttention(block.conv3.out_channels)
            block.conv3 = _chain(conv=block.conv3, attention=attention)
        if number > 1:
            first, shortcut = stage.blocks[0], stage.blocks[0].downsample
            first.conv2 = _antialiased(first.conv2.in_channels, conv=first.conv2)
            shortcut.conv = _antialiased(shortcut.conv.in_channels, conv=shortcut.conv)
    return model  # type: ignore[no-any-return]


def arsenicnet_plus(
    depth: int = 50, num_classes: int = 1000, input_size: Ints = 224, *, in_channels: int = 3
) -> nn.Module:
    """`arsenicnet` with the pseudo high-frequency residual at the end of its last block's branch.

    That has an exponent for each position, so the model takes images of `input_size`.
    """
    model = arsenicnet(depth, num_classes, input_size, in_channels=in_channels)
    size = parse.pair("input_size", input_size)
    shape = [-(-length // _stride(size)) for length in size]
    last_block = model.get_submodule("stages.3.blocks.2")
    last_block.get_submodule("conv3").add_module("power", LearnablePow(shape, residual=True))
    return model


def _checked_size(depth: int, num_classes: int, input_size: Ints, in_channels: int) -> Pair:
    if parse.integer("depth", depth) not in DEPTHS:
        raise ValueError(f"depth must be one of {DEPTHS}, got {depth}")
    for name, count in (("num_classes", num_classes), ("in_channels", in_channels)):
        if parse.integer(name, count) < 1:
            raise ValueError(f"{name} must be positive, got {count}")
    size = parse.pair("input_size", input_size)
    if min(size) <= FULL_STRIDE // 2:
        raise ValueError(f"input_size must be above {FULL_STRIDE // 2}, got {input_size!r}")
    return size


def _stride(size: Pair) -> int:
    """Small images skip the max pool, so that the last stage has more than one position."""
    return FULL_STRIDE if max(size) > FULL_STRIDE else FULL_STRIDE // 2


def _antialiased(channels: int, **subsampling: nn.Module) -> nn.Sequential:
    return _chain(antialias=DepthwiseAntialias(channels), **subsampling)


def _chain(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))
