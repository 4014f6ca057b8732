"""The Triton kernels by op, and the rule for a convolution's default route."""

from collections.abc import Callable
from functools import partial

import triton

from ..._core.problems import ConvPass, ConvProblem
from ..registry import Backend, Launch, Planner
from . import conv_dense, conv_depthwise
from .adjoint import can_unroll
from .blur import blur, blur_transpose
from .compat import INTERPRETED
from .max_blur import max_blur, max_blur_backward
from .polyphase import choose_phase
from .power import signed_pow, signed_pow_backward
from .tiles import TILES
from .windows import unrolls

MOST_FUSED_PATCH = 7


class TritonBackend(Backend):
    def __init__(self) -> None:
        description = f"Triton {triton.__version__}" + (", interpreted" if INTERPRETED else "")
        super().__init__("triton", "cpu" if INTERPRETED else "cuda", description)
        self.planners = {
            "blur": _taking(blur, "channels_last", "window"),
            "blur_transpose": _taking(blur_transpose, "channels_last", "window"),
            "choose_phase": _taking(choose_phase, "channels_last", "window", "p"),
            "max_blur": _taking(max_blur, "channels_last", "pool", "window"),
            "max_blur_backward": _taking(max_blur_backward, "channels_last", "pool", "window"),
            "signed_pow": _taking(signed_pow, "inner", "residual"),
            "signed_pow_backward": _taking(signed_pow_backward, "inner", "residual"),
            "blur_conv": partial(_convolution, "forward"),
            "blur_conv_input_grad": partial(_convolution, "input_grad"),
            "blur_conv_weight_grad": partial(_convolution, "weight_grad"),
        }

    def why_staged(self, step: ConvPass, problem: ConvProblem) -> str | None:
        """This comes from counting instructions and bytes, and is not measured."""
        rows, cols = problem.conv.rows, problem.conv.cols
        if min(rows.stride, cols.stride) == 1:
            return "overlapping outputs would repeat more of the blur than its pass costs"
        if _is_stencil(problem):
            is_small = conv_depthwise.patch_size(problem) <= MOST_FUSED_PATCH
            return None if is_small else "each output would load too large a patch"
        # That leaves the cases where it blurs once, with 16-byte loads, and uses tensor cores.
        blurs_once = (
            step == "blur_conv"
            and rows.width == cols.width == 1 < problem.blur.rows.width
            and problem.channels_last
            and problem.out_channels <= TILES["dense"][True].products
            and (problem.dtype.itemsize == 2 or conv_dense.uses_tf32(problem.dtype))
        )
        return (
            None if blurs_once else "the kernel would blur again for each tap and tile of outputs"
        )


def _taking(kernel: Callable[..., None], *fields: str) -> Planner:
    """For a kernel that takes every problem, and these of its fields."""
    return lambda problem: partial(kernel, **{name: getattr(problem, name) for name in fields})


def _is_stencil(problem: ConvProblem) -> bool:
    """A single channel goes to the dense kernel."""
    return problem.is_depthwise and problem.groups > 1


def _convolution(name: str, problem: ConvProblem) -> Launch | None:
    if problem.outer or not unrolls(problem.blur):
        return None
    if _is_stencil(problem):
        fits = conv_depthwise.patch_size(problem) <= conv_depthwise.MAX_PATCH
        if not fits or (name == "input_grad" and not conv_depthwise.has_input_grad(problem)):
            return None
        return partial(getattr(conv_depthwise, name), problem=problem)
    unrolled = name != "input_grad" or can_unroll(problem.has_phase, problem.conv, problem.blur)
    fits = problem.groups == 1 and unrolled
    return partial(getattr(conv_dense, name), problem=problem) if fits else None
