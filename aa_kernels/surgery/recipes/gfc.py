"""Gaussian Filter Convolution: a blur folded into each strided convolution."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ..._core import arguments as parse
from ...filters import GAUSSIAN_3
from ...nn import BlurConv2d
from ...nn._base import NotScriptable
from ...nn._guard import GuardedConv2d
from .._convs import blur_conv_like, blur_options, downsamples, is_strided, is_strided_conv
from .._foreign import identify
from .._plan import CannotConvert, Plan, require_unmodified
from ._max_pools import blurred_max_pool, require_simple
from ._selection import Selector, select

_BLUR = "_aa_blur"  # A converted max pool keeps its options under this name.


def plan_gfc(
    plan: Plan,
    *,
    taps: Sequence[float] = GAUSSIAN_3,
    placement: str = "before",
    blur_padding_mode: str = "zeros",
    min_channels: int = 16,
    include: Selector | None = None,
    exclude: Selector | None = None,
    max_pool: bool = False,
) -> dict[str, Any]:
    options = blur_options(taps, placement, blur_padding_mode)
    parse.flag("max_pool", max_pool)
    if parse.integer("min_channels", min_channels) < 0:
        raise ValueError(f"min_channels must not be negative, got {min_channels}")
    wrapped = {
        id(child) for layer in plan.layers.values() if identify(layer) for child in layer.children()
    }
    blurred_pools = (layer for layer in plan.layers.values() if _BLUR in vars(layer))
    wrapped |= {id(child) for pool in blurred_pools for child in pool.children()}
    for layer in select(plan.layers, include, exclude):
        if is_strided_conv(layer):
            # A lazy convolution has 0 channels until its first call.
            if 0 < layer.in_channels < min_channels:
                plan.skip(layer, f"it has fewer inputs than min_channels={min_channels}")
            else:
                _blur_conv(plan, layer, options, id(layer) in wrapped)
        elif _BLUR in vars(layer) or (isinstance(layer, nn.MaxPool2d) and is_strided(layer)):
            if max_pool:
                _blur_max_pool(plan, layer, options)
            elif _BLUR not in vars(layer):
                plan.skip(layer, "max_pool is False")
        elif downsamples(layer) and not (_is_antialiased(layer) or id(layer) in wrapped):
            plan.leave(layer, "'gfc' blurs only at convolutions and at nn.MaxPool2d")
    return options


def _is_antialiased(layer: nn.Module) -> bool:
    return isinstance(layer, NotScriptable) or identify(layer) is not None


def _blur_conv(plan: Plan, conv: nn.Module, options: dict[str, Any], is_wrapped: bool) -> None:
    if isinstance(conv, BlurConv2d) and all(getattr(conv, k) == v for k, v in options.items()):
        plan.keep()
    elif is_wrapped or isinstance(conv, GuardedConv2d):
        plan.leave(conv, "it is already anti-aliased in another way")
    elif not isinstance(conv, nn.Conv2d):
        plan.leave(conv, "only 2-D convolutions are converted")
    else:
        try:
            require_unmodified(conv, nn.Conv2d)
            plan.convert(conv, blur_conv_like(conv, conv.stride, **options))
        except CannotConvert as reason:
            plan.leave(conv, reason)


def _blur_max_pool(plan: Plan, layer: nn.Module, options: dict[str, Any]) -> None:
    if vars(layer).get(_BLUR) == options:
        plan.keep()
    elif _BLUR in vars(layer):
        plan.leave(layer, "it is already anti-aliased in another way")
    elif isinstance(layer, nn.MaxPool2d):
        try:
            require_simple(layer)
            target = blurred_max_pool(layer, **options)
            vars(target)[_BLUR] = options
            plan.convert(layer, target)
        except CannotConvert as reason:
            plan.leave(layer, reason)
