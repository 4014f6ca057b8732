"""The C++ backend: one library per instruction set, of which a process loads the best."""

import torch
from torch import Tensor

from ._kernels import ConvPass, ConvProblem
from ._native import NativeKernels, load_library

MOST_FOLDED_TAPS = 13  # of all steps together, as in csrc/cpu/library.cpp
# Instructions that multiply half-precision matrices faster than our float32 arithmetic can.
MATRIX_UNITS = {
    torch.bfloat16: ("amx_bf16", "avx512_bf16"),
    torch.float16: ("amx_fp16", "avx512_fp16"),
}


class CppKernels(NativeKernels):
    device_type = "cpu"
    takes_outer_blur = True
    products_per_launch = 10**6

    def __init__(self, instruction_set: str, compiler: str) -> None:
        load_library(f"_cpu_{instruction_set}")
        super().__init__("aa_kernels_cpu")
        self.instruction_set = instruction_set
        self.description = f"instruction set {instruction_set}, built with {compiler}"
        features = torch.cpu.get_capabilities()
        self._matrix_dtypes = {
            dtype for dtype, names in MATRIX_UNITS.items() if any(map(features.get, names))
        }

    def can_fuse(self, step: ConvPass, problem: ConvProblem, x: Tensor) -> bool:
        return True

    def fuses(self, step: ConvPass, problem: ConvProblem, x: Tensor) -> bool:
        """Says no where our blur and then PyTorch's convolution is faster."""
        if problem.groups == problem.in_channels == problem.out_channels:
            windows = [window for window in (problem.blur, problem.conv, problem.outer) if window]
            taps = sum(max(window.rows.width, window.cols.width) for window in windows)
            # Folding a long blur, or one that already subsamples, into the weights adds work.
            return taps <= MOST_FOLDED_TAPS and problem.blur.cols.stride == 1
        if self.instruction_set == "baseline" or x.dtype in self._matrix_dtypes:
            return False
        batch, outputs, height, width = problem.output_shape
        weights = outputs * problem.in_channels // problem.groups
        # On a tiny input, transposing a large weight costs more than the products.
        tiny = batch * height * width < 128 and weights > 2**20 and x.element_size() >= 4
        return not (tiny and step == "input_grad")


def load() -> CppKernels:
    try:
        from ._build_info import compiler, supported_instruction_sets
    except ModuleNotFoundError as error:
        raise ImportError("its library is not built; install the package with pip") from error
    # Following PyTorch's choice lets ATEN_CPU_CAPABILITY narrow ours too.
    wanted = torch.backends.cpu.get_cpu_capability().lower()
    return CppKernels(wanted if wanted in supported_instruction_sets() else "baseline", compiler)
