"""The strided separable filter and its transpose, which are each other's gradient."""

from typing import Any, NamedTuple

from torch import Tensor

from .. import _plain as plain
from .._backends import portable
from .._backends.registry import Run
from .._core import checks as check
from .._core.geometry import Blur, Pair, blur_window
from .._core.layout import dense_layout, is_channels_last, phase_layout
from .._core.op import Call, Gradients, Op, adjoint
from .._core.problems import PoolProblem


class BlurOptions(NamedTuple):
    blur: Blur


class TransposeOptions(NamedTuple):
    size: Pair  # of the blur's input, as is the layout
    channels_last: bool
    blur: Blur


class BlurPool(Op[BlurOptions]):
    """Each output is the sum of its window's samples times the row and column taps."""

    signature = "blur(Tensor x, Tensor? phase, Blur blur) -> Tensor"
    options = BlurOptions

    def define(self, steps: Any, options: BlurOptions, x: Tensor, phase: Tensor | None) -> Any:
        return steps.blur(x, options.blur, phase)

    def check(self, options: BlurOptions, x: Tensor, phase: Tensor | None) -> Call:
        window, last = check.blur(x, phase, options.blur), is_channels_last(x)
        problem = PoolProblem(x.shape[0], x.shape[1], x.dtype, last, phase is not None, window)
        inputs = dense_layout(x.shape, last), phase_layout(problem.batch)
        return Call(problem, inputs, (dense_layout(problem.output_shape, last),))

    def build_portable(self, options: BlurOptions, call: Call, *tensors: Any) -> Run:
        if call.problem.has_phase or call.problem.window.only_copies or not call.problem.channels:
            return super().build_portable(options, call, *tensors)
        return portable.planned_blur(tensors[0], options.blur, *call.outputs)

    def portable_is_exact(self, problem: PoolProblem) -> bool:
        return not problem.has_phase or problem.window.only_copies

    def save(self, ctx: Any, output: Tensor, x: Tensor, phase: Tensor | None) -> None:
        ctx.save_for_backward(phase)
        ctx.transpose = transpose_of(x, ctx.options.blur)

    def backward(self, ctx: Any, options: BlurOptions, grad: Tensor) -> Gradients:
        return (blur_transpose((grad, *ctx.saved_tensors), ctx.transpose, ctx.backend),)


class BlurTranspose(Op[TransposeOptions]):
    signature = (
        "blur_transpose(Tensor grad, Tensor? phase, SymInt[] size, bool channels_last, Blur blur)"
        " -> Tensor"
    )
    options = TransposeOptions

    def define(
        self, steps: Any, options: TransposeOptions, grad: Tensor, phase: Tensor | None
    ) -> Tensor:
        size, channels_last, blur = options
        only_copies = blur.row_taps == blur.col_taps == (1.0,) and not any(blur.padding)
        if only_copies and blur.mode == "zeros" and phase is not None:
            x = steps.unpool(grad, phase, blur.stride, size)  # A forward op too, so it must export.
        else:
            zeros = plain.with_layout(grad.new_zeros((*grad.shape[:2], *size)), channels_last)
            x = adjoint(lambda x: steps.blur(x, blur, phase), zeros, grad)
        return plain.with_layout(x, channels_last)

    def check(self, options: TransposeOptions, grad: Tensor, phase: Tensor | None) -> Call:
        batch, channels, _, _ = check.maps("grad", grad)
        check.phase(phase, grad)
        (height, width), last, blur = options
        window = blur_window(blur, height, width)
        problem = PoolProblem(batch, channels, grad.dtype, last, phase is not None, window)
        check.matches("grad", grad, grad, problem.output_shape)
        inputs = dense_layout(grad.shape, last), phase_layout(batch)
        return Call(problem, inputs, (dense_layout(problem.input_shape, last),))

    def save(self, ctx: Any, output: Tensor, grad: Tensor, phase: Tensor | None) -> None:
        ctx.save_for_backward(phase)

    def backward(self, ctx: Any, options: TransposeOptions, grad: Tensor) -> Gradients:
        y = blur((grad, *ctx.saved_tensors), BlurOptions(options.blur), ctx.backend)
        return (plain.with_layout(y, options.channels_last),)


def transpose_of(x: Tensor, blur: Blur) -> TransposeOptions:
    return TransposeOptions((x.shape[2], x.shape[3]), is_channels_last(x), blur)


blur = BlurPool()
blur_transpose = BlurTranspose()
