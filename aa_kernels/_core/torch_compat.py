"""What PyTorch is doing around a call. Every private name of its runtime that we use is here.

If a release lacks one, no call can tell that a kernel is safe, so all take the portable route.
"""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

missing: list[str] = []


def _private(module: str, name: str, fallback: Any) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        missing.append(f"{module}.{name}")
        return fallback


_in_functorch = _private("torch._C", "_are_functorch_transforms_active", bool)
_has_storage = _private("torch._C", "_has_storage", None)
_in_function_mode = _private("torch._C", "_is_torch_function_mode_enabled", bool)
_dispatch_modes = _private("torch._C", "_len_torch_dispatch_stack", bool)
_mode_stack = _private("torch.utils._python_dispatch", "_get_current_dispatch_mode_stack", list)
is_tracing = _private("torch._C", "_is_tracing", vars(torch.jit)["is_tracing"])
may_autocast = _private("torch._C", "_is_any_autocast_enabled", lambda: True)
below_autograd = _private("torch._C", "_AutoDispatchBelowAutograd", contextlib.nullcontext)
outside_functorch = _private("torch._C", "_DisableFuncTorch", contextlib.nullcontext)
# These two change, so they are read in each call.
_forward_ad, _profiler = torch.autograd.forward_ad, torch.autograd.profiler
_private("torch.autograd.forward_ad", "_current_level", None)
_private("torch.autograd.profiler", "_is_profiler_enabled", None)

_ORDINARY = (Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Whether `torch.func`, forward mode or `jit.trace` is at work: none can see into a kernel."""
    if missing:
        _warn_once()
        return True
    return bool(_in_functorch() or _forward_ad._current_level >= 0 or is_tracing())


def is_watched(tensors: Sequence[object]) -> bool:
    """Whether a transform, a mode, a tensor subclass or the profiler expects to see the call."""
    if is_transformed() or _dispatch_modes() or _in_function_mode():
        return True
    for tensor in tensors:
        if tensor is not None and not (type(tensor) in _ORDINARY and _has_storage(tensor)):
            return True
    return _profiler._is_profiler_enabled


def may_keep_constants() -> bool:
    """Whether a tensor that is made now, outside `torch.func`, can serve later calls."""
    return not (missing or torch.compiler.is_compiling() or _dispatch_modes() or is_tracing())


def flop_registries() -> list[dict[Any, Any]]:
    """Those of any active `FlopCounterMode`. Registering up front would import Triton."""
    counters = (getattr(mode, "counter", None) for mode in _mode_stack())
    return [counter.flop_registry for counter in counters if hasattr(counter, "flop_registry")]  # type: ignore[union-attr]


def unwrapped(operator: Any) -> Any:
    """An operator without its Python wrapper."""
    return getattr(operator, "_op", operator)


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        f"aa_kernels is running plain PyTorch, because torch {torch.__version__} lacks "
        f"{', '.join(missing)}. A newer aa_kernels may restore its speed",
        RuntimeWarning,
        stacklevel=2,
    )
