"""The backend's entry points, and the choice between fused and separate convolutions."""

import torch
import triton
from torch import Tensor

from ..kernels import ConvPass, ConvProblem, Kernels
from . import conv_dense, conv_depthwise
from .adjoint import can_unroll
from .blur import blur, blur_transpose
from .compat import INTERPRETED
from .launch import plan
from .max_blur import max_blur, max_blur_backward
from .polyphase import choose_phase
from .power import signed_pow, signed_pow_backward
from .tiles import TILES
from .windows import unrolls


class TritonKernels(Kernels):
    device_type = "cpu" if INTERPRETED else "cuda"
    description = f"Triton {triton.__version__}" + (", interpreted" if INTERPRETED else "")

    blur = staticmethod(blur)
    blur_transpose = staticmethod(blur_transpose)
    choose_phase = staticmethod(choose_phase)
    max_blur = staticmethod(max_blur)
    max_blur_backward = staticmethod(max_blur_backward)
    signed_pow = staticmethod(signed_pow)
    signed_pow_backward = staticmethod(signed_pow_backward)

    def can_fuse(self, step: ConvPass, problem: ConvProblem, x: Tensor) -> bool:
        return _can_fuse(step, problem)

    def fuses(self, step: ConvPass, problem: ConvProblem, x: Tensor) -> bool:
        return _can_fuse(step, problem) and _pays(step, problem, x.dtype)

    def blur_conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        exponent: Tensor | None,
        phase: Tensor | None,
        out: Tensor,
        problem: ConvProblem,
    ) -> None:
        kernels = conv_depthwise if _is_depthwise(problem) else conv_dense
        kernels.forward(x, weight, bias, exponent, phase, out, problem)

    def blur_conv_input_grad(
        self, grad: Tensor, weight: Tensor, phase: Tensor | None, out: Tensor, problem: ConvProblem
    ) -> None:
        kernels = conv_depthwise if _is_depthwise(problem) else conv_dense
        kernels.input_grad(grad, weight, phase, out, problem)

    def blur_conv_weight_grad(
        self, grad: Tensor, x: Tensor, phase: Tensor | None, out: Tensor, problem: ConvProblem
    ) -> None:
        kernels = conv_depthwise if _is_depthwise(problem) else conv_dense
        kernels.weight_grad(grad, x, phase, out, problem)


def _is_depthwise(problem: ConvProblem) -> bool:
    return problem.is_depthwise and problem.groups > 1


@plan
def _can_fuse(step: ConvPass, problem: ConvProblem) -> bool:
    if not unrolls(problem.blur):
        return False
    if _is_depthwise(problem):
        fits = conv_depthwise.patch_size(problem) <= conv_depthwise.MAX_PATCH
        return fits and (step != "input_grad" or conv_depthwise.has_input_grad(problem))
    if step == "input_grad" and problem.groups == 1:
        return can_unroll(problem.has_phase, problem.conv, problem.blur)
    return problem.groups == 1


def _pays(step: ConvPass, problem: ConvProblem, dtype: torch.dtype) -> bool:
    """The default rule. It comes from counting instructions and bytes, and is not measured."""
    rows, cols = problem.conv.rows, problem.conv.cols
    if min(rows.stride, cols.stride) == 1:
        return False  # Overlapping outputs would repeat more of the blur than its pass costs.
    if _is_depthwise(problem):
        return conv_depthwise.patch_size(problem) <= 7
    # A dense kernel blurs again for each weight position and each tile of output channels, and
    # its gradients do more arithmetic than PyTorch's. That leaves the cases where it blurs once,
    # with 16-byte loads, and multiplies on tensor cores.
    return (
        step == "forward"
        and rows.width == cols.width == 1 < problem.blur.rows.width
        and problem.channels_last
        and problem.out_channels <= TILES["dense"][True].products
        and (dtype.itemsize == 2 or conv_dense.uses_tf32(dtype))
    )
