"""The C++ backend: one library per instruction set, of which a process loads the best."""

import math

import torch
from torch import Tensor

from .._core.layout import accumulation_dtype
from .._core.memo import memoize
from .kernels import ConvPass, ConvProblem
from .native import load_library
from .segments import SegmentingKernels

MOST_FOLDED_TAPS = 13  # of all steps together, as in csrc/cpu/library.cpp
# In multiply-adds: a value's trip through memory, a launch, and preparing one tap of a stencil.
PASS_COST, LAUNCH_COST, FOLDING_COST = 8, 10**6, 5000
LANES = 8
# Instructions that multiply half-precision matrices faster than our float32 arithmetic can.
MATRIX_UNITS = {
    torch.bfloat16: ("amx_bf16", "avx512_bf16"),
    torch.float16: ("amx_fp16", "avx512_fp16"),
}


class CppKernels(SegmentingKernels):
    device_type = "cpu"
    takes_outer_blur = True
    products_per_launch = LAUNCH_COST

    def __init__(self, instruction_set: str, compiler: str) -> None:
        load_library(f"_cpu_{instruction_set}")
        super().__init__("aa_kernels_cpu")
        self.instruction_set = instruction_set
        self.description = f"instruction set {instruction_set}, built with {compiler}"
        features = torch.cpu.get_capabilities()
        self._matrix_dtypes = {
            dtype for dtype, names in MATRIX_UNITS.items() if any(map(features.get, names))
        }

    def convolution_dtype(
        self, step: ConvPass, problem: ConvProblem, dtype: torch.dtype
    ) -> torch.dtype:
        """Without instructions for it, PyTorch is slow in half precision, and also sums in it."""
        if dtype in self._matrix_dtypes and _is_right_in_half(step, problem):
            return dtype
        return accumulation_dtype(dtype)

    def can_fuse(self, step: ConvPass, problem: ConvProblem, x: Tensor) -> bool:
        return True

    def fuses(self, step: ConvPass, problem: ConvProblem, x: Tensor) -> bool:
        """Says no where our blur and then a bare convolution is faster."""
        if _is_mostly_padding(problem):
            return True
        if problem.is_depthwise:
            return _folding_pays(problem)
        if self.instruction_set == "baseline":
            return False
        if x.dtype in self._matrix_dtypes and _is_right_in_half(step, problem):
            return False
        return _gathering_pays(step, problem, x.element_size())

    def convolves(self, step: ConvPass, problem: ConvProblem, x: Tensor) -> bool:
        return problem.is_depthwise and self.fuses(step, problem, x)


def _is_right_in_half(step: ConvPass, problem: ConvProblem) -> bool:
    """Whether to trust oneDNN with this pass in half precision.

    With avx512_bf16, its weight gradient is garbage under dilation, on narrow maps and in scattered
    other cases, so it gets only a plain matrix product. The other passes can be wrong or crash
    where a stride leaves room for only one window.
    """
    axes = problem.conv.rows, problem.conv.cols
    if step == "weight_grad":
        return problem.groups == 1 and all(a.width == 1 and a.pad == 0 for a in axes)
    return all(axis.stride == 1 or axis.size >= axis.width + axis.stride for axis in axes)


def _is_mostly_padding(problem: ConvProblem) -> bool:
    """Whether the padded map, which a bare convolution would need, dwarfs the input and output."""
    rows, cols = problem.conv.rows, problem.conv.cols
    height = rows.extent + (rows.width - 1) * rows.dilation
    width = cols.extent + (cols.width - 1) * cols.dilation
    last = problem.outer or problem.conv
    return height * width > 4096 + 16 * (rows.size * cols.size + last.rows.out * last.cols.out)


@memoize
def _folding_pays(problem: ConvProblem) -> bool:
    """Whether one stencil, with the blurs in its weights, is less work than a pass a step."""
    blurs = [w for w in (problem.blur, problem.outer) if w and not w.is_identity]
    windows = [window for window in (problem.blur, problem.conv, problem.outer) if window]
    if sum(max(window.rows.width, window.cols.width) for window in windows) > MOST_FOLDED_TAPS:
        return False
    channels = problem.batch * problem.in_channels
    # Convolutions fill their vectors with channels. Blurs can also fill them along a row.
    lanes = problem.batch * math.ceil(problem.in_channels / LANES) * LANES
    folded, apart, folding = lanes, lanes, FOLDING_COST
    for axes in zip(*(window[:2] for window in windows)):
        span = 1
        for axis in reversed(axes):
            span = (span - 1) * axis.stride + (axis.width - 1) * axis.dilation + 1
        folding *= min(span, axes[0].size)
        folded *= min(span, axes[0].size) * axes[-1].out
        apart *= min(axes[1].width, axes[1].size) * axes[1].out
    for rows, cols, *_ in blurs:
        sums = rows.out * (cols.size * rows.width + cols.out * cols.width)
        apart += channels * (sums + PASS_COST * rows.size * cols.size) + LAUNCH_COST
    return not blurs or folding + folded <= apart


@memoize
def _gathering_pays(step: ConvPass, problem: ConvProblem, itemsize: int) -> bool:
    """Whether a dense convolution should blur as it gathers its inputs. The limits are measured."""
    batch, outputs, height, width = problem.output_shape
    inputs, outer = problem.in_channels // problem.groups, problem.outer
    window = problem.conv.rows.width * problem.conv.cols.width
    if outer:  # Each tap of the weight gathers through a copy of the outer blur of its own.
        saved = outputs * window * (1 - 1 / (outer.rows.stride * outer.cols.stride))
        if outer.cols.width > 7 and saved < LANES * outer.cols.width:
            return False
    elif problem.in_channels <= 4 and batch * height * width > 8192 and not problem.has_phase:
        # So few channels leave a gather's vectors half empty, which little arithmetic cannot hide.
        per_input = problem.products / math.prod(problem.input_shape)
        is_strided = problem.blur.cols.size > width * 1.5
        if step == "forward" and is_strided and per_input <= 100:
            return window == 1 and outputs >= LANES
        if step == "input_grad":
            return window > 1 and problem.in_channels > 2
    # On a tiny input, transposing a large weight costs more than the products.
    tiny = batch * height * width < 128 and outputs * inputs > 2**20 and itemsize >= 4
    return not (tiny and step == "input_grad")


def load() -> CppKernels:
    try:
        from .._build_info import compiler, supported_instruction_sets
    except ModuleNotFoundError as error:
        raise ImportError("its library is not built; install the package with pip") from error
    # Following PyTorch's choice lets ATEN_CPU_CAPABILITY narrow ours too.
    wanted = torch.backends.cpu.get_cpu_capability().lower()
    return CppKernels(wanted if wanted in supported_instruction_sets() else "baseline", compiler)
