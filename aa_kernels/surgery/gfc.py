"""Gaussian Filter Convolution: a blur folded into each strided convolution."""

from collections.abc import Sequence

from torch import nn

from .. import _arguments as parse
from ..filters import GAUSSIAN_3
from ..nn import BlurConv2d, PolyphaseConv2d
from ._convs import blur_conv_like, is_strided_conv
from ._foreign import identify
from ._plan import CannotConvert, Plan, require_plain
from ._selection import Selector, select

_OPTIONS = ("taps", "placement", "blur_padding_mode")


def plan_gfc(
    plan: Plan,
    *,
    taps: Sequence[float] = GAUSSIAN_3,
    placement: str = "before",
    blur_padding_mode: str = "zeros",
    min_channels: int = 16,
    include: Selector | None = None,
    exclude: Selector | None = None,
) -> None:
    # Building one layer checks the options even where no convolution matches.
    sample = BlurConv2d(
        1, 1, 1, device="meta", taps=taps, placement=placement, blur_padding_mode=blur_padding_mode
    )
    options = {name: getattr(sample, name) for name in _OPTIONS}
    if parse.integer("min_channels", min_channels) < 0:
        raise ValueError(f"min_channels must not be negative, got {min_channels}")
    wrapped = {
        id(child) for layer in plan.layers.values() if identify(layer) for child in layer.children()
    }
    for conv in select(plan.layers, include, exclude):
        # A lazy convolution has 0 channels until its first call.
        if not is_strided_conv(conv) or 0 < conv.in_channels < min_channels:
            continue
        if isinstance(conv, BlurConv2d) and all(getattr(conv, k) == v for k, v in options.items()):
            plan.keep()
        elif isinstance(conv, (BlurConv2d, PolyphaseConv2d)) or id(conv) in wrapped:
            plan.leave(conv, "it is already anti-aliased in another way")
        elif not isinstance(conv, nn.Conv2d):
            plan.leave(conv, "only 2-D convolutions are converted")
        else:
            try:
                require_plain(conv, nn.Conv2d)
                plan.convert(conv, blur_conv_like(conv, conv.stride, **options))
            except CannotConvert as reason:
                plan.leave(conv, reason)
