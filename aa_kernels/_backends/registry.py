"""Which backend runs a call."""

import contextlib
import functools
import importlib
import threading
import warnings
from collections.abc import Iterator

from torch import Tensor

from .kernels import Kernels

AUTO = "auto"
REFERENCE = "reference"

# Each module has a `load()` that returns its `Kernels`, or raises with the reason why it cannot.
MODULES = {"cpp": ".cpu", "triton": ".triton", "cuda": ".cuda"}
DEFAULTS = {"cpu": "cpp", "cuda": "triton"}


class _Request(threading.local):
    backend = AUTO


_request = _Request()


def requested_backend() -> str:
    return _request.backend


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's ops on `"reference"`, `"cpp"`, `"triton"` or `"cuda"`.

    A backend that cannot run raises `RuntimeError` and says why. A backward pass uses the
    backend of its forward pass, wherever it is called.
    """
    if name != REFERENCE:
        _require(name)
    with _requesting(name):
        yield


class _Unlisted(str):
    """Goes wherever a backend's name does, and carries its own kernels."""

    kernels: Kernels


def use_kernels(kernels: Kernels) -> contextlib.AbstractContextManager[None]:
    """`use_backend` for an object. A call through the dispatcher gets the default backend."""
    # Another thread can send a call that way at any moment, by starting to compile or profile.
    name = _Unlisted(AUTO)
    name.kernels = kernels
    return _requesting(name)


@contextlib.contextmanager
def _requesting(name: str) -> Iterator[None]:
    previous, _request.backend = _request.backend, name
    try:
        yield
    finally:
        _request.backend = previous


@functools.cache
def load(name: str) -> Kernels | str:
    """A backend's kernels, or the reason why they do not load."""
    try:
        kernels: Kernels = importlib.import_module(MODULES[name], __package__).load()
    except (ImportError, OSError, RuntimeError) as error:
        return str(error)
    return kernels


def select(backend: str, x: Tensor) -> Kernels | None:
    """The kernels that `backend` runs on the device of `x`; None stands for the reference."""
    if isinstance(backend, _Unlisted):
        return backend.kernels
    return _select(backend, "cpu" if x.is_cpu else "cuda" if x.is_cuda else x.device.type)


@functools.cache
def _select(backend: str, device_type: str) -> Kernels | None:
    if backend == REFERENCE or device_type == "meta":
        return None
    if backend == AUTO:
        return _default(device_type)
    kernels = _require(backend)
    if kernels.device_type != device_type:
        raise RuntimeError(
            f"the {backend!r} backend takes {kernels.device_type} tensors, "
            f"but the input is on {device_type}"
        )
    return kernels


def _default(device_type: str) -> Kernels | None:
    name = DEFAULTS.get(device_type)
    if name is None:
        return None
    kernels = load(name)
    if isinstance(kernels, Kernels) and kernels.device_type == device_type:
        return kernels
    reason = kernels if isinstance(kernels, str) else f"it takes {kernels.device_type} tensors"
    warnings.warn(
        f"aa_kernels is running its slow reference on {device_type} tensors, because the "
        f"{name!r} backend is unavailable: {reason}",
        RuntimeWarning,
        stacklevel=2,
    )
    return None


def _require(name: str) -> Kernels:
    if not isinstance(name, str) or name not in MODULES:
        raise ValueError(f"backend name must be one of {(REFERENCE, *MODULES)}, got {name!r}")
    kernels = load(name)
    if isinstance(kernels, str):
        raise RuntimeError(f"the {name!r} backend cannot run: {kernels}")
    return kernels
