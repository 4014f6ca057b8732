"""Finds where the ResNets of torchvision and timm subsample, without importing either."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from ..._core.arguments import pair
from ..._core.geometry import Pair
from .._convs import downsamples, is_strided
from .._plan import CannotConvert, Plan, changes, require_unmodified
from ._max_pools import require_simple

_RECIPE = "_aa_recipe"
# The children that each kind of block calls, in order. The last one follows the sum.
_BLOCKS = {
    "torchvision.models.resnet.BasicBlock": "conv1 bn1 relu conv2 bn2 relu",
    "torchvision.models.resnet.Bottleneck": "conv1 bn1 relu conv2 bn2 relu conv3 bn3 relu",
    "timm.models.resnet.BasicBlock": "conv1 bn1 drop_block act1 aa conv2 bn2 se drop_path act2",
    "timm.models.resnet.Bottleneck": (
        "conv1 bn1 act1 conv2 bn2 drop_block act2 aa conv3 bn3 se drop_path act3"
    ),
}


class StridedBlock(NamedTuple):
    """A residual block that subsamples."""

    module: nn.Module
    calls: tuple[str, ...]  # as in _BLOCKS
    conv_name: str  # the strided convolution of the main path
    next_name: str  # the convolution after it
    shortcut: nn.Conv2d
    shortcut_pool: nn.AvgPool2d | None  # Where there is one, it has the shortcut's stride.

    @property
    def conv(self) -> nn.Conv2d:
        return getattr(self.module, self.conv_name)  # type: ignore[no-any-return]

    @property
    def next_conv(self) -> nn.Conv2d:
        return getattr(self.module, self.next_name)  # type: ignore[no-any-return]

    @property
    def stride(self) -> Pair:
        return pair("stride", self.conv.stride)


class ResNet(NamedTuple):
    """The stem and the stages of one ResNet."""

    trunk: nn.Module
    layers: list[nn.Module]  # all that they hold
    stem_convs: list[nn.Conv2d]  # before the pool; several in a deep stem
    stem_pool: nn.MaxPool2d | nn.Conv2d | None  # timm can put a convolution in its place.
    blocks: list[StridedBlock]
    convs: list[nn.Conv2d]  # those of the stem, the main paths and the shortcuts, not of attention


def is_resnet(module: nn.Module) -> bool:
    return "conv1" in module._modules and "layer1" in module._modules


def find_resnets(plan: Plan, method: str, **options: object) -> list[ResNet]:
    """The ResNets in the model that this recipe has yet to convert.

    Raises `ValueError` if there are none at all, or if one has a layer that is not understood.
    """
    recipe = f"{method!r} with {options}" if options else repr(method)
    trunks = [each for each in plan.layers.values() if is_resnet(each)]
    if not trunks:
        raise ValueError(
            f"method {method!r} needs a ResNet of torchvision or timm, and "
            f"{type(plan.layers['']).__name__} holds none; 'gfc' and 'all' work on any model"
        )
    resnets, inside = [], set()
    for trunk in trunks:
        inside |= set(_layers(trunk))
        with refusing(plan, method, trunk):
            if vars(trunk).get(_RECIPE, recipe) != recipe:
                raise CannotConvert(f"it is already anti-aliased by {vars(trunk)[_RECIPE]}")
        if _RECIPE not in vars(trunk):
            resnets.append(_read(plan, method, trunk))
            plan.afterwards(functools.partial(_note_recipe, trunk, recipe))
        else:
            plan.keep()
    for layer in plan.layers.values():
        if layer not in inside and downsamples(layer):
            plan.leave(layer, "it is not in the stem or the stages of a ResNet")
    return resnets


@contextlib.contextmanager
def refusing(plan: Plan, method: str, layer: nn.Module) -> Iterator[None]:
    """Turns `CannotConvert` into an error: the paths of a ResNet must all change, or none."""
    try:
        yield
    except CannotConvert as reason:
        raise ValueError(
            f"method {method!r} cannot convert {plan.label(layer)}: {reason}"
        ) from None


def require_size_kept(layer: nn.Conv2d | nn.MaxPool2d) -> Pair:
    """The padding of a layer that would keep the size of a map at stride 1."""
    sizes = zip(pair("kernel_size", layer.kernel_size), pair("dilation", layer.dilation))
    rows, cols = ((size - 1) * spacing for size, spacing in sizes)
    centred = rows // 2, cols // 2
    named = {"same": centred, "valid": (0, 0)}
    padding = layer.padding
    given = named[padding] if isinstance(padding, str) else pair("padding", padding)
    if rows % 2 or cols % 2 or given != centred:
        raise CannotConvert("it needs a kernel of odd size, padded by half of that size")
    return centred


def _note_recipe(trunk: nn.Module, recipe: str) -> None:
    if changes(trunk):
        vars(trunk)[_RECIPE] = recipe


def _layers(trunk: nn.Module) -> list[nn.Module]:
    names = r"conv1|bn1|relu|act1|maxpool|layer\d+"
    parts = [child for name, child in trunk.named_children() if re.fullmatch(names, name)]
    return list(dict.fromkeys(layer for part in parts for layer in part.modules()))


def _read(plan: Plan, method: str, trunk: nn.Module) -> ResNet:
    layers = _layers(trunk)
    for layer in layers:
        with refusing(plan, method, layer):
            if type(layer).__module__.startswith("aa_kernels.") or "Blur" in type(layer).__name__:
                raise CannotConvert("it is already anti-aliased in another way")
    blocks = []
    for name, stage in trunk.named_children():
        if re.fullmatch(r"layer\d+", name) and not isinstance(stage, nn.Identity):
            for module in stage.children() if isinstance(stage, nn.Sequential) else [stage]:
                with refusing(plan, method, module):
                    blocks += _strided_block(module)
    stem_convs = _convs(trunk.get_submodule("conv1"))
    pools = dict(trunk.named_children()).get("maxpool", nn.Identity()).modules()
    stem_pool = next(
        (p for p in pools if isinstance(p, (nn.MaxPool2d, nn.Conv2d)) and is_strided(p)), None
    )
    with refusing(plan, method, trunk):
        if not stem_convs:
            raise CannotConvert("its conv1 holds no nn.Conv2d")
    known: set[nn.Module | None] = {*stem_convs[:1], stem_pool}
    for block in blocks:
        known |= {block.conv, block.next_conv, block.shortcut, block.shortcut_pool}
    for layer in layers:
        with refusing(plan, method, layer):
            if layer not in known and is_strided(layer):
                raise CannotConvert("a ResNet has no strided layer of this kind in this place")
            if layer in known:
                _require_usual(layer)
    return ResNet(trunk, layers, stem_convs, stem_pool, blocks, _path_convs(layers))


def _path_convs(layers: list[nn.Module]) -> list[nn.Conv2d]:
    gates = (layer._modules.get("se") for layer in layers)
    attention = {conv for gate in gates if gate is not None for conv in _convs(gate)}
    return [layer for layer in layers if isinstance(layer, nn.Conv2d) and layer not in attention]


def _require_usual(layer: nn.Module) -> None:
    if isinstance(layer, nn.MaxPool2d):
        require_simple(layer)
    else:
        require_unmodified(layer, nn.Conv2d if isinstance(layer, nn.Conv2d) else nn.AvgPool2d)


def _strided_block(module: nn.Module) -> list[StridedBlock]:
    """The block, or nothing if it keeps the size of its input."""
    kinds = {f"{kind.__module__}.{kind.__name__}": kind for kind in type(module).__mro__}
    name = next((name for name in kinds if name in _BLOCKS), None)
    if name is None:
        raise CannotConvert(
            f"{next(iter(kinds))} is not the BasicBlock or Bottleneck of torchvision or timm"
        )
    require_unmodified(module, kinds[name])
    calls = tuple(_BLOCKS[name].split())
    convs = {call: getattr(module, call) for call in calls if call.startswith("conv")}
    if not all(isinstance(conv, nn.Conv2d) for conv in convs.values()):
        raise CannotConvert(f"each of {', '.join(convs)} must be an nn.Conv2d")
    names = list(convs)
    strided = [index for index, conv in enumerate(convs.values()) if is_strided(conv)]
    if not strided:
        if is_strided(getattr(module, "aa", nn.Identity())):
            raise CannotConvert("it is already anti-aliased in another way")
        return []
    if len(strided) > 1 or strided[0] == len(names) - 1:
        raise CannotConvert("only one convolution may have a stride, and not the last")
    conv_name, next_name = names[strided[0] : strided[0] + 2]
    require_size_kept(convs[conv_name])
    shortcut = _shortcut(getattr(module, "downsample", None), convs[conv_name].stride)
    return [StridedBlock(module, calls, conv_name, next_name, *shortcut)]


def _shortcut(path: nn.Module | None, stride: Pair) -> tuple[nn.Conv2d, nn.AvgPool2d | None]:
    steps = list(path) if isinstance(path, nn.Sequential) else [path]
    pool = steps.pop(0) if steps and isinstance(steps[0], nn.AvgPool2d) else None
    if steps and isinstance(conv := steps[0], nn.Conv2d):
        if isinstance(pool, nn.AvgPool2d):
            if pair("stride", pool.stride) == stride and not is_strided(conv):
                return conv, pool
        elif pair("stride", conv.stride) == pair("stride", stride):
            require_size_kept(conv)
            return conv, None
    raise CannotConvert(
        "its downsample must start with a convolution, or with an average pool and then a "
        "convolution, and have the stride of the main path"
    )


def _convs(module: nn.Module) -> list[nn.Conv2d]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]
