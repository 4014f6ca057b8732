"""The choice of the polyphase component with the largest norm."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _plain as plain
from .._backends.registry import Backend, Run
from .._core import checks as check
from .._core.arguments import norm_order
from .._core.geometry import Blur
from .._core.layout import phase_layout
from .._core.op import Call, Gradients, Op, allocating
from .._core.problems import PoolProblem
from .blur import BlurOptions, blur, blur_transpose, transpose_of

CLOSEST_NORMS = 1e-6  # Closer ones are a tie.


class ChoiceOptions(NamedTuple):
    p: float
    blur: Blur


class ChoosePhase(Op[ChoiceOptions]):
    """The phase at which each sample's unrounded blur has the largest `p`-norm."""

    signature = "choose_phase(Tensor x, float p, Blur blur) -> Tensor"
    options = ChoiceOptions

    def define(self, steps: Any, options: ChoiceOptions, x: Tensor) -> Any:
        return steps.choose_phase(x, *options)

    def check(self, options: ChoiceOptions, x: Tensor) -> Call:
        problem, inputs, (_, phase) = polyphase_pool.check(options, x)
        return Call(problem, inputs, (phase,))

    def portable_is_exact(self, problem: PoolProblem) -> bool:
        return False

    def allowing_ties(
        self, options: ChoiceOptions, result: Any, expected: Any, *tensors: Any
    ) -> Any:
        if torch.equal(result, expected):
            return expected
        parts = (plain.blur(tensors[0].double(), options.blur, at) for at in (result, expected))
        chosen, best = (torch.linalg.vector_norm(y.flatten(1), options.p, 1, True) for y in parts)
        return torch.where(chosen >= (1 - CLOSEST_NORMS) * best, result, expected)


class PolyphasePool(Op[ChoiceOptions]):
    """The choice and the gather together, so that a kernel can reuse what it has just read."""

    signature = "polyphase_pool(Tensor x, float p, Blur blur) -> (Tensor, Tensor)"
    options = ChoiceOptions
    routes = ("kernel", "staged")

    def define(self, steps: Any, options: ChoiceOptions, x: Tensor) -> tuple[Tensor, Tensor]:
        phase = steps.choose_phase(x, *options)
        return steps.blur(x, options.blur, phase), phase

    def check(self, options: ChoiceOptions, x: Tensor) -> Call:
        problem, (maps, _), (pooled,) = blur.check(BlurOptions(options.blur), x, None)
        check.keeps_size(options.blur)
        problem = problem._replace(has_phase=True, p=norm_order(options.p))
        return Call(problem, (maps,), (pooled, phase_layout(problem.batch)))

    def default_route(self, backend: Backend, problem: PoolProblem) -> tuple[str, str]:
        if backend.takes(self.name, problem):
            return super().default_route(backend, problem)
        return "staged", "the backend chooses and gathers in two kernels"

    def build(self, backend: Backend, route: str, call: Call) -> Run:
        if route == "kernel":
            return super().build(backend, route, call)
        choose = backend.kernel("choose_phase", call.problem)
        gather = backend.kernel("blur", call.problem._replace(p=None))

        def launch(x: Tensor, out: Tensor, phase: Tensor) -> None:
            choose(x, phase)
            gather(x, phase, out)

        return allocating(launch, *call.outputs)

    def portable_is_exact(self, problem: PoolProblem) -> bool:
        return False

    def allowing_ties(
        self, options: ChoiceOptions, result: Any, expected: Any, *tensors: Any
    ) -> Any:
        phase = choose_phase.allowing_ties(options, result[1], expected[1], *tensors)
        return (
            expected
            if phase is expected[1]
            else (plain.blur(tensors[0], options.blur, phase), phase)
        )

    def save(self, ctx: Any, output: tuple[Tensor, Tensor], x: Tensor) -> None:
        ctx.save_for_backward(output[1])
        ctx.transpose = transpose_of(x, ctx.options.blur)

    def backward(self, ctx: Any, options: ChoiceOptions, grad: Tensor, _: Tensor) -> Gradients:
        return (blur_transpose((grad, *ctx.saved_tensors), ctx.transpose, ctx.backend),)


choose_phase = ChoosePhase()
polyphase_pool = PolyphasePool()
