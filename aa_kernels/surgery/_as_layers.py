"""Writes the fixed filters, and the convolutions beside them, as layers of `torch.nn`."""

import copy
import functools
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._core import arguments as parse
from .._core.geometry import Axes
from ..filters import binomial, box
from ..nn import BlurConv2d, MaxBlurPool2d
from ..nn._folding import NORM
from ..nn.circular import IDENTITY_TAPS
from ._plan import CannotConvert, hook_tables, with_parametrizations
from ._record import PREFIX

Steps = dict[str, nn.Module]

_PADS = {
    "zeros": "Zero",
    "reflect": "Reflection",
    "replicate": "Replication",
    "circular": "Circular",
}
_CONV_OPTIONS = frozenset(vars(nn.Conv2d(1, 1, 1, device="meta")))


def chain(steps: Steps) -> nn.Sequential:
    return nn.Sequential(OrderedDict(steps))


def blur_steps(axes: Axes, channels: int | None, like: Tensor, name: str = "blur") -> Steps:
    """A depthwise convolution with a frozen weight, as timm's layer is, if `channels` is known."""
    rank, taps, stride = len(axes.stride), axes.taps, axes.stride
    before, after = axes.padding[::2], axes.padding[1::2]
    mean = getattr(nn, f"AvgPool{rank}d")
    if taps == IDENTITY_TAPS and not any(axes.padding) and max(stride) == 1:
        return {}
    if (taps, axes.mode, set(stride), set(before), set(after)) == (
        box(2),
        "replicate",
        {2},
        {0},
        {1},
    ):
        return {name: mean(2, ceil_mode=True)}
    if channels and before == after:
        return {name: _filter(taps, stride, channels, like, padding=before, padding_mode=axes.mode)}
    widths = [width for side in reversed(list(zip(before, after))) for width in side]
    pad = getattr(nn, f"{_PADS[axes.mode]}Pad{rank}d")(tuple(widths))
    if channels:
        layers = [_filter(taps, stride, channels, like)]
    elif taps == box(len(taps)):
        layers = [mean(len(taps), stride)]
    elif taps == binomial(len(taps)):
        layers = [*(mean(2, 1) for _ in taps[2:]), mean(2, stride)]
    elif rank < 3:  # The channels become one more spatial axis.
        across = _filter(taps, (1, *stride), 1, like, blurred=rank)
        layers = [nn.Unflatten(-rank - 1, (1, -1)), across, nn.Flatten(-rank - 2, -rank - 1)]
    else:
        raise CannotConvert("its filter needs a channel count; set the layer's `channels`")
    return {f"{name}_pad": pad, name: layers[0] if len(layers) == 1 else nn.Sequential(*layers)}


def _filter(
    taps: tuple[float, ...],
    stride: tuple[int, ...],
    channels: int,
    like: Tensor,
    blurred: int | None = None,
    **options: Any,
) -> nn.Module:
    """Filters the last `blurred` axes, by default all."""
    line = torch.tensor(taps, dtype=torch.float64, device="cpu")
    kernel = functools.reduce(
        lambda k, _: k[..., None] * line, range(1, blurred or len(stride)), line
    )
    size = (1,) * (len(stride) - kernel.dim()) + kernel.shape
    kind = getattr(nn, f"Conv{len(stride)}d")
    conv: nn.Module = kind(
        channels, channels, size, stride, groups=channels, bias=False, device="meta", **options
    )
    conv.weight = _frozen(kernel.to(like).repeat(channels, 1, *[1] * len(stride)))
    return conv


def _frozen(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values.detach(), requires_grad=False)


def max_blur_steps(pool: MaxBlurPool2d, channels: int | None, like: Tensor) -> Steps:
    axes = parse.axes(2, pool.taps, pool.stride, pool.padding, pool.padding_mode)
    size, padding = parse.pool(pool.kernel_size, pool.pool_padding)
    if axes.taps == IDENTITY_TAPS and not any(axes.padding):
        return {"pool": nn.MaxPool2d(size, axes.stride, padding)}
    return {"pool": nn.MaxPool2d(size, 1, padding), **blur_steps(axes, channels, like)}


def blur_conv_steps(layer: BlurConv2d) -> Steps:
    placement, stride = layer.placement, parse.pair("stride", layer.own_stride)
    is_pointwise = layer.kernel_size == (1, 1) and layer.padding in ((0, 0), "same", "valid")
    if is_pointwise and layer.taps != IDENTITY_TAPS:
        # The two commute, so only the samples that are kept need be blurred and convolved.
        commutes = layer.bias is None or layer.after_bias() == "nothing"
        placement = (
            "erf" if placement == "before" or (placement == "after" and commutes) else placement
        )
    strides: dict[str, tuple[Any, Any, Any]] = {
        "before": (1, stride, None),
        "after": (None, 1, stride),
        "both": (1, 1, stride),
        "erf": (stride, 1, None),
    }
    first, middle, last = strides[placement]

    def blur(step: Any, channels: int, name: str) -> Steps:
        axes = parse.axes(2, layer.taps, step or 1, None, layer.blur_padding_mode)
        return {} if step is None else blur_steps(axes, channels, layer.weight, name)

    return {
        **blur(first, layer.in_channels, "blur"),
        "conv": plain_conv(layer, middle),
        **blur(last, layer.out_channels, "pool"),
        **norm_steps(layer),
    }


def plain_conv(layer: Any, stride: parse.Ints) -> nn.Conv2d:
    """An `nn.Conv2d` with the parameters of `layer`, and with its pruning or parametrization."""
    conv = nn.Conv2d.__new__(with_parametrizations(nn.Conv2d, layer))
    own = {k: v for k, v in vars(layer).items() if k in _CONV_OPTIONS or isinstance(v, Tensor)}
    vars(conv).update(own | vars(nn.Module()), training=layer.training)
    conv._parameters = {k: v for k, v in layer._parameters.items() if k != "exponent"}
    conv._buffers = {k: v for k, v in layer._buffers.items() if not k.startswith((PREFIX, NORM))}
    conv._non_persistent_buffers_set = copy.copy(layer._non_persistent_buffers_set)
    if parametrize.is_parametrized(layer):
        conv._modules["parametrizations"] = layer.parametrizations
    for table, hooks in hook_tables(layer).items():
        vars(conv)[table].update({k: hook for k, hook in hooks.items() if computes_weight(hook)})
    conv.stride = parse.pair("stride", stride)
    if not isinstance(conv.padding, str):  # PyTorch does not update this when `padding` is set.
        conv._reversed_padding_repeated_twice = list(parse.widths(conv.padding))
    if NORM in layer._buffers:
        if "weight" not in conv._parameters:
            raise CannotConvert("a norm was folded into it, and its weight is now computed")
        weight, bias = layer.parameters_without_norm()
        conv.weight, conv.bias = nn.Parameter(weight, layer.weight.requires_grad), _frozen(bias)
    return conv


def norm_steps(layer: Any) -> Steps:
    """The norm that was folded into `layer`, as a layer again."""
    if NORM not in layer._buffers:
        return {}
    (scale, inner), channels = layer._buffers[NORM], layer.out_channels
    norm = nn.Conv2d(channels, channels, 1, groups=channels, device="meta")
    norm.weight = _frozen(scale.clone().view(-1, 1, 1, 1))
    norm.bias = nn.Parameter(layer.bias - inner, layer.bias.requires_grad)
    return {"norm": norm}


def computes_weight(hook: Any) -> bool:
    """Pruning, `weight_norm` and `spectral_norm` have hooks that belong with the weight."""
    hook = getattr(hook, "hook", hook)
    kinds = (hook, *type(hook).__mro__)
    return any(str(getattr(k, "__module__", "")).startswith("torch.nn.utils.") for k in kinds)
