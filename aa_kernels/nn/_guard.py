"""Guards a layer that passes for a plain convolution, but does more than convolve.

Tools take such a layer's weight, stride and padding, and believe that they hold all of it. None
can do without the stride, so the ints in `layer.stride` know their layer, and notice their use:

    type(layer)(16, 4, layer.kernel_size, layer.stride)     gets the layer's blur too (LoRA)
    F.conv2d(x, delta, stride=layer.stride) in a forward    raises
    packing the weight for int8 or oneDNN                   raises
    nn.AvgPool2d(layer.stride), layer.stride == (2, 2)      as with any int

`surgery/_rebuilds.py` watches for a new convolution that takes a converted layer's place.
"""

import traceback
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._core.arguments import Ints, per_axis
from .._core.checks import UNFUSE_FIRST
from ._base import NotScriptable


class Traced(int):
    """An int that was read from a layer."""

    layer: "weakref.ref[GuardedConv]"

    def __new__(cls, value: int, layer: "GuardedConv") -> "Traced":
        self = super().__new__(cls, value)
        self.layer = weakref.ref(layer)
        return self

    def __deepcopy__(self, memo: object) -> "Traced":
        return self

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


class Stride(Traced):
    """One axis of a layer's stride. It still guards after the layer itself has been dropped."""

    def __init__(self, value: int, layer: "GuardedConv") -> None:
        self.kind, self.kernel_size = type(layer).__name__, layer.kernel_size

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        strides: list[Stride] = []
        args, options = _untraced(args, strides), _untraced(kwargs or {}, strides)
        if _drops_the_layer(function.__name__, [*args, *options.values()], strides[0].kernel_size):
            refuse(strides[0].kind, f"{function.__name__} was given its stride")
        return function(*args, **options)


def refuse(kind: str, cause: str) -> NoReturn:
    raise RuntimeError(
        f"a {kind} is being used as a plain convolution, which would change the model's outputs: "
        f"{cause}. To use this tool, {UNFUSE_FIRST}. If a plain convolution is what you mean, "
        "give it the stride as plain ints, tuple(map(int, layer.stride))"
    )


def source_of(stride: Any) -> "GuardedConv | None":
    """The layer from which `stride` was read, if any."""
    first = stride[0] if isinstance(stride, (tuple, list)) and stride else stride
    return first.layer() if isinstance(first, Traced) else None


class GuardedConv(NotScriptable):
    """Goes before a convolution of `torch.nn` among a class's bases.

    Subclasses read `own_stride` and `own_groups`, which are plain ints.
    """

    rank: ClassVar[int] = 2
    in_channels: int
    out_channels: int
    kernel_size: tuple[int, ...]
    weight: Tensor
    bias: Tensor | None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls)
        given = dict(zip(("in_channels", "out_channels", "kernel_size", "stride"), args)) | kwargs
        source = source_of(given.get("stride"))
        if type(source) is cls and given.get("kernel_size") is source.kernel_size:
            self._copy_from(source, kwargs)
        return self

    def _copy_from(self, source: Any, options: dict[str, Any]) -> None:
        """Prepares a layer that is being built with the kernel size and stride of `source`."""
        refuse(type(self).__name__, "it is being copied for other weights, as by LoRA")

    # Each is stored twice, since Dynamo in torch 2.11 takes `__dict__["stride"]` for the property.
    _stride: Any
    _groups: Any

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_stride": state["stride"], "_groups": state["groups"]})  # type: ignore[no-untyped-call]

    @property
    def own_stride(self) -> Any:
        return self._stride

    @property
    def own_groups(self) -> Any:
        return self._groups

    def _set_stride(self, stride: Any) -> None:
        vars(self).update(stride=stride, _stride=stride)

    @property
    def stride(self) -> tuple[int, ...]:
        steps = per_axis("stride", self.own_stride, self.rank)
        return steps if is_dynamo_compiling() else tuple(Stride(step, self) for step in steps)

    @stride.setter
    def stride(self, stride: Ints) -> None:
        self._set_stride(per_axis("stride", stride, self.rank))

    @property
    def groups(self) -> int:
        return int(self.own_groups) if is_dynamo_compiling() else Traced(self.own_groups, self)

    @groups.setter
    def groups(self, groups: int) -> None:
        vars(self).update(groups=int(groups), _groups=int(groups))


def _untraced(value: Any, strides: list[Stride]) -> Any:
    if isinstance(value, Stride):
        strides.append(value)
        return int(value)
    if isinstance(value, dict):
        return {name: _untraced(item, strides) for name, item in value.items()}
    if type(value) in (tuple, list, torch.Size):
        return type(value)(_untraced(item, strides) for item in value)
    return value


def _drops_the_layer(name: str, arguments: list[Any], kernel_size: tuple[int, ...]) -> bool:
    """Whether this call stands in for the layer. A script may still spell out what it does."""
    if "conv" in name and ("pack" in name or "mkldnn" in name):
        return True
    has_kernel = any(isinstance(a, Tensor) and a.shape[2:] == kernel_size for a in arguments)
    if not (name == "im2col" or ("conv" in name and has_kernel)):
        return False
    call = nn.Module.__call__.__code__
    return any(frame.f_code is call for frame, _ in traceback.walk_stack(None))
