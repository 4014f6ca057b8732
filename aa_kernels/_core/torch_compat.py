"""What PyTorch is doing around a call. Every private PyTorch name that we rely on is here."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _AutoDispatchBelowAutograd,
    _has_storage,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad, profiler
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from .._ops import flops

below_autograd = _AutoDispatchBelowAutograd

_ORDINARY = (Tensor, torch.nn.Parameter)


def needs_plain_ops() -> bool:
    """Whether `torch.func`, forward mode or `jit.trace` is at work: none can see into a kernel."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0 or _is_tracing()


def is_observed(tensors: Sequence[Tensor | None]) -> bool:
    """Whether a mode, a tensor subclass or the profiler expects to see the call dispatched."""
    for tensor in tensors:
        if tensor is not None and not (type(tensor) in _ORDINARY and _has_storage(tensor)):
            return True
    return (
        _len_torch_dispatch_stack() > 0
        or _is_torch_function_mode_enabled()
        or profiler._is_profiler_enabled
    )


def brief_flop_counters() -> None:
    """Hands our formulas to any active `FlopCounterMode`.

    Registering them up front would mean importing its module, which imports Triton.
    """
    for mode in _get_current_dispatch_mode_stack():
        registry = getattr(getattr(mode, "counter", None), "flop_registry", None)
        if registry is not None:
            registry.update(flops.formulas() | registry)
