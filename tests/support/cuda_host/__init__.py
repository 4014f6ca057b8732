"""The CUDA kernels' own sources, compiled for the CPU against an emulated GPU.

This checks their logic. It is not a run on a GPU.
"""

import fcntl
import functools
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

import torch
from backends import Backend

from aa_kernels._backends import registry
from aa_kernels._backends.cuda import CudaBackend

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
TORCH = Path(torch.__file__).parent
NAME = "emulated"
SANITIZE = os.environ.get("AA_KERNELS_SANITIZE") == "1"


class Machine(NamedTuple):
    multiprocessors: int
    shared_bytes: int
    cluster_blocks: int
    warpgroups: bool
    reversed: bool  # the order in which threads and blocks run


# Few multiprocessors make a block take several tiles, even of a small input.
MACHINES = {
    "sm_90a": Machine(4, 227 * 1024, 8, True, False),
    "sm_90a-reversed": Machine(3, 227 * 1024, 8, True, True),
    "sm_80": Machine(2, 163 * 1024, 1, False, False),
    "sm_86-reversed": Machine(5, 99 * 1024, 1, False, True),
    "sm_90a-slice": Machine(2, 227 * 1024, 2, True, False),
    "sm_120": Machine(3, 99 * 1024, 8, False, False),  # running PTX for sm_90
}


def build():
    """The path of the library, which ninja keeps up to date."""
    folder = ROOT / "build" / f"cuda_host-{torch.__version__}{'-asan' * SANITIZE}"
    folder.mkdir(parents=True, exist_ok=True)
    kernels = [path for path in (ROOT / "csrc/cuda").rglob("*.cu") if "nvidia" not in path.name]
    sources = sorted([*kernels, *HERE.glob("*.cpp")])
    # Fibers switch stacks behind the sanitizer's back, so it must leave those alone.
    checks = "-g1 -fsanitize=address --param=asan-stack=0" if SANITIZE else "-U_FORTIFY_SOURCE"
    compiler = f"{os.environ.get('CXX', 'g++')} {checks}"
    lines = [
        "rule compile",
        f"  command = {compiler} -std=c++17 -O1 -fPIC -fvisibility=hidden -fno-strict-aliasing"
        " -fcf-protection=none -DTORCH_TARGET_VERSION=0x020b000000000000"
        f" '-I{HERE}' '-I{TORCH}/include' -MMD -MF $out.d -x c++ -c $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "rule link",
        f"  command = {compiler} -shared $in '-L{TORCH}/lib' -ltorch_cpu -o $out",
        *(f"build {path.stem}.o: compile {os.path.relpath(path, folder)}" for path in sources),
        f"build library.so: link {' '.join(f'{path.stem}.o' for path in sources)}",
    ]
    ninja = shutil.which("ninja", path=sysconfig.get_path("scripts")) or "ninja"
    jobs = ["-j", os.environ["MAX_JOBS"]] if "MAX_JOBS" in os.environ else []
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Test workers share the build.
        (folder / "build.ninja").write_text("\n".join(lines) + "\n")
        done = subprocess.run([ninja, *jobs], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the emulation does not compile:\n{done.stdout[-6000:]}{done.stderr}")
    return folder / "library.so"


@functools.cache
def load():
    torch.ops.load_library(build())
    kernels = CudaBackend(NAME, "cpu", "aa_kernels_emulated")
    kernels.ops.emulate(*MACHINES["sm_90a"])
    return kernels


def emulated_backend(machine, monkeypatch):
    monkeypatch.setitem(registry.MODULES, NAME, __name__)
    backend = Backend(NAME)
    backend.kernels.ops.emulate(*MACHINES[machine])
    return backend
