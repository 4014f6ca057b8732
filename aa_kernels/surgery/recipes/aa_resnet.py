"""The anti-aliased residual networks of Vasconcelos et al."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from ..._core import arguments as parse
from ..._core.arguments import Filters
from ...filters import BINOMIAL_3
from .._convs import blur_conv_like, blur_options, conv_like
from .._plan import Plan, require_unmodified
from ._max_pools import blurred_max_pool
from ._resnets import ResNet, find_resnets, refusing

LOCATIONS = ("conv1", "max_pool", "block_conv", "skip", "other_convs")
ACTIVATIONS: dict[str, type[nn.Module]] = {"swish": nn.SiLU, "gelu": nn.GELU}


def plan_aa_resnet(
    plan: Plan,
    *,
    locations: str | Sequence[str] = ("max_pool", "block_conv", "skip"),
    placement: str | Mapping[str, str] = "after",
    taps: Filters = BINOMIAL_3,
    blur_padding_mode: str = "reflect",
    activation: str | None = None,
    stem_stride: int | None = None,
) -> dict[str, Any]:
    placements = _placements(locations, placement)
    options = blur_options(taps, "after", blur_padding_mode)
    if activation not in (None, *ACTIVATIONS):
        raise ValueError(f"activation must be None, 'swish' or 'gelu', got {activation!r}")
    if stem_stride is not None and parse.integer("stem_stride", stem_stride) < 1:
        raise ValueError(f"stem_stride must be None or positive, got {stem_stride}")
    settings = options | {"placement": placements, "activation": activation}
    for resnet in find_resnets(plan, "aa_resnet", **settings, stem_stride=stem_stride):
        first = resnet.stem_convs[0]
        strides: dict[nn.Module, parse.Ints] = {}
        if stem_stride is not None:
            strides[first] = stem_stride
            plan.convert(first, conv_like(nn.Conv2d, first, stem_stride))
            plan.afterwards(partial(_rescale_features, resnet.trunk, first.stride[0], stem_stride))
        for block in resnet.blocks:
            if block.shortcut_pool is not None and "skip" in placements:
                strides[block.shortcut] = block.stride
                plan.convert(block.shortcut_pool, nn.Identity())
        for layer, location in _locations(resnet).items():
            if location in placements:
                placed: dict[str, Any] = options | {"placement": placements[location]}
                if isinstance(layer, nn.MaxPool2d):
                    plan.convert(layer, blurred_max_pool(layer, **placed))
                    continue
                with refusing(plan, "aa_resnet", layer):
                    require_unmodified(layer, nn.Conv2d)
                stride = strides.get(layer, layer.stride)
                plan.convert(layer, blur_conv_like(layer, stride, **placed))
        if activation is not None:
            _replace_relus(plan, resnet, ACTIVATIONS[activation])
    moved = {location: value for location, value in placements.items() if value != "after"}
    return settings | {
        "locations": (*placements,),
        "placement": moved or "after",
        "stem_stride": stem_stride and int(stem_stride),
    }


def _placements(locations: object, placement: str | Mapping[str, str]) -> dict[str, str]:
    """The placement at each chosen location."""
    chosen = [locations] if isinstance(locations, str) else locations
    if not isinstance(chosen, (tuple, list, set)) or not all(each in LOCATIONS for each in chosen):
        raise ValueError(f"locations must be some of {LOCATIONS}, got {locations!r}")
    given = placement if isinstance(placement, Mapping) else dict.fromkeys(chosen, placement)
    for location, value in given.items():
        if location not in chosen:
            raise ValueError(f"placement names {location!r}, which is not in locations {chosen}")
        parse.check_placement(value)
    return {each: given.get(each, "after") for each in LOCATIONS if each in chosen}


def _locations(resnet: ResNet) -> dict[nn.Conv2d | nn.MaxPool2d, str]:
    found: dict[nn.Conv2d | nn.MaxPool2d, str] = dict.fromkeys(resnet.convs, "other_convs")
    found[resnet.stem_convs[0]] = "conv1"
    if resnet.stem_pool is not None:
        found[resnet.stem_pool] = "max_pool"
    for block in resnet.blocks:
        found |= {block.conv: "block_conv", block.shortcut: "skip"}
    return found


def _replace_relus(plan: Plan, resnet: ResNet, kind: type[nn.Module]) -> None:
    for layer in resnet.layers:
        if type(layer) is nn.ReLU:
            plan.convert(layer, kind())


def _rescale_features(trunk: nn.Module, old_stride: int, new_stride: int) -> None:
    """timm tells detectors and decoders the stride of each feature map."""
    info = getattr(trunk, "feature_info", [])
    for feature in getattr(info, "info", info):
        feature["reduction"] = feature["reduction"] // old_stride * new_stride
