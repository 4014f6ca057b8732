"""Gaussian Filter Convolution: a blur folded into each strided convolution."""

from functools import partial
from typing import Any

from torch import nn

from ..._core import arguments as parse
from ..._core.arguments import Filters
from ...filters import GAUSSIAN_3
from .._convs import blur_options
from .._plan import Plan
from ._max_pools import blurred_max_pool, require_simple
from ._selection import Selector
from ._sites import (
    OPTIONS,
    blurred_conv,
    check_min_channels,
    convert,
    has_few_inputs,
    is_antialiased,
    is_conv,
    rank_of,
    sites,
)


def plan_gfc(
    plan: Plan,
    *,
    taps: Filters = GAUSSIAN_3,
    placement: str = "before",
    blur_padding_mode: str = "zeros",
    min_channels: int = 16,
    include: Selector | None = None,
    exclude: Selector | None = None,
    max_pool: bool = False,
) -> dict[str, Any]:
    options = blur_options(taps, placement, blur_padding_mode)
    parse.flag("max_pool", max_pool)
    check_min_channels(min_channels)
    for layer in sites(plan, include, exclude):
        if is_conv(layer):
            if not has_few_inputs(plan, layer, layer.in_channels, min_channels):
                own = options | {"taps": _taps_of(layer, options["taps"])}
                convert(plan, layer, own, partial(blurred_conv, layer, own))
        elif OPTIONS in vars(layer) or isinstance(layer, nn.MaxPool2d):
            if max_pool:
                convert(plan, layer, options, partial(_blurred_max_pool, layer, options))
            elif OPTIONS not in vars(layer):
                plan.skip(layer, "max_pool is False")
        elif not is_antialiased(layer):
            plan.leave(layer, "'gfc' blurs only at convolutions and at nn.MaxPool2d; see 'all'")
    return options


def _taps_of(conv: Any, taps: Any) -> Any:
    """A video network strides in time and in space apart, and each blur belongs to one."""
    if rank_of(conv, "Conv") < 3 or parse.is_per_axis(taps):
        return taps
    stride = parse.per_axis("stride", conv.stride, 3)
    return taps if min(stride) > 1 else tuple(taps if step > 1 else None for step in stride)


def _blurred_max_pool(pool: Any, options: dict[str, Any]) -> nn.Module:
    require_simple(pool)
    return blurred_max_pool(pool, **options)
