"""Tuning's results on disk: a folder for each device and set of versions, a file for each problem.

A file is replaced whole, so any number of processes may write at once. One that is damaged or
cannot be written only costs another measurement.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import platform
import uuid
from pathlib import Path

import torch


def read(device: torch.device, problem: str) -> tuple[str | None, str]:
    """The route that was fastest, if one is stored, and the reason."""
    try:
        stored = json.loads(_path(device, problem).read_bytes())
        if stored["problem"] == problem:
            return str(stored["route"]), str(stored["reason"])
    except (OSError, ValueError, LookupError, TypeError):
        pass
    return None, ""


def write(device: torch.device, problem: str, route: str, reason: str) -> None:
    path = _path(device, problem)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps({"problem": problem, "route": route, "reason": reason}))
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()


def folder() -> Path:
    usual = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("AA_KERNELS_CACHE") or Path(usual, "aa_kernels"))


@functools.cache
def describe(device: torch.device) -> str:
    """The hardware and the versions that a measurement holds for."""
    from .. import __version__

    versions = f"aa_kernels {__version__}, torch {torch.__version__}"
    if device.type != "cuda":
        return f"{processor()} ({torch.backends.cpu.get_cpu_capability()}), {versions}"
    triton = "".join(
        f", triton {d.version}" for d in importlib.metadata.distributions(name="triton")
    )
    cudnn = torch.backends.cudnn.version()
    return f"{torch.cuda.get_device_name(device)}, {versions}, cuDNN {cudnn}{triton}"


def processor() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def _path(device: torch.device, problem: str) -> Path:
    machine, name = (
        hashlib.sha256(t.encode()).hexdigest()[:24] for t in (describe(device), problem)
    )
    return folder() / machine / f"{name}.json"
