"""The CUDA C++ backend. Its kernels are in csrc/cuda."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from .._core.geometry import CIRCULAR, ZEROS, Window
from .._core.memo import memoize
from .kernels import ConvPass, ConvProblem
from .native import NativeKernels, load_library

MIN_CAPABILITY = (8, 0)
TILE_CHANNELS = 128  # `kProductRows` in csrc/cuda/conv/mma.h
MAX_FUSED_SIZE = 2**30 - 1  # of a sample and of the batch, so that one-pass kernels count in int32


class CudaKernels(NativeKernels):
    device_type = "cuda"
    description = "CUDA C++, used only when asked for"

    def can_fuse(self, step: ConvPass, problem: ConvProblem, x: Tensor) -> bool:
        return _can_fuse(step, problem, x.dtype)

    def fuses(self, step: ConvPass, problem: ConvProblem, x: Tensor) -> bool:
        # Each tile of output channels reads and blurs the input again, and a 1x1 product is too
        # short to hide that. This comes from counting bytes, and is not measured.
        rereads = step != "input_grad" and problem.out_channels > TILE_CHANNELS
        return self.can_fuse(step, problem, x) and not (rereads and problem.conv.rows.width == 1)

    @contextlib.contextmanager
    def tuned(self, **options: int) -> Iterator[None]:
        """Overrides fields of `Tuning` in csrc/cuda/base/context.h, for the whole process."""
        with contextlib.ExitStack() as restore:
            for name, value in options.items():
                restore.callback(self.ops.tune, name, self.ops.tune(name, value))
            yield


@memoize
def _can_fuse(step: ConvPass, problem: ConvProblem, dtype: torch.dtype) -> bool:
    """The convolutions that csrc/cuda/conv/stride2.h describes."""
    blur, conv = problem.blur, problem.conv
    width = conv.rows.width
    if width == 3 and problem.is_depthwise:
        has_kernel = dtype != torch.float64
    else:
        has_kernel = problem.groups == 1 and width in (1, 3) and dtype.itemsize == 2
    if not (has_kernel and _is_centred(blur, 3, 1) and _is_centred(conv, width, 2)):
        return False
    inputs = problem.in_channels * blur.rows.size * blur.cols.size
    outputs = problem.out_channels * conv.rows.out * conv.cols.out
    if max(problem.batch, inputs, outputs) > MAX_FUSED_SIZE:
        return False
    if conv.mode == blur.mode == CIRCULAR:
        return step != "input_grad" or blur.rows.size % 2 == blur.cols.size % 2 == 0
    return conv.mode == ZEROS and (step != "input_grad" or blur.mode == ZEROS)


def _is_centred(window: Window, width: int, stride: int) -> bool:
    wanted = (width, stride, 1, width // 2)
    return all(
        (axis.width, axis.stride, axis.dilation, axis.pad) == wanted and axis.extent == axis.size
        for axis in (window.rows, window.cols)
    )


def load() -> CudaKernels:
    if not torch.version.cuda:
        raise RuntimeError("this build of PyTorch has no CUDA")
    if not torch.cuda.is_available():
        raise RuntimeError("PyTorch sees no NVIDIA GPU")
    best = max(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))
    if best < MIN_CAPABILITY:
        raise RuntimeError(f"it needs compute capability 8.0, and the GPU has {best[0]}.{best[1]}")
    try:
        load_library("_cuda_kernels")
    except ImportError as error:
        raise ImportError(
            f"{error}; install again where nvcc matches PyTorch's CUDA {torch.version.cuda}, "
            "with `pip install -v` to see why it is skipped"
        ) from error
    return CudaKernels("aa_kernels_cuda")
