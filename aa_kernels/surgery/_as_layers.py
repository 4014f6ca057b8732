"""Writes the fixed filters, and the convolutions beside them, as layers of `torch.nn`."""

import copy
import itertools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from .._core import arguments as parse
from .._core.geometry import Separable, Taps
from ..filters import binomial, box
from ..nn._folding import NORM
from ..nn.circular import IDENTITY_TAPS
from ..nn.conv import BlurConv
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


def blur_steps(axes: Separable, channels: int | None, like: Tensor, name: str = "blur") -> Steps:
    """A depthwise convolution with a frozen weight, as timm's layer is, if `channels` is known."""
    rank, lines, stride = len(axes.stride), axes.taps, axes.stride
    before, after = axes.padding[::2], axes.padding[1::2]
    mean = getattr(nn, f"AvgPool{rank}d")
    if _only_samples(axes) and max(stride) == 1:
        return {}
    if axes == ((box(2),) * rank, (2,) * rank, (0, 1) * rank, "replicate"):
        return {name: mean(2, ceil_mode=True)}
    if channels and before == after:
        return {
            name: _filter(lines, stride, channels, like, padding=before, padding_mode=axes.mode)
        }
    widths = [width for side in reversed(list(zip(before, after))) for width in side]
    pad = getattr(nn, f"{_PADS[axes.mode]}Pad{rank}d")(tuple(widths))
    if channels:
        layers = [_filter(lines, stride, channels, like)]
    elif means := _means(lines):
        layers = [*(mean(window, 1) for window in means[:-1]), mean(means[-1], stride)]
    elif rank < 3:  # The channels become one more spatial axis.
        across = _filter((IDENTITY_TAPS, *lines), (1, *stride), 1, like)
        layers = [nn.Unflatten(-rank - 1, (1, -1)), across, nn.Flatten(-rank - 2, -rank - 1)]
    else:
        layers = [_each_channel(_filter(lines, stride, 1, like))]
    return {f"{name}_pad": pad, name: layers[0] if len(layers) == 1 else nn.Sequential(*layers)}


def _each_channel(conv: nn.Module) -> nn.Module:
    """A volume has no axis to spare, so its channels join the batch."""
    graph = fx.Graph()
    x: Any = fx.Proxy(graph.placeholder("x"))
    y = x.tracer.create_proxy("call_module", "conv", (x.flatten(0, -4).unsqueeze(1),), {})
    graph.output(y.squeeze(1).unflatten(0, x.shape[:-3]).node)
    return fx.GraphModule({"conv": conv}, graph)


def _only_samples(axes: Separable) -> bool:
    return set(axes.taps) == {IDENTITY_TAPS} and not any(axes.padding)


def _means(lines: tuple[Taps, ...]) -> list[tuple[int, ...]]:
    """The windows of average pools that in turn apply these filters, if there are any."""
    factors = []
    for taps in lines:
        if taps not in (box(len(taps)), binomial(len(taps))):
            return []
        factors.append([len(taps)] if taps == box(len(taps)) else [2] * (len(taps) - 1))
    return list(itertools.zip_longest(*factors, fillvalue=1))


def _filter(
    lines: tuple[Taps, ...], stride: tuple[int, ...], channels: int, like: Tensor, **options: Any
) -> nn.Module:
    kernel = torch.ones((), dtype=torch.float64, device="cpu")
    for line in lines:
        kernel = kernel[..., None] * kernel.new_tensor(line)
    conv: nn.Module = getattr(nn, f"Conv{len(stride)}d")(
        channels,
        channels,
        tuple(kernel.shape),
        stride,
        groups=channels,
        bias=False,
        device="meta",
        **options,
    )
    conv.weight = _frozen(kernel.to(like).repeat(channels, 1, *[1] * len(stride)))
    return conv


def _frozen(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values.detach(), requires_grad=False)


def max_blur_steps(pool: Any, channels: int | None, like: Tensor) -> Steps:
    axes = parse.axes(pool.rank, pool.taps, pool.stride, pool.padding, pool.padding_mode)
    size, padding = (
        parse.per_axis("", v, pool.rank) for v in (pool.kernel_size, pool.pool_padding)
    )
    maximum = getattr(nn, f"MaxPool{pool.rank}d")
    if _only_samples(axes):
        return {"pool": maximum(size, axes.stride, padding)}
    return {"pool": maximum(size, 1, padding), **blur_steps(axes, channels, like)}


def blur_conv_steps(layer: BlurConv) -> Steps:
    placement, stride = layer.placement, parse.per_axis("stride", layer.own_stride, layer.rank)
    is_unpadded = isinstance(layer.padding, str) or not any(layer.padding)
    is_pointwise = max(layer.kernel_size) == 1 and is_unpadded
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
        axes = parse.axes(layer.rank, layer.taps, step or 1, None, layer.blur_padding_mode)
        return {} if step is None else blur_steps(axes, channels, layer.weight, name)

    return {
        **blur(first, layer.in_channels, "blur"),
        "conv": plain_conv(layer, middle),
        **blur(last, layer.out_channels, "pool"),
        **norm_steps(layer),
    }


def twin_of(layer: Any, kind: type[nn.Module], keeps: Callable[[str], bool]) -> Any:
    """A `kind` with the tensors of `layer`, its pruning or parametrization, and some attributes."""
    twin = object.__new__(with_parametrizations(kind, layer))
    own = {k: v for k, v in vars(layer).items() if keeps(k) or isinstance(v, Tensor)}
    vars(twin).update(own | vars(nn.Module()), training=layer.training)
    twin._parameters = dict(layer._parameters)
    twin._buffers = {k: v for k, v in layer._buffers.items() if not k.startswith((PREFIX, NORM))}
    twin._modules = {k: v for k, v in layer._modules.items() if keeps(k) or k == "parametrizations"}
    twin._non_persistent_buffers_set = copy.copy(layer._non_persistent_buffers_set)
    for table, hooks in hook_tables(layer).items():
        vars(twin)[table].update({k: hook for k, hook in hooks.items() if computes_weight(hook)})
    return twin


def plain_conv(layer: Any, stride: parse.Ints) -> nn.Module:
    rank = len(layer.kernel_size)
    conv = twin_of(layer, getattr(nn, f"Conv{rank}d"), _CONV_OPTIONS.__contains__)
    conv._parameters.pop("exponent", None)
    conv.stride = parse.per_axis("stride", stride, rank)
    if not isinstance(conv.padding, str):  # PyTorch does not update this when `padding` is set.
        sides = reversed(parse.per_axis("padding", conv.padding, rank))
        conv._reversed_padding_repeated_twice = [width for side in sides for width in (side, side)]
    if NORM in layer._buffers:
        if "weight" not in conv._parameters:
            raise CannotConvert("a norm was folded into it, and its weight is now computed")
        weight, bias = layer.parameters_without_norm()
        conv.weight, conv.bias = nn.Parameter(weight, layer.weight.requires_grad), _frozen(bias)
    return conv  # type: ignore[no-any-return]


def norm_steps(layer: Any) -> Steps:
    """The norm that was folded into `layer`, as a layer again."""
    if NORM not in layer._buffers:
        return {}
    (scale, inner), channels = layer._buffers[NORM], layer.out_channels
    norm = getattr(nn, f"Conv{layer.rank}d")(channels, channels, 1, groups=channels, device="meta")
    norm.weight = _frozen(scale.clone().view(norm.weight.shape))
    norm.bias = nn.Parameter(layer.bias - inner, layer.bias.requires_grad)
    return {"norm": norm}


def computes_weight(hook: Any) -> bool:
    """Pruning, `weight_norm` and `spectral_norm` have hooks that belong with the weight."""
    hook = getattr(hook, "hook", hook)
    kinds = (hook, *type(hook).__mro__)
    return any(str(getattr(k, "__module__", "")).startswith("torch.nn.utils.") for k in kinds)
