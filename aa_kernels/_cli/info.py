"""The versions, devices and backends of this installation."""

import platform
from collections.abc import Iterator

import torch

from .. import __version__
from .._backends import registry


def lines() -> Iterator[str]:
    yield f"aa_kernels {__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    yield f"CPU: {platform.machine()}, {torch.get_num_threads()} threads"
    yield f"GPU: {', '.join(gpus) or 'none'}"
    yield f"{registry.REFERENCE:<10} available on every device: the definitions, in plain PyTorch"
    yield f"{registry.PORTABLE:<10} default where there are no kernels: plain PyTorch, for speed"
    for name in registry.MODULES:
        backend = registry.load(name)
        if isinstance(backend, str):
            yield f"{name:<10} unavailable: {backend}"
        else:
            status = "default" if name in registry.DEFAULTS[backend.device_type] else "available"
            yield f"{name:<10} {status} on {backend.device_type}: {backend.description}"
