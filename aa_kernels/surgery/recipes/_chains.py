"""BlurPool for networks with no strided shortcut: VGG, DenseNet, MobileNetV2 and AlexNet."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ...nn import BlurPool2d
from .._convs import conv_like
from .._plan import CannotConvert, Plan, require_unmodified
from ._max_pools import blurred_max_pool, require_simple
from ._sites import OTHER_WAY, is_antialiased, sites

NEEDS = "a ResNet of torchvision or timm, or a VGG, DenseNet, MobileNetV2 or AlexNet"
IMAGE_CHANNELS = 4


def plan_chain(plan: Plan, taps: Any, mode: str) -> None:
    """The convolution that reads the image keeps a stride of 2, as in the paper."""
    chains = [list(_steps(layer)) for layer in plan.layers.values()]
    found = list(sites(plan, None, None))
    refusal = (
        f"method 'blurpool' needs {NEEDS}, and {type(plan.layers['']).__name__} holds none; "
        "'gfc' and 'all' work on any model"
    )
    if all(_is_stem(layer) and layer.stride == (2, 2) for layer in found):
        raise ValueError(refusal)
    for layer in found:
        try:
            _plan_site(plan, layer, chains, taps, mode)
        except CannotConvert as reason:
            raise ValueError(
                f"{refusal}. It cannot convert {plan.label(layer)}: {reason}"
            ) from None


def _plan_site(
    plan: Plan, layer: nn.Module, chains: list[list[nn.Module]], taps: Any, mode: str
) -> None:
    if is_antialiased(layer):
        if (getattr(layer, "taps", None), _mode_of(layer)) != (taps, mode):
            raise CannotConvert(OTHER_WAY)
        plan.keep()
    elif isinstance(layer, nn.MaxPool2d):
        require_simple(layer)
        plan.convert(layer, blurred_max_pool(layer, taps, "after", mode))
    elif isinstance(layer, nn.AvgPool2d):
        require_unmodified(layer, nn.AvgPool2d)
        plan.convert(layer, BlurPool2d(stride=layer.stride, pad_mode=mode, taps=taps))
    elif not isinstance(layer, nn.Conv2d):
        raise CannotConvert("it is no 2-D convolution or pool")
    elif not _is_stem(layer) or min(layer.stride) > 2:
        _pool_after_activation(plan, layer, chains, taps, mode)


def _is_stem(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv2d) and layer.in_channels <= IMAGE_CHANNELS


def _mode_of(layer: nn.Module) -> Any:
    return getattr(layer, "pad_mode", None) or getattr(layer, "padding_mode", None)


def _pool_after_activation(
    plan: Plan, conv: nn.Conv2d, chains: list[list[nn.Module]], taps: Any, mode: str
) -> None:
    require_unmodified(conv, nn.Conv2d)
    kept = 2 if _is_stem(conv) else 1
    if any(step % kept for step in conv.stride):
        raise CannotConvert("its stride must be even, to keep a stride of 2")
    pool = BlurPool2d(
        conv.out_channels, 3, tuple(step // kept for step in conv.stride), mode, taps=taps
    )
    after = max(
        (chain[chain.index(conv) + 1 :] for chain in chains if conv in chain), key=len, default=[]
    )
    last = next((layer for layer in after if not isinstance(layer, nn.BatchNorm2d)), None)
    if type(last) is nn.Identity and not plan.is_shared(last):
        plan.convert(last, pool)
    elif _is_activation(last) and last is not None and not plan.is_shared(last):
        plan.convert(last, nn.Sequential(_copy(last), pool))
    else:
        raise CannotConvert("no activation of its own follows it")
    plan.convert(conv, conv_like(nn.Conv2d, conv, kept))


def _steps(module: nn.Module) -> Iterator[Any]:
    """The layers that `module` is known to run in turn."""
    if type(module).__module__.startswith("timm.") and hasattr(module, "conv_dw"):
        yield from (module._modules.get(name) for name in ("conv_dw", "aa"))
    elif type(module).forward is nn.Sequential.forward:
        for child in module._modules.values():
            yield from _steps(child) if isinstance(child, nn.Sequential) else [child]


def _is_activation(layer: nn.Module | None) -> bool:
    is_of_torch = type(layer).__module__ == nn.ReLU.__module__
    return layer is not None and is_of_torch and not list(layer.parameters())


def _copy(activation: nn.Module) -> nn.Module:
    twin = object.__new__(type(activation))
    vars(twin).update(vars(activation) | vars(nn.Module()))
    return twin
