"""A blur around an existing max pool, in the four placements of `blur_conv2d`."""

from torch import nn

from ..._core.arguments import Filters, Ints, pair
from ...nn import BlurPool2d, MaxBlurPool2d
from ...nn.circular import IDENTITY_TAPS
from ...nn.sampled import BlurThenMax2d
from .._plan import CannotConvert, require_unmodified


def require_simple(pool: nn.MaxPool2d) -> None:
    require_unmodified(pool, nn.MaxPool2d)
    if pair("dilation", pool.dilation) != (1, 1) or pool.return_indices or pool.ceil_mode:
        raise CannotConvert("it dilates, returns indices or has ceil_mode")


def blurred_max_pool(
    pool: nn.MaxPool2d, taps: Filters, placement: str, blur_padding_mode: str
) -> nn.Module:
    def maximum(taps_after: Filters, stride: Ints) -> MaxBlurPool2d:
        options = {"pool_padding": pool.padding, "padding_mode": blur_padding_mode}
        return MaxBlurPool2d(pool.kernel_size, taps_after, stride, **options)  # type: ignore[arg-type]

    if placement == "after":
        return maximum(taps, pool.stride)
    first, second = (pool.stride, 1) if placement == "erf" else (1, pool.stride)
    return BlurThenMax2d(
        BlurPool2d(stride=first, pad_mode=blur_padding_mode, taps=taps),
        maximum(taps if placement == "both" else IDENTITY_TAPS, second),
        strided=0 if placement == "erf" else 1,
    )
