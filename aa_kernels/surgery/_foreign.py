"""Other libraries' anti-aliasing layers, known by name so that none of them is imported."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from ..filters import BINOMIAL_3, binomial
from ..nn import BlurPool1d, BlurPool2d, MaxBlurPool2d
from ._convs import blur_conv_like
from ._plan import CannotConvert, require_unmodified

_PAD_MODES = {"Reflection": "reflect", "Replication": "replicate", "Zero": "zeros"}


class Foreign(NamedTuple):
    """How to read one class of another library."""

    package: str | None  # None for a class that users copy into their own scripts
    name: str
    filter_name: str  # the attribute that holds the filter as a tensor
    translate: Callable[[Any], nn.Module]  # gives our module with the same output
    wraps_conv: bool = False  # Then that module stands for the child `conv`.


def _timm(layer: Any) -> nn.Module:
    mode = getattr(layer, "pad_mode", "reflect")  # Older releases only reflect.
    padding = tuple(layer.padding)
    return BlurPool2d(layer.channels, layer.filt_size, layer.stride, mode, padding=padding)


def _antialiased_cnns(kind: type[BlurPool1d | BlurPool2d]) -> Callable[[Any], nn.Module]:
    def translate(layer: Any) -> nn.Module:
        mode = _PAD_MODES[type(layer.pad).__name__.split("Pad")[0]]
        padding = tuple(layer.pad.padding)
        return kind(layer.channels, layer.filt_size, layer.stride, mode, padding=padding)

    return translate


def _kornia_taps(layer: Any) -> tuple[float, ...]:
    size = layer.kernel_size
    return binomial(size if isinstance(size, int) else size[0])


def _kornia(layer: Any) -> nn.Module:
    return BlurPool2d(stride=layer.stride, pad_mode="zeros", taps=_kornia_taps(layer))


def _kornia_max(layer: Any) -> nn.Module:
    taps = _kornia_taps(layer)
    return MaxBlurPool2d(layer.max_pool_size, taps, layer.stride, padding_mode="zeros")


def _composer(layer: Any) -> nn.Module:
    # Its `padding` attribute has no effect.
    return BlurPool2d(layer.channels or None, 3, layer.stride, "zeros")


def _composer_max(layer: Any) -> nn.Module:
    size, padding = layer.kernel_size, layer.padding
    return MaxBlurPool2d(size, BINOMIAL_3, layer.stride, pool_padding=padding, padding_mode="zeros")


def _composer_conv(layer: Any) -> nn.Module:
    if layer.blur_first:
        return _blur_then_conv(layer)
    return _with_binomial(layer.conv, "after", layer.blur_stride)


def _blur_then_conv(layer: Any) -> nn.Module:
    return _with_binomial(layer.conv, "before", layer.conv.stride)


def _with_binomial(conv: nn.Module, placement: str, stride: Any) -> nn.Module:
    if not isinstance(conv, nn.Conv2d):
        raise CannotConvert(f"it wraps a {type(conv).__name__}")
    require_unmodified(conv, nn.Conv2d)
    return blur_conv_like(conv, stride, taps=BINOMIAL_3, placement=placement)


KNOWN = (
    Foreign("timm", "BlurPool2d", "filt", _timm),
    Foreign("antialiased_cnns", "BlurPool", "filt", _antialiased_cnns(BlurPool2d)),
    Foreign("antialiased_cnns", "BlurPool1D", "filt", _antialiased_cnns(BlurPool1d)),
    Foreign("kornia", "BlurPool2D", "kernel", _kornia),
    Foreign("kornia", "MaxBlurPool2D", "kernel", _kornia_max),
    Foreign("composer", "BlurPool2d", "blur_filter", _composer),
    Foreign("composer", "BlurMaxPool2d", "filt2d", _composer_max),
    Foreign("composer", "BlurConv2d", "blur_filter", _composer_conv, wraps_conv=True),
    Foreign(None, "BlurPoolConv2d", "blur_filter", _blur_then_conv, wraps_conv=True),  # FFCV
)


def identify(layer: nn.Module) -> tuple[Foreign, type] | None:
    """The entry for the class of `layer` or for one of its bases, and that class."""
    for kind in type(layer).__mro__:
        package = kind.__module__.partition(".")[0]
        for foreign in KNOWN:
            if kind.__name__ == foreign.name and foreign.package in (None, package):
                return foreign, kind
    return None
