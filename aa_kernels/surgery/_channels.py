"""How many channels reach each pool. Ours take any number, but `nn.Conv2d` must be told."""

from torch import nn

from ..nn._base import Stateless
from ._plan import Plan
from .recipes._resnets import is_resnet

_KEEP_CHANNELS = ("activation", "dropout", "pooling", "padding")  # modules of torch.nn


def input_channels(plan: Plan) -> dict[nn.Module, int]:
    """What a layer was told, or else what those before it give, where their order is known."""
    found: dict[nn.Module, int] = {}

    def follow(layer: nn.Module | None, channels: int | None) -> int | None:
        if layer is None or plan.is_shared(layer):
            return channels if _keeps_channels(layer) else None
        if isinstance(layer, Stateless):
            if channels := channels or getattr(layer, "channels", None):
                found[layer] = channels
            return channels
        if type(layer).forward is nn.Sequential.forward:
            for child in layer._modules.values():
                channels = follow(child, channels)
            return channels
        if channels:
            found[layer] = channels
        if isinstance(layer, (nn.Conv1d, nn.Conv2d, nn.Conv3d)):
            return layer.out_channels
        if isinstance(layer, (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)):
            return layer.num_features
        return channels if _keeps_channels(layer) else None

    for layer in reversed(plan.layers.values()):  # A container knows more than its children.
        follow(layer, None)
        if is_resnet(layer):
            follow(layer._modules.get("maxpool"), follow(layer._modules["conv1"], None))
    return found


def _keeps_channels(layer: nn.Module | None) -> bool:
    if isinstance(layer, (nn.GLU, nn.MultiheadAttention)):
        return False
    family = type(layer).__module__.removeprefix("torch.nn.modules.")
    return isinstance(layer, nn.Identity) or family in _KEEP_CHANNELS
