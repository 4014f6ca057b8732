"""Compiles the Triton kernels for a GPU that need not be present, and reads their machine code.

The public ops run on CPU tensors with launching replaced by compiling, so each kernel gets the
arguments of a real call. Use it in a process without TRITON_INTERPRET.
"""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

import aa_kernels as aa
from aa_kernels._backends import registry
from aa_kernels._backends.triton.backend import TritonBackend
from aa_kernels._backends.triton.launch import Launch
from aa_kernels._core import op


class AbsentGpu(NamedTuple):
    """The part of a driver that compiling needs. Triton keeps its caches by device."""

    capability: int

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        return self.capability

    def get_current_stream(self, device: int) -> int:
        return 0


class Compiled(NamedTuple):
    launch: Launch
    tensors: tuple[Tensor | None, ...]
    kernel: Any


class Instruction(NamedTuple):
    address: int
    opcode: str
    text: str


@contextlib.contextmanager
def compiling(capability: int) -> Iterator[list[Compiled]]:
    """Yields a list that gains each launch of the default routes."""
    backend, compiled = TritonBackend(), []
    backend.device_type = "cpu"
    triton.runtime.driver.set_active(AbsentGpu(capability))

    def compile_only(launch: Launch, *tensors: Tensor | None) -> None:
        compiled.append(Compiled(launch, tensors, launch.compile(*tensors)))

    with (
        mock.patch.object(op, "plans", {}),
        mock.patch.object(registry, "load", lambda name: backend),
        mock.patch.object(Launch, "__call__", compile_only),
        aa.use_backend("triton"),
    ):
        yield compiled


def disassemble(cubin: bytes, *flags: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, *flags, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def instructions(listing: str) -> list[Instruction]:
    lines = re.findall(r"/\*(\w+)\*/\s+((?:@!?\w+ )?([A-Z][\w.]*)[^;]*);", listing)
    return [Instruction(int(address, 16), opcode, text) for address, text, opcode in lines]


def loops(code: list[Instruction]) -> list[range]:
    """The addresses of each, in the order in which they end."""
    branches = (
        (i.address, int(i.text.split()[-1], 16)) for i in code if i.opcode.startswith("BRA")
    )
    return [range(target, address + 1) for address, target in branches if target < address]


def usage(cubin: bytes) -> tuple[int, int]:
    """Registers, and spilled bytes."""
    found = dict(re.findall(r"(REG|STACK):(\d+)", disassemble(cubin, "-res-usage")))
    return int(found["REG"]), int(found["STACK"])
