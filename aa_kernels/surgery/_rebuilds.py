"""Watches for a plain convolution that takes the place of a converted one.

timm's reparameterisation, for one, merges a block's branches and norms into a new `nn.Conv2d` and
deletes the rest. As that layer is attached to the model, it is given the blur. Where that would not
keep the outputs, attaching it raises.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .._core.arguments import per_axis
from .._core.checks import UNFUSE_FIRST
from ..nn._folding import NORM
from ..nn._guard import GuardedConv, source_of
from ..nn.behind_blur import BehindBlur
from ..nn.conv import BLUR_OPTIONS, BlurConv
from ._convs import blur_conv_like, is_strided_conv
from ._plan import ORIGIN, become
from ._record import add_record, records_in

_REBUILDING_METHODS = ("reparameterize", "switch_to_deploy", "fuse")  # as timm looks for them


def watch_rebuilds() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_attach)


def _on_attach(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    old = parent._modules.get(name)
    scope = parent if old is None and _rebuilds_itself(parent) else old
    if scope is None or new is None:
        return
    sources = [m for m in scope.modules() if ORIGIN in vars(m) and _is_converted_conv(m)]
    if not sources:
        return
    kept = set(new.modules())
    for layer in kept.difference(scope.modules()):
        origin = source_of(vars(layer).get("stride"))
        for source in sources:
            if source in kept or not _is_plain_twin(layer, source):
                continue
            if origin is source or (layer is new and origin is None and _rebuilds_itself(scope)):
                _inherit(layer, source, scope, name)
            elif layer is new and origin is None:
                _refuse(source, name, "it has the same shape, and none of the anti-aliasing")


def _is_converted_conv(layer: nn.Module) -> bool:
    return isinstance(layer, GuardedConv) or (
        isinstance(layer, BehindBlur) and is_strided_conv(layer)
    )


def _rebuilds_itself(module: nn.Module) -> bool:
    return any(hasattr(type(module), name) for name in _REBUILDING_METHODS)


def _is_plain_twin(layer: nn.Module, source: Any) -> bool:
    weight = layer._parameters.get("weight")
    if _is_converted_conv(layer) or not isinstance(weight, Tensor):
        return False
    shape = source.out_channels, source.in_channels // int(source.groups), *source.kernel_size
    stride = _stride_of(source)
    return (
        weight.shape == shape
        and per_axis("stride", vars(layer).get("stride", stride), len(stride)) == stride
    )


def _stride_of(conv: Any) -> tuple[int, ...]:
    return per_axis("stride", conv.stride, len(conv.kernel_size))


def _inherit(conv: Any, source: Any, scope: nn.Module, name: str) -> None:
    plain = getattr(nn, f"Conv{len(source.kernel_size)}d")
    if type(conv) is not plain or not isinstance(source, BlurConv):
        _refuse(source, name, f"a {type(conv).__name__} cannot take over its anti-aliasing")
    options = {option: getattr(source, option) for option in BLUR_OPTIONS}
    for branch in scope.modules() if _rebuilds_itself(scope) else ():
        if isinstance(branch, plain) and _geometry(branch) == _geometry(source):
            if any(getattr(branch, option, None) != options[option] for option in options):
                _refuse(source, name, "it merges branches that are not anti-aliased alike")
    norm = _folded_norm(conv, source, name)
    become(conv, blur_conv_like(conv, conv.stride, **options))
    if norm is not None:
        conv.register_buffer(NORM, norm)
    for _, record in records_in(source._buffers):
        add_record(conv, record, conv.weight)


def _folded_norm(conv: Any, source: BlurConv, name: str) -> Tensor | None:
    """Which part of the new bias goes through a blur that comes after it."""
    if source.after_bias() == "nothing" or conv.bias is None:
        return None
    if source.bias is None:
        return torch.stack((torch.ones_like(conv.bias), torch.zeros_like(conv.bias)))
    if conv.bias.device != source.bias.device or not torch.equal(conv.bias, source.bias):
        _refuse(source, name, "its new bias cannot be told from a folded norm")
    return source._buffers.get(NORM)


def _geometry(conv: Any) -> tuple[Any, ...]:
    return conv.in_channels, conv.out_channels, _stride_of(conv)


def _refuse(source: nn.Module, name: str, cause: str) -> NoReturn:
    raise RuntimeError(
        f"the layer assigned to {name!r} would stand for a {type(source).__name__} and change the "
        f"model's outputs: {cause}. To use this tool, {UNFUSE_FIRST}. To drop the anti-aliasing "
        "on purpose, assign an nn.Identity() there first"
    )
