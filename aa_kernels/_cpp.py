"""The C++ backend: one library per instruction set, of which a process loads the best."""

import torch
from torch import Tensor

from ._kernels import ConvPass, ConvProblem
from ._native import NativeKernels, load_library


class CppKernels(NativeKernels):
    device_type = "cpu"

    def __init__(self, instruction_set: str, compiler: str) -> None:
        load_library(f"_cpu_{instruction_set}")
        super().__init__("aa_kernels_cpu")
        self.instruction_set = instruction_set
        self.description = f"instruction set {instruction_set}, built with {compiler}"

    def can_fuse(self, step: ConvPass, problem: ConvProblem, x: Tensor) -> bool:
        return True


def load() -> CppKernels:
    try:
        from ._build_info import compiler, supported_instruction_sets
    except ModuleNotFoundError as error:
        raise ImportError("its library is not built; install the package with pip") from error
    # Following PyTorch's choice lets ATEN_CPU_CAPABILITY narrow ours too.
    wanted = torch.backends.cpu.get_cpu_capability().lower()
    return CppKernels(wanted if wanted in supported_instruction_sets() else "baseline", compiler)
