"""The CUDA C++ backend. Its kernels are in csrc/cuda."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import get_args

import torch

from .._core.geometry import CIRCULAR, ZEROS, Window
from .._core.problems import ConvPass, ConvProblem
from . import native
from .registry import Backend, Launch, Planner

MIN_CAPABILITY = (8, 0)
TILE_CHANNELS = 128  # `kProductRows` in csrc/cuda/conv/mma.h
MAX_FUSED_SIZE = 2**30 - 1  # of a sample and of the batch, so that one-pass kernels count in int32


class CudaBackend(Backend):
    def __init__(self, name: str, device_type: str, namespace: str) -> None:
        super().__init__(name, device_type, "CUDA C++, used when asked for or measured fastest")
        self.ops, self.planners = getattr(torch.ops, namespace), native.planners(namespace)
        for step in get_args(ConvPass):
            self.planners[step] = partial(_if_stride_2, self.planners[step], step)

    def why_staged(self, step: ConvPass, problem: ConvProblem) -> str | None:
        """This comes from counting instructions and bytes, and is not measured."""
        if step != "blur_conv" and not problem.is_depthwise:
            return "cuDNN's dense gradients should need fewer instructions"
        if problem.out_channels > TILE_CHANNELS and problem.conv.rows.width == 1:
            return "each tile of outputs would blur the input again, which a 1x1 cannot hide"
        return None

    @contextlib.contextmanager
    def tuned(self, **options: int) -> Iterator[None]:
        """Overrides fields of `Tuning` in csrc/cuda/base/context.h, for the whole process."""
        with contextlib.ExitStack() as restore:
            for name, value in options.items():
                restore.callback(self.ops.tune, name, self.ops.tune(name, value))
            yield


def _if_stride_2(plan: Planner, step: ConvPass, problem: ConvProblem) -> Launch | None:
    return plan(problem) if problem.outer is None and _has_kernel(step, problem) else None


def _has_kernel(step: ConvPass, problem: ConvProblem) -> bool:
    """The convolutions that csrc/cuda/conv/stride2.h describes."""
    blur, conv, dtype = problem.blur, problem.conv, problem.dtype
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
        return step != "blur_conv_input_grad" or blur.rows.size % 2 == blur.cols.size % 2 == 0
    return conv.mode == ZEROS and (step != "blur_conv_input_grad" or blur.mode == ZEROS)


def _is_centred(window: Window, width: int, stride: int) -> bool:
    wanted = (width, stride, 1, width // 2)
    return all(
        (axis.width, axis.stride, axis.dilation, axis.pad) == wanted and axis.extent == axis.size
        for axis in (window.rows, window.cols)
    )


def load() -> CudaBackend:
    if not torch.version.cuda:
        raise RuntimeError("this build of PyTorch has no CUDA")
    if not torch.cuda.is_available():
        raise RuntimeError("PyTorch sees no NVIDIA GPU")
    best = max(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))
    if best < MIN_CAPABILITY:
        raise RuntimeError(f"it needs compute capability 8.0, and the GPU has {best[0]}.{best[1]}")
    try:
        native.load_library("_cuda_kernels")
    except ImportError as error:
        raise ImportError(
            f"{error}; install again where nvcc matches PyTorch's CUDA {torch.version.cuda}, "
            "with `pip install -v` to see why it is skipped"
        ) from error
    return CudaBackend("cuda", "cuda", "aa_kernels_cuda")
