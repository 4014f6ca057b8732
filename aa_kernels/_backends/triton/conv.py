"""What the one-pass convolutions share."""

import functools
from collections.abc import Callable
from typing import Any

import triton.language as tl
from torch import Tensor

from .. import registry
from .compat import convert, device_function
from .launch import Launch
from .maps import TileArgs, channel_count
from .power import log_magnitude, signed_power


def for_any_exponent(plan: Callable[[tuple[int, ...]], Launch]) -> registry.Launch:
    """A forward kernel also takes the strides of its exponent, which the problem leaves open."""
    plan = functools.cache(plan)

    def launch(x: Tensor, weight: Tensor, bias: Any, exponent: Any, *others: Any) -> None:
        plan((0, 0, 0, 0) if exponent is None else exponent.stride())(
            x, weight, bias, exponent, *others
        )

    return launch


@device_function
def bias_of(bias: tl.tensor, tiling: TileArgs, channel: tl.tensor) -> tl.tensor:
    if bias is None:
        return tl.full((), 0, tiling.real)
    else:
        return convert(tl.load(bias + channel, channel < channel_count(tiling)), tiling.real)


@device_function
def raise_to(
    total: tl.tensor,
    tiling: TileArgs,
    exponent: tl.tensor,
    strides: tl.tuple,
    index: tl.tuple,
    stored: tl.constexpr,
) -> tl.tensor:
    """`index` is sample, channel, row and column."""
    if exponent is not None:
        for dim in tl.static_range(4):
            exponent += index[dim].to(tl.int64) * strides[dim]
        power = tl.load(exponent, index[1] < channel_count(tiling))
        total = signed_power(total, power, log_magnitude(total, stored))
    return total
