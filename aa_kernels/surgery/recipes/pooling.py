"""Recipes that take the stride from each convolution and pool after its activation instead."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..._core.arguments import Filters, pair
from ..._core.geometry import Pair
from ...filters import BINOMIAL_3, box
from ...nn import BlurPool2d, TIPSPool2d
from ...nn.sampled import MaxThenSample2d, SampleThenConv2d
from .._convs import blur_conv_like, blur_options, conv_like, placed_like
from .._plan import Plan
from ._chains import plan_chain
from ._max_pools import blurred_max_pool
from ._resnets import ResNet, find_resnets, is_resnet


def plan_blurpool(
    plan: Plan, *, taps: Filters = BINOMIAL_3, blur_padding_mode: str = "reflect"
) -> dict[str, Any]:
    options = blur_options(taps, "erf", blur_padding_mode)
    settings = {"taps": options["taps"], "blur_padding_mode": blur_padding_mode}
    if plan.only is not None or not any(map(is_resnet, plan.layers.values())):
        plan_chain(plan, options["taps"], blur_padding_mode)
        return settings
    for resnet in find_resnets(plan, "blurpool", taps=options["taps"], mode=blur_padding_mode):
        _move_strides(plan, resnet, lambda conv, stride: blur_conv_like(conv, stride, **options))
        if isinstance(pool := resnet.stem_pool, nn.MaxPool2d):
            plan.convert(pool, blurred_max_pool(pool, taps, "after", blur_padding_mode))
    return settings


def plan_avgpool(plan: Plan) -> dict[str, Any]:
    # Replicating the last row makes this an average pool with ceil_mode.
    options = blur_options(box(2), "erf", "replicate")
    for resnet in find_resnets(plan, "avgpool"):
        _move_strides(plan, resnet, lambda conv, stride: blur_conv_like(conv, stride, **options))
        if isinstance(pool := resnet.stem_pool, nn.MaxPool2d):
            plan.convert(pool, BlurPool2d(stride=pool.stride, pad_mode="replicate", taps=box(2)))
    return {}


def plan_tips(plan: Plan) -> dict[str, Any]:
    def pool_before(conv: nn.Conv2d, stride: Pair) -> nn.Module:
        target = conv_like(SampleThenConv2d, conv, 1)
        target.sampler = TIPSPool2d(conv.in_channels, stride, **placed_like(conv))
        return target

    for resnet in find_resnets(plan, "tips"):
        _move_strides(plan, resnet, pool_before)
        if isinstance(pool := resnet.stem_pool, nn.MaxPool2d):
            source = resnet.stem_convs[-1]
            sampler = TIPSPool2d(source.out_channels, pool.stride, **placed_like(source))
            size, padding = pair("kernel_size", pool.kernel_size), pair("padding", pool.padding)
            plan.convert(pool, MaxThenSample2d(size, padding, sampler, circular=False))
    return {}


def _move_strides(
    plan: Plan, resnet: ResNet, pool_before: Callable[[nn.Conv2d, Pair], nn.Module]
) -> None:
    """Each pool joins the convolution that follows it, so the blocks keep their own forward."""
    for block in resnet.blocks:
        plan.convert(block.conv, conv_like(nn.Conv2d, block.conv, 1))
        plan.convert(block.next_conv, pool_before(block.next_conv, block.stride))
        plan.convert(block.shortcut, pool_before(block.shortcut, block.stride))
        if block.shortcut_pool is not None:
            plan.convert(block.shortcut_pool, nn.Identity())
    if isinstance(conv := resnet.stem_pool, nn.Conv2d):
        plan.convert(conv, pool_before(conv, pair("stride", conv.stride)))
